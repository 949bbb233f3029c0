import json
from types import SimpleNamespace

import pytest

from launcher.config import compose
from launcher.plugins import deepspeed as plugin
from launcher.plugins.deepspeed.settings import deepspeed_config
from tests.parity.harness import assert_parity, refusal, slow


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "sharding=2 sharding_stage=3 mp=2 train.recompute=true", 4),
        ("gpt2", "sharding=2 sharding_stage=2 offload=true", 4),
        *(slow("llama", f"sharding=2 sharding_stage={stage} mp=4", 4) for stage in (1, 2, 3)),
        *(
            slow(model, f"sharding=2 sharding_stage={stage}", 4)
            for model in ("llama", "qwen3", "gpt2", "gemma2", "granite")
            for stage in (1, 2, 3)
        ),
        *(slow("qwen3", f"sharding=3 sharding_stage={stage} offload=true", 6) for stage in (1, 3)),
        slow("llama", "dp=2 sharding=2 sharding_stage=3", 8),
        slow("llama", "dp=2 sep=2 sharding_stage=2", 4),
        slow("mistral", "sharding=2 sep=2 sharding_stage=3", 4),
        slow("mistral", "cp=2", 4),
        slow("mixtral", "sharding=2 mp=2 sharding_stage=3", 4),
        slow("gpt2", "sharding=2 mp=2 sharding_stage=3", 4),
    ],
)
def test_matches_one_process(model, layout, batch):
    assert_parity(model, f"engine=deepspeed {layout}", batch)


def test_its_config_is_extended_and_written_to_the_run_folder(tmp_path):
    extra = "engine.config.zero_optimization.reduce_bucket_size=1000"
    assert_parity("llama", f"engine=deepspeed sep=2 {extra} run.dir={tmp_path}", optim="adamw")
    written = json.loads((tmp_path / "deepspeed.json").read_text())
    assert (written["zero_optimization"]["stage"], written["zero_optimization"]["reduce_bucket_size"]) == (1, 1000)
    assert written["gradient_accumulation_steps"] == 4


def test_a_dotted_key_from_a_file_reaches_its_nested_place():
    config = compose(["engine=deepspeed"])
    config.engine.config = {"zero_optimization.reduce_bucket_size": 1000}
    layout = SimpleNamespace(config=config, microbatches=1, dtype="float32")
    assert deepspeed_config(layout, on_gpu=False)["zero_optimization"]["reduce_bucket_size"] == 1000


@pytest.mark.parametrize(
    ("model", "layout", "expected"),
    [
        ("llama", "pp=2 sharding=2", ["parallel.pp:", "engine=torch", "parallel.sharding=4"]),
        ("mixtral", "ep=2", ["parallel.ep:", "parallel.sharding=2"]),
        ("llama", "dp=2 sharding=2 sharding_stage=2", ["hybrid", "parallel.sharding=4"]),
        ("llama", "engine.config.gradient_allreduce_op=sum", ["engine.config.gradient_allreduce_op: it is not known"]),
        ("llama", "train.precision=fp16", ["GPUs only", "bf16"]),
        ("llama", "engine.config.gradient_clipping=2", ["engine.config.gradient_clipping", "train.clip_norm"]),
    ],
)
def test_refusals_name_the_nearest_layout(model, layout, expected):
    message = refusal(model, f"engine=deepspeed {layout}")
    assert [part for part in expected if part not in message] == []


def test_without_deepspeed_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(plugin, "find_spec", lambda name: None)
    assert "pip install 'parallel-launcher[deepspeed]'" in refusal("llama", "engine=deepspeed")
