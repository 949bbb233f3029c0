"""mp and ep on blocks other than Llama's, against plain transformers."""

from math import prod

import pytest
from torch.nn import functional
from transformers.models.nemotron_h import modeling_nemotron_h

from launcher.config.schema.model import ModelConfig
from launcher.models.blueprint import Blueprint
from launcher.shards.model_plan import is_in_layers
from tests.parity.current import CURRENT
from tests.parity.harness import (
    assert_parity,
    assert_same_steps,
    model_folder,
    on_same_ranks,
    parity_config,
    record_steps,
    reference,
    refusal,
)

# Their layers hand on more than one hidden state.
NEED_WHOLE_SEQUENCES = {"gemma4", "gemma4_moe", "deepseek_v4", "glm_moe_dsa"}
WITH_EXPERTS = [name for name, (_, values) in CURRENT.items() if any("experts" in key for key in values)]
# One for each way to split.
KINDS = ["qwen3_5", "olmo3", "gemma4", "gpt_oss", "llama4"]


def assert_all_match(cases):
    """Each case is a model and a layout, and all take equally many ranks."""
    configs = [parity_config(model_folder(model), layout, steps=1) for model, layout in cases]
    faults = []
    for (model, layout), ranks in zip(cases, on_same_ranks(configs, record_steps), strict=True):
        try:
            assert_same_steps(ranks, reference(model_folder(model), 4, 1))
        except AssertionError as error:
            faults.append(f"{model} at {layout}: {error}")
    assert not faults, "\n".join(faults)


def test_each_kind_of_block():
    assert_all_match([*((model, "mp=2") for model in KINDS), ("llama4", "mp=2 ep=2")])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_family_on_three_ranks_that_share_nothing_evenly():
    assert_all_match([(model, "mp=3") for model in CURRENT])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_family_by_sequence():
    layout = "mp=2 sequence_parallel=true train.recompute=selective"
    assert_all_match([(model, layout) for model in CURRENT if model not in NEED_WHOLE_SEQUENCES])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_family_with_its_experts_spread():
    assert_all_match([(model, layout) for model in WITH_EXPERTS for layout in ("mp=2 ep=2", "sharding=2 ep=2")])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "layout",
    [
        "sharding=2 sharding_stage=3 train.recompute=true",
        "sharding=2 sharding_stage=3 engine=deepspeed",
        "pp=2",
    ],
)
def test_each_kind_of_block_beside_another_axis(layout):
    assert_all_match([(model, f"mp=2 {layout}") for model in KINDS])


@pytest.mark.slow
def test_sequence_parallelism_is_refused_where_layers_leave_notes_for_later_ones():
    assert "hand on more than the hidden state" in refusal("gemma4_moe", "mp=2 sequence_parallel=true pp=2")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_norms_and_experts_compile():
    layout = "mp=2 train.compile=true train.compile_backend=aot_eager"
    assert_all_match([(model, layout) for model in ("olmo3", "gpt_oss", "llama4")])


def fused_mamba(projected, conv_weight, conv_bias, dt_bias, decay, *, headdim, ngroups, **given):
    """Stands for mamba_ssm's kernel, which is handed every weight, and calls neither the norm nor `out_proj`."""
    fused_mamba.calls += 1
    tokens, width = projected.shape[1], len(decay) * headdim
    gate, mixed, dt = projected.split([width, len(conv_weight), len(decay)], dim=-1)
    mixed = functional.conv1d(mixed.mT, conv_weight[:, None], conv_bias, padding=3, groups=len(conv_weight))
    mixed = functional.silu(mixed[..., :tokens].mT)
    into, out_of = (part.unflatten(-1, (ngroups, -1)) for part in mixed[..., width:].chunk(2, dim=-1))
    options = {key: given[key] for key in ("chunk_size", "D", "dt_limit")} | {"dt_bias": dt_bias, "dt_softplus": True}
    heads = mixed[..., :width].unflatten(-1, (-1, headdim))
    scanned = modeling_nemotron_h.mamba2_chunk_scan(heads, dt, decay, into, out_of, **options).flatten(2)
    groups = (scanned * functional.silu(gate)).unflatten(-1, (ngroups, -1))
    normed = functional.rms_norm(groups, groups.shape[-1:], eps=given["rmsnorm_eps"]).flatten(2)
    return functional.linear(normed * given["rmsnorm_weight"], given["outproj_weight"], given["outproj_bias"])


def steps_with_a_fused_kernel(trainer):
    fused_mamba.calls = 0
    modeling_nemotron_h.mamba2_split_conv1d_scan_combined = fused_mamba
    return record_steps(trainer), fused_mamba.calls


@pytest.mark.slow
def test_a_kernel_that_calls_no_module_gets_a_ranks_heads():
    path = model_folder("nemotron_h")
    config = parity_config(path, "mp=3 sequence_parallel=true", steps=1)
    ((steps, calls),) = (zip(*ranks, strict=True) for ranks in on_same_ranks([config], steps_with_a_fused_kernel))
    assert all(calls)
    assert_same_steps(steps, reference(path, 4, 1))


def with_a_silent_head(model):
    """With no epsilon, the norm of a rank's slice of zeros would be NaN."""
    model.model.layers[0].self_attn.k_proj.weight[:8] = 0


@pytest.mark.slow
def test_a_norm_over_all_heads_where_one_rank_has_only_zeros():
    assert_parity("olmo3", "mp=2", change=with_a_silent_head)


@pytest.mark.slow
def test_attention_that_shares_keys_stays_whole_together():
    path, styles = str(model_folder("gemma4")), {"layers.2.self_attn": "replicated"}
    config = ModelConfig(path=path)
    config.plan.styles = styles
    plan = Blueprint(config).plan
    assert [block.home for block in plan.blocks if block.attention] == [f"model.layers.{n}.self_attn" for n in (1, 3)]
    assert "can be split alike" in plan.whole["model.layers.0.self_attn.k_proj.weight"]


def test_more_ranks_than_groups_of_heads_are_refused():
    said = refusal("nemotron_h", "mp=5 model.plan.styles={mixer.experts:replicated,layers.2.mixer:replicated}")
    assert "mp=5 is more than the model's 4 groups of heads in model.layers.0.mixer" in said


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in CURRENT.values()}))
def test_nine_tenths_of_the_layers_are_split_at_full_size(model_type):
    """transformers' default config of each type has the proportions of a published model."""
    plan = Blueprint(ModelConfig(type=model_type)).plan
    cuts = [(cut, plan.shapes[name]) for name, cut in plan.tensors.items() if is_in_layers(cut)]
    matrices = [(cut, prod(shape)) for cut, shape in cuts if len(shape) > 1 and not cut.get("buffer")]
    assert sum(size for cut, size in matrices if "sections" in cut) >= 0.9 * sum(size for _, size in matrices)
