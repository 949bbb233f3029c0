from dataclasses import asdict, fields
from pathlib import Path

import pytest
import yaml

from launcher.config import Config
from launcher.config.keys import schema_keys
from launcher.config.reference import field_docs, refreshed
from launcher.config.values import build_config
from launcher.config.yaml_files import parse_yaml

DOCS = Path(__file__).parents[2] / "docs"


def test_every_field_is_documented():
    sections = {Config, *(key.section for key in schema_keys().values())}
    missing = [field.name for section in sections for field in fields(section) if field.name not in field_docs(section)]
    assert not missing


def test_every_default_passes_its_own_check():
    problems = []
    assert build_config(asdict(Config()), problems) == Config()
    assert not problems


def test_a_text_key_that_is_named_like_another_kind_takes_only_plain_words():
    """The YAML reader tells text keys by their last part alone."""
    others = {key.field.name for key in schema_keys().values() if not key.is_text}
    for key in schema_keys().values():
        if key.is_text and key.field.name in others:
            assert all(yaml.safe_load(word) == word for word in key.field.metadata["choices"])


def test_a_file_may_set_both_keys_that_are_named_dropout():
    tree = parse_yaml("model: {lora: {r: 2, dropout: 0.1}}\ntrain: {dropout: exact}", Path("config.yaml"))
    assert (tree["model"]["lora"]["dropout"], tree["train"]["dropout"]) == (0.1, "exact")


@pytest.mark.parametrize(("name", "key"), [("configuration.md", "parallel.mp"), ("nccl.md", "nccl.default.algo")])
def test_the_key_reference_is_current(name, key):
    page = (DOCS / name).read_text(encoding="utf-8")
    assert f"| `{key}` |" in page
    assert page == refreshed(page), f"run: python -m launcher.config.reference docs/{name}"
