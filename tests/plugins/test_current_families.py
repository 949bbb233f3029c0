"""This year's families on packed rows, against each document alone in plain transformers."""

from itertools import pairwise

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.models.blueprint import Blueprint
from launcher.testing import assert_parity
from tests.parity import packed
from tests.parity.current import CURRENT
from tests.parity.harness import (
    assemble,
    assert_close,
    assert_same_steps,
    expand,
    model_folder,
    on_ranks,
    on_same_ranks,
    parity_config,
    record_steps,
    reference,
    scratch,
)
from tests.parity.models import MODELS
from tests.parity.watching import Operators

AXES = [
    "mp=2",
    "pp=2 train.micro_batch=2",
    "sharding=2 sharding_stage=3 train.recompute=true",
    "sep=2 train.micro_batch=2",
    "cp=2 train.recompute=selective",
]
WITH_EXPERTS = [name for name, (_, values) in CURRENT.items() if any("experts" in key for key in values)]


def assert_all_match(cases):
    """Each case is a model and a layout, and all take equally many ranks."""
    configs, faults = [packed.packed_config(model, layout) for model, layout in cases], []
    for (model, layout), ranks in zip(cases, on_same_ranks(configs, packed.record_packed_steps), strict=True):
        try:
            assert_same_steps(ranks, packed.reference(model_folder(model), 4))
        except AssertionError as error:
            faults.append(f"{model} at {layout}: {error}")
    assert not faults, "\n".join(faults)


def test_each_new_kind_of_layer_on_an_axis_that_it_bears_on():
    assert_all_match(
        [
            ("qwen3_5", "cp=2 train.micro_batch=2"),
            ("gemma4", "pp=2 schedule=interleaved train.recompute=true"),
            ("gpt_oss", "cp=2"),
            ("gpt_oss", "sep=2"),
            ("llama4", "cp=2"),
            ("glm_moe_dsa", "pp=2"),
            ("glm_moe_dsa", "sep=2"),
        ]
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("model", CURRENT)
def test_each_family_on_each_axis(model):
    layouts = [*AXES, "sharding=2 ep=2"] if model in WITH_EXPERTS else AXES
    assert_all_match([(model, layout) for layout in layouts])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_axes_together():
    assert_all_match(
        [
            ("qwen3_5", "mp=2 sequence_parallel=true cp=2 sharding_stage=3"),
            ("nemotron_h", "sep=2 pp=2 schedule=zero_bubble"),
            ("llama4", "mp=2 sequence_parallel=true sep=2"),
            ("gemma4", "mp=2 pp=2 schedule=dualpipe train.recompute=selective"),
            ("glm_moe_dsa", "cp=2 pp=2 train.recompute=true"),
            ("lfm2", "engine=deepspeed sharding=2 sharding_stage=2 mp=2"),
        ]
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_more_ranks_than_groups_of_heads():
    assert_all_match([("qwen3_5", "sep=5"), ("nemotron_h", "cp=5 train.recompute=selective")])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_compiled():
    layout = "train.compile=true train.compile_backend=aot_eager"
    assert_all_match([("lfm2", f"sep=2 {layout}"), ("gpt_oss", f"mp=2 {layout}"), ("gemma4", f"pp=2 {layout}")])


@pytest.mark.slow
def test_rows_that_are_not_packed():
    cases = [("qwen3_5", "sep=2 train.micro_batch=2"), ("glm_moe_dsa", "cp=2 train.micro_batch=2"), ("gpt_oss", "cp=2")]
    cases += [("llama4", "cp=2 train.micro_batch=2"), ("llama4", "dp=2 train.micro_batch=2")]
    results = on_same_ranks([parity_config(model_folder(model), layout) for model, layout in cases], record_steps)
    for (model, _), ranks in zip(cases, results, strict=True):
        assert_same_steps(ranks, reference(model_folder(model), 4, 2))


@pytest.mark.slow
def test_heads_of_width_512(monkeypatch):
    """One step only. Gemma 4 does not scale its scores, so with random weights an update magnifies rounding."""
    monkeypatch.setitem(MODELS, "wide_heads", ("gemma4_text", CURRENT["gemma4"][1] | {"global_head_dim": 512}))
    configs = [packed.packed_config("wide_heads", layout) for layout in ("sep=2", "cp=2")]
    for ranks in on_same_ranks(configs, packed.record_packed_steps):
        assert_same_steps([steps[:1] for steps in ranks], packed.reference(model_folder("wide_heads"), 4)[:1])


@pytest.mark.slow
def test_adapters_on_a_share_of_a_mixers_heads():
    words = f"model=hf model.path={model_folder('qwen3_5')} model.lora.r=2 sep=2 mp=2 data=tokens data.pack=true"
    data = f"data.path={parity_config(model_folder('qwen3_5'), '').data.path} data.seq_len=21 cluster.device=cpu"
    assert_parity(*expand(f"{words} {data}"), steps=2)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", ["pp=2", "cp=2", "mp=2"])
def test_each_family_runs_in_bf16(layout):
    configs = [packed.packed_config(model, f"{layout} train.precision=bf16") for model in CURRENT]
    for model, ranks in zip(CURRENT, on_same_ranks(configs, packed.record_packed_steps), strict=True):
        metrics, expected = ranks[0][0][0], packed.reference(model_folder(model), 4)[0]
        assert metrics["loss"] == pytest.approx(expected.loss, rel=0.01), model
        if metrics["grad_norm"] != pytest.approx(expected.grad_norm, rel=0.15):
            # Rounding may send a token with a large gradient to another expert. Plain transformers must then do so too.
            expected = packed.reference(model_folder(model), 4, torch.bfloat16)[0]
        assert metrics["grad_norm"] == pytest.approx(expected.grad_norm, rel=0.15), model


def _first_gradients(ranks):
    return assemble([steps[0][1] for steps in ranks])


def test_an_fp32_residual_crosses_a_cut_of_a_bf16_run_unrounded():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=101, hidden_size=16, num_hidden_layers=2, residual_in_fp32=True)
    config.tie_word_embeddings = False
    transformers.MambaForCausalLM(config).save_pretrained(scratch() / "mamba")
    whole, cut = (
        on_ranks(parity_config(scratch() / "mamba", f"pp={pp} train.precision=bf16", steps=1), record_steps)
        for pp in (1, 2)
    )
    assert_close(_first_gradients(cut), _first_gradients(whole), "the gradient", tolerance=1e-6)


def _by_document(function, dim, edges_of):
    """A kernel that keeps documents apart, as those of fla and causal-conv1d do."""

    def kernel(*args, **kwargs):
        edges = edges_of(kwargs)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("cu_seqlens", "cu_seq_lens_q", "seq_idx")}
        if edges is None:
            return function(*args, **kwargs)

        def piece(value, start, stop):
            is_by_token = isinstance(value, torch.Tensor) and value.ndim > 2
            return value.narrow(dim, start, stop - start) if is_by_token else value

        results = [
            function(*(piece(one, *span) for one in args), **{key: piece(one, *span) for key, one in kwargs.items()})
            for span in pairwise(edges)
        ]
        if isinstance(results[0], tuple):
            return torch.cat([result[0] for result in results], dim), None
        return torch.cat(results, dim)

    return kernel


