"""Samples are dealt out by length, and a microbatch's rows are joined. Neither changes a gradient."""

import json

import numpy as np
import pytest

from launcher.config import compose
from launcher.data import open_dataset
from launcher.plugin import Plugin
from launcher.topology import resolve_degrees
from launcher.training.blueprints import blueprint_of
from launcher.training.dealing import Dealer, deal
from launcher.training.joining import longest_joined_row
from tests.objectives import test_parity as objectives
from tests.parity.harness import (
    STEPS,
    assert_same_steps,
    expand,
    model_folder,
    on_same_ranks,
    parity_config,
    record_steps,
    reference,
    slow,
)

BATCH = 8


def _skewed(count):
    return np.random.default_rng(0).lognormal(5, 1, count).clip(2, 1024).astype(np.int64)


@pytest.mark.parametrize(("micro_batch", "pads"), [(1, True), (4, False), (16, False)])
def test_ranks_get_nearly_equal_tokens(micro_batch, pads):
    lengths = _skewed(128)
    shares = deal(lengths, 8, micro_batch, pads)
    assert sorted(shares.flatten()) == list(range(128))
    mean = lengths.sum() / 8
    assert lengths.reshape(8, -1).sum(axis=1).max() > 1.25 * mean
    assert lengths[shares].sum(axis=1).max() < 1.05 * mean


def test_rows_that_are_padded_together_have_similar_lengths():
    lengths = _skewed(128)
    padded = 4 * lengths[deal(lengths, 2, 4, pads=True)].reshape(-1, 4).max(axis=1).sum()
    assert padded < 1.1 * lengths.sum() < 0.7 * 4 * lengths.reshape(-1, 4).max(axis=1).sum()


def test_samples_of_one_length_stay_in_order():
    assert deal(np.full(8, 5), 2, 2, pads=False).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_many_ranks_run_each_sample_once_and_look_up_only_their_neighbours(tmp_path):
    """40 ranks make two pools of 16 and one of 8. The data is a shuffled mixture, with a part held out."""
    for name in "ab":
        rows = (json.dumps({"input_ids": [7] * length}) + "\n" for length in _skewed(50).tolist())
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    words = f"data=tokens data.mixture=[{{path:{tmp_path}/a.jsonl}},{{path:{tmp_path}/b.jsonl}}] data.seq_len=300"
    dataset = open_dataset(compose(expand(f"{words} data.validation_fraction=0.1")), 256)
    assert dataset.lengths_at(np.arange(80, 160)).tolist() == dataset.take(80, 80).lengths.tolist()
    shares = [Dealer(dataset, range(2 * rank, 2 * rank + 2), 80, 1, pads=True).rows_at(80) for rank in range(40)]
    assert sorted(np.concatenate(shares)) == list(range(80))
    assert [set(share // 32) for share in shares] == [{rank // 16} for rank in range(40)]


def _watched_steps(trainer):
    """The steps, the rank's samples in the last one, and the rows that each microbatch ran as."""
    rows, make_batch = [], trainer.job.make_batch

    def noting(samples):
        batch = make_batch(samples)
        rows.append(len(batch.input_ids))
        return batch

    trainer.job.make_batch = noting
    return record_steps(trainer), trainer.step_rows.tolist(), rows


def _check(cases):
    """Four rows of up to 21 tokens are joined to more than `data.seq_len`, and to at most the model's context."""
    layouts = [f"{layout} train.micro_batch=4" for _, layout in cases]
    configs = [parity_config(model_folder(model), one, BATCH) for (model, _), one in zip(cases, layouts, strict=True)]
    results = on_same_ranks(configs, _watched_steps)
    for (model, _), ranks in zip(cases, results, strict=True):
        assert_same_steps([steps for steps, _, _ in ranks], reference(model_folder(model), BATCH, STEPS))
    return results


AXES = ["sharding=2 sharding_stage=3", "mp=2 sequence_parallel=true", "pp=2", "sep=2", "cp=2"]
MORE = [
    "dp=2 train.recompute=selective",
    "dp=2 train.compile=true train.compile_backend=aot_eager",
    "engine=deepspeed sharding=2 sharding_stage=2",
    "pp=2 schedule=zero_bubble train.recompute=true",
]


@pytest.mark.parametrize(
    "cases",
    [
        [
            *(("llama", layout) for layout in AXES),
            ("gpt2", "dp=2"),
            ("llama", "dp=2 model.config.max_position_embeddings=32"),
            ("gemma2", "dp=2"),
        ],
        slow([*(("llama", layout) for layout in MORE), *(("gemma2", layout) for layout in AXES)]),
    ],
)
def test_joined_rows_match_the_plain_loop(cases):
    for case, ranks in zip(cases, _check(cases), strict=True):
        assert all(min(rows) < 4 for _, _, rows in ranks), case


def test_each_can_be_switched_off_and_a_router_keeps_its_rows():
    off = "dp=2 train.padding_free=false train.deal_by_length=false"
    plain, routed = _check([("llama", off), ("qwen2_moe", "dp=2")])
    assert [dealt for _, dealt, _ in plain] == [[0, 1, 2, 3], [4, 5, 6, 7]] != [dealt for _, dealt, _ in routed]
    assert {count for _, _, rows in (*plain, *routed) for count in rows} == {4}


def test_an_objective_sees_the_pairs_that_were_joined():
    cases = [("sigmoid", "dp=2"), ("ipo", "cp=2"), ("reward", "dp=2 train.micro_batch=2"), ("reward", "sep=2")]
    configs = [objectives.request(name, "llama", layout) for name, layout in cases]
    for (name, _), ranks in zip(cases, on_same_ranks(configs, _watched_steps), strict=True):
        assert_same_steps([steps for steps, _, _ in ranks], objectives.expected(name, "llama"))
        assert any(1 in rows for _, _, rows in ranks), name


def test_a_plugin_must_declare_that_it_takes_joined_rows():
    config = parity_config(model_folder("llama"), "train.micro_batch=2")
    blueprint, plugin = blueprint_of(config), Plugin(config, resolve_degrees(config.parallel, 1))
    assert not longest_joined_row(config, blueprint, [plugin], rows_per_example=1)
    plugin.takes_joined_rows = True
    assert longest_joined_row(config, blueprint, [plugin], rows_per_example=1) == 64
