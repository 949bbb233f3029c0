"""Hugging Face families, each as a tiny model, many to a set of ranks."""

import json
import logging

import pytest
import torch
import transformers

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.cli.main import main
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.shards import Box
from launcher.testing import assert_parity
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from scripts.support_page import PAGE, Row, read_rows, with_rows
from scripts.support_table import TYPES, outcomes, survey, tiny_trial
from scripts.tiny_models import tiny_values
from tests.examples.commands import launch
from tests.parity.harness import expand, model_folder, parity_config, slow

NAMED = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "olmo2",
    "smollm3",
    "gpt2",
    "gpt_neox",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "deepseek_v3",
]
MP_PP, SEP_CP = "parallel.mp=2 parallel.pp=2", "parallel.sep=2 parallel.cp=2 data.pack=true"
BY_SEQUENCE = "parallel.sharding=2 parallel.sharding_stage=3 parallel.mp=2 parallel.sequence_parallel=true"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("types", "layout"),
    [
        (
            ["gemma3", "phi3", "gpt_neox", "olmo2", "deepseek_v3", "gpt_oss", "opt", "openai-gpt"],
            "parallel.mp=2 parallel.pp=2",
        ),
        (["ergo"], "parallel.sharding=2"),  # Its experts hold a module with a row for each of them.
        slow(NAMED, MP_PP),
        slow(NAMED, SEP_CP),
        slow(NAMED, BY_SEQUENCE),
        slow(NAMED, "parallel.sep=2 parallel.mp=2"),
    ],
)
def test_families_match_one_process(types, layout, tmp_path):
    assert dict(outcomes(types, layout, tmp_path)) == dict.fromkeys(types, "ok")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_rows_of_the_support_table_still_hold(tmp_path):
    written = read_rows(PAGE.read_text())
    types = ["gemma4", "qwen3_5_moe", "llama4", "bloom", "mamba", "roberta", "blip"]
    assert {name: row.cells() for name, row in survey(types, tmp_path).items()} == {one: written[one] for one in types}


def test_the_support_table_has_every_type_and_none_is_wrong():
    rows = read_rows(PAGE.read_text())
    assert sorted(rows) == TYPES
    assert {cell for cells in rows.values() for cell in cells[:-2]} <= {"ok", "refused", "no tiny model", ""}


def test_the_support_table_is_read_back_as_it_was_written():
    row = Row(share=0.5)
    row.record(["mp", "pp"], "ok")
    row.record(["sep"], "refused: sep cannot compute it: a | b")
    assert row.cells() == ["ok", "ok", "", "", "refused", "", "", "", "50%", "a / b"]
    rows = read_rows(PAGE.read_text()) | {"new": row.cells()}
    assert read_rows(with_rows(PAGE.read_text(), rows)) == rows


@pytest.mark.parametrize("model_type", ["sarvam_moe", slow("lara_mini")])
def test_weights_that_are_saved_fused_are_read_by_box(model_type, tmp_path):
    trial = tiny_trial(model_type, "", tmp_path)
    saved = PretrainedWeights(trial.config.model.path, trial.blueprint)
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / model_type).named_parameters():
        box = Box.whole(weight.shape).along(0, range(len(weight) // 2, len(weight)))
        saved.read_into(name, box, target := torch.zeros(box.size))
        assert torch.equal(target, weight[box.slices]), name


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["sarvam_moe", "lara_mini"])
def test_weights_that_were_saved_fused_are_exported_for_from_pretrained(model_type, tmp_path):
    config = tiny_trial(model_type, "", tmp_path).config
    command = f"model=hf model.path={config.model.path} data=tokens data.path={config.data.path} data.seq_len=21 mp=2"
    command += " train.steps=1 train.global_batch=2 train.router_aux_weight=0 optim=sgd optim.lr=1e-9"
    assert main(expand(f"{command} cluster.device=cpu run.dir={tmp_path / 'run'}")) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load(tmp_path / "export").state_dict(), load(config.model.path).state_dict())


def _preflight(model_type, overrides="", **values):
    config = compose(expand(f"data.seq_len=16 {overrides}"))
    values = tiny_values(model_type) | {"vocab_size": 256} | values
    config.model = ModelConfig(type=model_type, tokenizer="bytes", config=values)
    return preflight(config, resolve_topology(config.parallel))


