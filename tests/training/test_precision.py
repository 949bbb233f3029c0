"""bf16 against plain transformers in fp32, and the tensors that a model's class keeps in fp32."""

from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.cli.main import main
from launcher.errors import RequestError
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from scripts.tiny_models import tiny_values
from tests.models.test_families import NAMED
from tests.parity.harness import (
    assemble,
    assert_close,
    expand,
    on_same_ranks,
    parity_config,
    pieces,
    record_steps,
    reference,
    rows_file,
    scratch,
)
from tests.training.test_step import HALF_TOLERANCE

AXES = ["dp=2", "sharding=2 sharding_stage=3", "mp=2 sequence_parallel=true", "pp=2", "sep=2", "cp=2", "ep=2", "mp=2"]
BIAS = torch.linspace(5.0, 5.03, 4)


@cache
def saved(model_type):
    """Every token takes every expert, or rounding would move some tokens to others."""
    values = tiny_values(model_type)
    values |= {key: 4 for key in ("num_experts_per_tok", "moe_k") if key in values}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    for name, tensor in model.state_dict().items():
        if "correction_bias" in name:
            tensor.copy_(BIAS)
        elif tensor.is_floating_point():
            tensor.add_(0.05 * torch.randn_like(tensor))
    model.save_pretrained(scratch() / f"family_{model_type}")
    return scratch() / f"family_{model_type}"


def runs_on(model_type, layout):
    has_experts = "moe" in model_type or model_type in ("mixtral", "deepseek_v3")
    return (has_experts or layout != "ep=2") and (model_type, layout) != ("gemma2", "cp=2")


def assert_bf16_gradients(cases):
    configs = [parity_config(saved(name), f"{layout} train.precision=bf16", steps=1) for name, layout in cases]
    for (name, layout), ranks in zip(cases, on_same_ranks(configs, record_steps), strict=True):
        expected = reference(saved(name), 4, 1)[0]
        what = f"{name} at {layout}: the gradient"
        assert_close(assemble([steps[0][1] for steps in ranks]), expected.grads, what, HALF_TOLERANCE["bf16"])


def test_bf16_gradients_of_each_named_family_match_one_process():
    """The families take turns on the axes."""
    cases = [(name, AXES[index % len(AXES)]) for index, name in enumerate(NAMED)]
    assert_bf16_gradients([(name, layout if runs_on(name, layout) else "sharding=2") for name, layout in cases])


@pytest.mark.slow
@pytest.mark.parametrize("layout", AXES)
def test_bf16_gradients_of_every_named_family_on_each_axis(layout):
    assert_bf16_gradients([(name, layout) for name in NAMED if runs_on(name, layout)])


def _types_and_state(trainer):
    """The type of each tensor as its module runs, and the values of the routers' biases after a step."""
    types = {}

    def note(name, module, args):
        tensors = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
        types.update({key: tensor.dtype for key, tensor in tensors})

    for name, module in trainer.job.model.named_modules():
        module.register_forward_pre_hook(lambda *args, name=name: note(name, *args))
    trainer.train_step()
    held = [one for one in trainer.state() if "correction_bias" in one.shard.name]
    return types, pieces(held, "weight") + pieces(held, "buffer")


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe"])
def test_tensors_have_the_types_that_from_pretrained_gives_them_on_every_layout(model_type):
    """ERNIE's bias is a frozen parameter, and DeepSeek's a buffer."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(saved(model_type), dtype=torch.bfloat16).state_dict()
    layouts = ["dp=2", "sharding=2", "sharding=2 sharding_stage=3 offload=true", "mp=2", "pp=2", "ep=2"]
    common = "train.precision=bf16 train.router_aux_weight=0"
    configs = [parity_config(saved(model_type), f"{layout} {common}", steps=1) for layout in layouts]
    for layout, ranks in zip(layouts, on_same_ranks(configs, _types_and_state), strict=True):
        types = {name: dtype for seen, _ in ranks for name, dtype in seen.items() if name in loaded}
        assert types == {name: loaded[name].dtype for name in types}, layout
        assert any(dtype == torch.float32 for name, dtype in types.items() if name.endswith("gate.weight"))
        biases = assemble([state for _, state in ranks]).values()
        assert biases and all(torch.equal(bias.flatten(), BIAS) for bias in biases), layout


def test_an_export_in_bf16_keeps_them_in_fp32(tmp_path):
    words = f"model=hf model.path={saved('deepseek_v3')} data=tokens data.path={rows_file(2)} data.seq_len=21"
    words += f" train.steps=1 train.global_batch=2 train.precision=bf16 cluster.device=cpu run.dir={tmp_path / 'run'}"
    assert main(expand(words)) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export"), "--dtype", "bf16"]) == 0
    tensors = load_file(tmp_path / "export" / "model.safetensors")
    kept = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert kept == {name for name in tensors if name.endswith(("mlp.gate.weight", "correction_bias"))}
    assert torch.equal(tensors["model.layers.1.mlp.gate.e_score_correction_bias"], BIAS)


def test_deepspeed_which_would_round_them_is_refused():
    config = parity_config(saved("deepseek_v3"), "engine=deepspeed sharding=2 train.precision=bf16")
    with pytest.raises(RequestError, match=r"keeps model.layers.1.mlp.gate.weight in fp32"):
        preflight(config, resolve_topology(config.parallel))
