from dataclasses import asdict, fields
from pathlib import Path

import pytest

from launcher.config import Config
from launcher.config.keys import schema_keys
from launcher.config.reference import field_docs, refreshed
from launcher.config.values import build_config

DOCS = Path(__file__).parents[2] / "docs"


def test_every_field_is_documented():
    sections = {Config, *(key.section for key in schema_keys().values())}
    missing = [field.name for section in sections for field in fields(section) if field.name not in field_docs(section)]
    assert not missing


def test_every_default_passes_its_own_check():
    problems = []
    assert build_config(asdict(Config()), problems) == Config()
    assert not problems


def test_keys_of_one_name_agree_on_being_text():
    """The YAML reader tells text keys by their last part alone."""
    texts = {key.field.name for key in schema_keys().values() if key.is_text}
    assert not [name for name, key in schema_keys().items() if key.field.name in texts and not key.is_text]


@pytest.mark.parametrize(("name", "key"), [("configuration.md", "parallel.mp"), ("nccl.md", "nccl.default.algo")])
def test_the_key_reference_is_current(name, key):
    page = (DOCS / name).read_text(encoding="utf-8")
    assert f"| `{key}` |" in page
    assert page == refreshed(page), f"run: python -m launcher.config.reference docs/{name}"