@pytest.mark.parametrize(
    ("model_type", "overrides", "values", "message"),
    [
        ("bert", "", {"is_decoder": False}, "set model.config.is_decoder=true"),
        ("roberta", "sep=2", {}, "numbers its positions in its own way"),
        ("roberta", "mp=2 sequence_parallel=true", {}, "number them their own way"),
        ("opt", "", {"layerdrop": 0.1}, "set model.config.layerdrop=0.0"),
        ("mamba", "mp=2", {}, "no part of a mamba layer"),
    ],
)
def test_what_would_train_wrongly_is_refused(model_type, overrides, values, message):
    with pytest.raises(RequestError) as error:
        _preflight(model_type, overrides, **values)
    assert message in str(error.value)


def test_the_user_is_told_what_stays_whole(caplog):
    with caplog.at_level(logging.WARNING):
        _preflight("bamba", "mp=2")
    assert "layers.*.mamba.in_proj.weight" in caplog.text
    assert "feed_forward" not in caplog.text


def test_the_vision_tower_of_a_composite_model_is_frozen_and_its_text_dropout_is_found():
    values = tiny_values("gemma3") | {"text_config.attention_dropout": 0.1, "dtype": "bfloat16"}
    blueprint = Blueprint(ModelConfig(type="gemma3", config=values))
    assert blueprint.frozen == {name for name in blueprint.shapes if "language_model" not in name}
    assert blueprint.randomness == ["text_config.attention_dropout"]
    assert {str(parameter.dtype) for parameter in blueprint.model.parameters()} == {"torch.float32"}


def test_the_idle_tower_of_a_composite_model_counts_neither_as_frozen_nor_as_trained():
    def blueprint(**patterns):
        return Blueprint(ModelConfig(type="gemma3", config=tiny_values("gemma3"), **patterns))

    with pytest.raises(RequestError, match="nothing is frozen"):
        blueprint(trainable=["language_model.norm"])
    with pytest.raises(RequestError, match="every parameter that text reaches is frozen"):
        blueprint(freeze=["*"], trainable=["vision_tower"])
    chosen = blueprint(freeze=["*"], trainable=["language_model.norm"])
    assert chosen.shapes.keys() - chosen.frozen - chosen.buffers == {"model.language_model.norm.weight"}


def _copy_of_llama(folder, **values):
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(model_folder("llama") / "model.safetensors")
    config = json.loads((model_folder("llama") / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))
    return folder


def test_weights_that_cannot_be_dequantised_are_refused(tmp_path):
    config = parity_config(_copy_of_llama(tmp_path / "awq", quantization_config={"quant_method": "awq"}), "")
    with pytest.raises(RequestError, match="are quantised"):
        preflight(config, resolve_topology(config.parallel))


_OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_allowed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder, mark = _copy_of_llama(tmp_path / "own", model_type="own_llama", auto_map=classes), tmp_path / "ran"
    (folder / "own.py").write_text(_OWN_CODE.format(mark=str(mark)))
    command = f"model=hf model.path={folder} data=tokens data.path={parity_config(folder, '').data.path} mp=2"
    command = expand(f"{command} data.seq_len=21 train.steps=1 train.global_batch=2 run.dir={tmp_path / 'run'}")
    assert main(command) == 2
    assert "model.trust_remote_code" in capsys.readouterr().err
    assert not mark.exists()

    assert main([*command, "model.trust_remote_code=true", "cluster.device=cpu"]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert type(exported).__name__ == "OwnModel"


@pytest.mark.slow
def test_a_large_composite_model_is_scaled_down_to_be_verified():
    sizes = "model.config.text_config.num_hidden_layers=6 model.config.vision_config.num_hidden_layers=12"
    assert_parity(*expand(f"model=hf model.type=gemma3 model.tokenizer=bytes {sizes} mp=2 cluster.device=cpu"), steps=1)


def test_the_example_learns(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "any_hf_model/neox.yaml", tmp_path)
    assert steps[-1]["loss"] < 0.85 * steps[0]["loss"]
