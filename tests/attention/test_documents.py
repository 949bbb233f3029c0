"""Packed rows and sliding windows on real ranks."""

from types import SimpleNamespace

import pytest
import torch

from launcher.attention import blocks, fused
from launcher.config.schema.model import ModelConfig
from launcher.models.analysis.attention_kinds import AttentionKind
from launcher.models.analysis.soundness import masks_are_plain
from launcher.models.blueprint import Blueprint
from launcher.training.attention import _attend
from scripts.tiny_models import tiny_values
from tests.parity import packed
from tests.parity.harness import assert_same_steps, model_folder, on_same_ranks, parity_config, slow
from tests.parity.watching import Operators

TWO_RANKS = ["dp=2 train.micro_batch=2", "mp=2 sequence_parallel=true", "pp=2", "sep=2", "cp=2 train.micro_batch=2"]
TWO_RANKS += ["sharding=2 sharding_stage=3 train.recompute=selective"]


@pytest.mark.parametrize("model", ["mistral", "gemma2", slow("gpt2"), slow("llama"), slow("qwen3")])
def test_each_document_matches_one_process_on_it_alone(model):
    """Mistral has a window. Gemma 2 has one too, and a softcap."""
    results = on_same_ranks([packed.packed_config(model, layout) for layout in TWO_RANKS], packed.record_packed_steps)
    for ranks in results:
        assert_same_steps(ranks, packed.reference(model_folder(model), 4))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", "cp=2 sep=2 train.recompute=selective"),
        slow("mistral", "cp=3 mp=2 sequence_parallel=true"),
        slow("llama", "cp=2 pp=2 schedule=zero_bubble"),
        slow("mistral", "engine=deepspeed sharding=2 sharding_stage=3 mp=2 train.recompute=selective"),
    ],
)
def test_packed_rows_match_one_process_on_several_axes(model, layout):
    packed.assert_packed_parity(model, layout)


def _by_the_models_own_function(trainer):
    """As for dropout, which is here too rare to drop anything."""
    fused.attend = None
    for name in trainer.blueprint.trace.attention:
        trainer.job.model.get_submodule(name).attention_dropout = 1e-12


def test_the_models_own_function_runs_document_by_document():
    packed.assert_packed_parity("gemma2", "train.micro_batch=2", prepare=_by_the_models_own_function)


def _largest_square(trainer):
    """Of any tensor in a step: the shorter of its last two dims, where it is as high as the documents or the window."""
    blocks._MASKED_QUERIES = 4
    rows = [[{"input_ids": [7] * length, "labels": [7] * length} for length in (9, 11, 9)]] * len(trainer.my_rows)
    with Operators() as operators:
        trainer.train_step(samples=packed.samples_of(rows) if trainer.config.data.pack else None)
    shapes = [shape for one in operators.seen for shape, _ in one.inputs]
    masked = [one for one in operators.seen if "attention" in one.name and len(one.inputs) in (4, 7)]
    whole_row = [shape for shape in shapes if len(shape) > 1 and {shape[-1], shape[-2]} <= {29, 30, 32}]
    return len(whole_row), max((max(one.inputs[-1][0]) for one in masked), default=0)


@pytest.mark.parametrize(("model", "pack", "largest"), [("llama", True, 0), ("mistral", False, 7), ("gemma2", True, 0)])
def test_no_axis_makes_a_mask_of_the_whole_row(model, pack, largest):
    """A window of 4 needs a mask for each run of 4 queries, with its 7 keys."""
    layouts = [layout for layout in TWO_RANKS if model != "gemma2" or "cp=" not in layout]
    configs = [parity_config(model_folder(model), f"{one} data.pack={pack}", seq_len=29) for one in layouts]
    for ranks in on_same_ranks(configs, _largest_square):
        assert list(ranks) == [(0, largest)] * 2


def test_fp32_on_a_gpu_gets_a_key_head_for_each_query_head():
    query, key = (torch.empty(1, heads, 5, 8, device="meta") for heads in (6, 2))
    task = SimpleNamespace(batch=SimpleNamespace(documents=None))
    given = _attend(
        task, AttentionKind(is_sdpa=True), False, lambda *args, **options: args, None, query, key, key, None
    )
    assert [tensor.shape for tensor in given[1:4]] == [query.shape] * 3 and given[4] is None


@pytest.mark.parametrize(
    ("model_type", "plain"),
    [("gemma3_text", True), ("gpt_oss", True), ("qwen3_next", True), ("bloom", False), ("llama4_text", True)],
)
def test_a_model_that_uses_masks_in_its_own_way_keeps_them(model_type, plain):
    assert masks_are_plain(Blueprint(ModelConfig(type=model_type, config=tiny_values(model_type)))) == plain