def _convolution_edges(kwargs):
    numbers = kwargs.get("seq_idx")
    return None if numbers is None else [0, *numbers[0].bincount().cumsum(0).tolist()]


def _steps_and_calls(trainer, scan_keeps_apart):
    def scan_edges(kwargs):
        return kwargs["cu_seqlens"].tolist() if scan_keeps_apart and kwargs.get("cu_seqlens") is not None else None

    module, calls = modeling_qwen3_5, []
    module.causal_conv1d_fn = _by_document(module.causal_conv1d_fn, 2, _convolution_edges)
    module.torch_chunk_gated_delta_rule = _by_document(module.torch_chunk_gated_delta_rule, 1, scan_edges)
    steps = packed.record_packed_steps(trainer)
    trainer.job.model.model.layers[0].linear_attn.out_proj.register_forward_hook(lambda *_: calls.append(None))
    trainer.evaluate(packed.samples_of([packed.documents(0, 0)] * 4))
    return steps, len(calls)


@pytest.mark.parametrize(("scan_keeps_apart", "calls"), [(True, 1), (False, 16)])
def test_fused_kernels_get_all_documents_at_once_only_if_they_keep_them_apart(scan_keeps_apart, calls):
    config = packed.packed_config("qwen3_5", "train.micro_batch=4 train.recompute=selective")
    ((steps, seen),) = on_ranks(config, _steps_and_calls, scan_keeps_apart)
    assert_same_steps([steps], packed.reference(model_folder("qwen3_5"), 4))
    assert seen == calls


def _masks_of_whole_rows(trainer):
    rows = [[{"input_ids": [7] * length, "labels": [7] * length} for length in (9, 11, 9)]] * len(trainer.my_rows)
    with Operators() as operators:
        trainer.train_step(samples=packed.samples_of(rows))
    shapes = {shape for one in operators.seen for shape, _ in one.inputs}
    return [shape for shape in shapes if shape[-2:] == (packed.SEQ_LEN, packed.SEQ_LEN)]


@pytest.mark.slow
def test_no_family_makes_a_mask_of_the_whole_packed_row():
    configs = [packed.packed_config(model, "") for model in CURRENT]
    assert on_same_ranks(configs, _masks_of_whole_rows) == [([],)] * len(CURRENT)


def test_the_plan_says_what_is_carried():
    plan = Blueprint(ModelConfig(path=str(model_folder("gemma4")))).plan
    crossing = {(one.module.removeprefix("model."), one.key, one.index) for one in plan.carried if one.crosses(2)}
    keys_and_values = {("layers.0", "sliding_attention"), ("layers.1", "full_attention")}
    assert crossing == {
        ("embed_tokens_per_layer", None, None),
        ("per_layer_projection_norm", None, None),
        *((*one, index) for one in keys_and_values for index in (0, 1)),
    }
    assert type(plan).from_json(plan.to_json()) == plan


class Stashing(torch.nn.Module):
    """Its first layer leaves the second a choice, which has no gradient, in an attribute."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        self.layers[0].register_forward_hook(lambda _, args, output: vars(self).update(choice=output.argmax(-1)))

    def forward(self, hidden):
        return self.layers[1](self.layers[0](hidden).relu() + self.choice[:, None])


def test_what_a_layer_hands_on_behind_the_models_back_is_refused():
    config = compose([f"model._target_={__name__}.Stashing", "model.input_shape=[4]"])
    assert Blueprint(config.model).plan.no_stages == "layers.1 depends on layers.0 other than through what that returns"
