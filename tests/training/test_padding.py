"""Padding is not computed, and the head sees only the tokens that have a label."""

import json

import numpy as np
import pytest

from launcher.config import compose
from launcher.data import Samples
from launcher.training.batch import trimmed_length
from tests.parity.harness import expand, model_folder, on_ranks, on_same_ranks, parity_config

LENGTHS, LABELS = [5, 16, 40, 9], [2, 0, 7, 8]


def _tokens_computed(trainer):
    layer, head = [], []
    model, seq_len = trainer.job.model, trainer.config.data.seq_len
    trainer.job.stages[0][0].input_layernorm.register_forward_pre_hook(lambda _, args: layer.append(args[0].shape[1]))
    if trainer.groups.at["pp"] == trainer.groups.degrees.pp - 1:
        model.lm_head.register_forward_hook(lambda _, args, logits: head.append(logits.shape[:-1].numel()))
    at, lengths, labels = np.arange(seq_len), *(np.array(one)[trainer.my_rows, None] for one in (LENGTHS, LABELS))
    ids = np.where(at < lengths, 7, 0)
    samples = Samples(ids, np.where((lengths - labels <= at) & (at < lengths), ids, -100), lengths[:, 0], None)
    metrics = trainer.train_step(samples=samples)
    return layer, head, metrics["tokens"], round(metrics["tokens_per_second"] * metrics["step_seconds"])


def test_each_axis_computes_a_row_up_to_its_own_length():
    """A microbatch with no label still gives the head one token."""
    whole, halves, labelled = [8, 16, 40, 16], [4, 8, 20, 8], [2, 1, 7, 8]
    expected = {
        "dp=2": [(whole[:2], labelled[:2]), (whole[2:], labelled[2:])],
        "sharding=2 sharding_stage=3": [(whole[:2], labelled[:2]), (whole[2:], labelled[2:])],
        "mp=2 sequence_parallel=true": [(halves, labelled)] * 2,
        "pp=2": [(whole, []), (whole, labelled)],
        "sep=2": [(halves, [2, 1, 1, 8]), (halves, [1, 1, 7, 1])],
        "cp=2": [(halves, [1, 1, 7, 4]), (halves, [2, 1, 1, 4])],
    }
    configs = [parity_config(model_folder("qwen2"), layout, seq_len=2048) for layout in expected]
    for ranks, (layout, tokens) in zip(on_same_ranks(configs, _tokens_computed), expected.items(), strict=True):
        assert list(ranks) == [(*pair, sum(LABELS), sum(LENGTHS)) for pair in tokens], layout


@pytest.mark.slow
def test_deepspeed_runs_the_head_on_the_labelled_tokens_too():
    config = parity_config(model_folder("qwen2"), "engine=deepspeed sharding=2 sharding_stage=3", seq_len=2048)
    assert [rank[:2] for rank in on_ranks(config, _tokens_computed)] == [([8, 16], [2, 1]), ([40, 16], [7, 8])]


def test_lengths_are_few_and_close_to_the_rows():
    lengths = {longest: trimmed_length(longest) for longest in range(8193)}
    assert len(set(lengths.values())) == 64
    assert all(longest <= length <= max(longest + 8, 1.125 * longest) for longest, length in lengths.items())


def _first_length(trainer):
    seen = []
    trainer.job.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    trainer.train_step()
    return seen[0]


def test_a_model_whose_positions_depend_on_the_length_keeps_its_padding(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3]}))
    words = f"data=tokens data.path={tmp_path}/rows.jsonl train.global_batch=1 cluster.device=cpu"
    words += " model.config.max_position_embeddings=32 model.config.rope_parameters={rope_type:dynamic,factor:2.0}"
    configs = [compose(expand(f"{words} data.seq_len={length}")) for length in (32, 64)]
    assert on_same_ranks(configs, _first_length) == [(8,), (64,)]
