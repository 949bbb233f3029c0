"""Spread tables on real ranks, against plain torch with sparse gradients."""

from functools import partial

import pytest
import torch

from launcher.comm.meter import Meter
from launcher.config import compose
from launcher.errors import RequestError, RunError
from launcher.hardware import find_hardware
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan
from launcher.plugins.tensor.apply import make_copies_equal
from tests.parity.harness import assemble, assert_close, assert_same_steps, on_ranks, on_same_ranks, pieces
from tests.tables import plain
from tests.tables.harness import ANY_IDS, EVICTING, config_for, words

METRICS = "loss.metrics=[auc,accuracy,mae,rmse]"


def record(trainer):
    """The first weights; each step's metrics, gradients and weights; and the buffers after each step."""
    start, steps, buffers = pieces(trainer.state(), "weight"), [], []
    for _ in range(plain.STEPS):
        grads = []
        metrics = trainer.train_step(lambda held, into=grads: into.extend(pieces(held, "grad")))
        steps.append((metrics, grads, pieces(trainer.state(), "weight")))
        held = (one for one in trainer.state() if one.slot == "buffer" and one.shard.pieces and one.tensor.ndim)
        buffers.append([(shard.name, shard.pieces[0].box.offset, tensor.tolist()) for _, shard, tensor in held])
    return start, steps, buffers


def whole_buffers(ranks, step):
    whole = {}
    for name, _, values in sorted(part for *_, buffers in ranks for part in buffers[step]):
        whole[name] = whole.get(name, []) + values
    return whole


def assert_metrics(seen, step):
    chances, is_click = step.logits.sigmoid(), step.labels > 0
    auc = (step.logits[is_click][:, None] > step.logits[~is_click]).float().mean()
    expected = {"auc": auc, "accuracy": ((chances > 0.5) == is_click).float().mean()}
    expected |= {"mae": (chances - step.labels).abs().mean(), "rmse": (chances - step.labels).square().mean().sqrt()}
    assert {name: seen[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-4)


def check_plain_ids(ranks, optimizer):
    expected = plain.train(assemble([start for start, *_ in ranks]), optimizer)
    assert any(step.grad_norm > plain.CLIP for step in expected)
    assert_same_steps([steps for _, steps, _ in ranks], expected)
    for start, steps, _ in ranks:
        held = sum(len(values) for name, *_, values in start if name == "tables.single.weight")
        assert held - plain.SIZES["single"] // len(ranks) in (0, 1)
        for (metrics, *_), step in zip(steps, expected, strict=True):
            assert_metrics(metrics, step)


def by_small_id(tensors, buffers):
    """Each table with the row of each id where the plain model has it. No other row may hold anything."""
    found = dict(tensors)
    for slot, size in plain.SIZES.items():
        table, found[f"tables.{slot}.weight"] = tensors[f"tables.{slot}.weight"].clone(), torch.zeros(size, plain.WIDTH)
        for row, status in enumerate(buffers.get(f"tables.{slot}.status", ())):
            if status == 2:
                found[f"tables.{slot}.weight"][plain.LARGE_IDS.index(buffers[f"tables.{slot}.ids"][row])] = table[row]
                table[row] = 0
        assert not table.any()
    return found


def check_any_ids(ranks, optimizer):
    admissions = {slot: plain.Admission(2, 2, 0.75, 3, 2, 1) for slot in plain.SIZES}
    expected = plain.train(by_small_id(assemble([start for start, *_ in ranks]), {}), optimizer, admissions)
    assert all(sum(one.evicted[why] for one in admissions.values()) for why in ("age", "score"))
    before = {}
    for index, step in enumerate(expected):
        metrics, grads, weights = zip(*(steps[index] for _, steps, _ in ranks), strict=True)
        after = whole_buffers(ranks, index)
        assert_close(by_small_id(assemble(grads), before), step.grads, f"step {index + 1}: the gradient")
        assert_close(by_small_id(assemble(weights), after), step.weights, f"step {index + 1}: the value")
        assert [one["loss"] for one in metrics] == pytest.approx([step.loss] * len(ranks), rel=1e-4)
        for slot, counts in step.counts.items():
            columns = (after[f"tables.{slot}.{key}"] for key in ("ids", "shows", "clicks", "status"))
            rows = (row for row in zip(*columns, strict=True) if row[3])
            assert {plain.LARGE_IDS.index(one): (*both, status == 2) for one, *both, status in rows} == counts
        if index % 2 == 0:  # No row was evicted after the step's figures were taken.
            assert metrics[0]["table_ids"] == sum(row[2] for counts in step.counts.values() for row in counts.values())
        before = after


def check_layouts(cases):
    """`cases` are (layout, optimizer, whether the tables take any ids), all for the same number of ranks."""
    configs = [
        config_for(f"{layout} plugins.table.optimizer={optimizer} {f'{ANY_IDS} {EVICTING}' if any_ids else METRICS}")
        for layout, optimizer, any_ids in cases
    ]
    for (_, optimizer, any_ids), ranks in zip(cases, on_same_ranks(configs, record, timeout=240), strict=True):
        (check_any_ids if any_ids else check_plain_ids)(ranks, optimizer)


def test_three_ranks():
    check_layouts([("dp=3", "adam", False), ("sharding=3", "adagrad", True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        ["dp=1", "dp=1 train.micro_batch=12"],
        ["dp=3"],
        ["dp=2 plugins.table.host=true", "sharding=2 sharding_stage=3 offload=true", "dp=2 cluster.backend=auto"],
        ["dp=2 sharding=2 train.micro_batch=3", "dp=2 sharding=2 order=[sharding,dp] train.micro_batch=1"],
    ],
)
def test_more_layouts(layouts):
    cases = [("adagrad", False), ("sgd", False), ("adam", True)]
    check_layouts([(layout, *case) for layout in layouts for case in cases])


@pytest.mark.slow
def test_a_table_that_is_too_small_and_admits_by_chance_is_the_same_on_every_layout():
    common = f"{ANY_IDS} model.args.capacity=19 plugins.table.admit_probability=0.5"
    one, three = (on_ranks(config_for(f"{common} dp={ranks}"), record) for ranks in (1, 3))
    assert sum(metrics["table_ids_turned_away"] for metrics, *_ in one[0][1]) > 0
    for index in range(plain.STEPS):
        assert whole_buffers(three, index) == whole_buffers(one, index)
        for key in ("table_ids", "table_ids_turned_away"):
            assert three[0][1][index][0][key] == one[0][1][index][0][key]
        assert_close(*(assemble([steps[index][2] for _, steps, _ in ranks]) for ranks in (three, one)), "the value")


def as_on_gpus(trainer):
    """There, mp's ranks take the first one's gradient of what they all hold."""
    trainer.job.gradient_hooks.append(partial(make_copies_equal, trainer.job))
    return record(trainer)


@pytest.mark.slow
def test_ranks_that_run_the_same_rows_count_them_once():
    deep = "model._target_=tests.tables.plain.Deep plugins.table.any_ids=[tables.0.table] loss.metrics=[auc,mae]"
    one, four = (compose(words(f"{deep} {layout}", tables="table")) for layout in ("dp=1", "mp=2 pp=2"))
    expected, ranks = on_ranks(one, record), on_ranks(four, as_on_gpus)
    assert whole_buffers(ranks, -1) == whole_buffers(expected, -1)
    for name in ("loss", "auc", "mae", "table_ids"):
        assert [steps[-1][0][name] for _, steps, _ in ranks] == pytest.approx([expected[0][1][-1][0][name]] * 4, 1e-4)


def sent_and_held(trainer):
    meter = Meter(trainer.groups.kinds, trainer.groups.device)
    with meter.measuring():
        trainer.train_step()
    state = [held for held in trainer.state() if held.shard.name.startswith("tables.") and held.tensor.ndim]
    weights = sum(held.tensor.nbytes for held in state if held.slot in ("weight", "buffer"))
    return meter.sent["world"], weights, sum(held.tensor.nbytes for held in state) - weights


def spread_rows(repeats=False):
    """Ids that are all different, or all the same, and never 0."""
    rows = plain.rows() * 50
    for index, row in enumerate(rows):
        ids = [1 if repeats else 1 + (10 * index + place) * 7919 % 99_999 for place in range(10)]
        rows[index] = row | {"single": ids[:2], "bag": ids[2:5], "ragged": ids[5:9], "tiny": ids[9]}
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("any_ids", ["", "plugins.table.any_ids=[single,bag,ragged,tiny]"])
def test_the_plan_counts_what_ranks_hold_and_send_and_an_id_travels_once(any_ids):
    common = f"{any_ids} data._target_={__name__}.spread_rows dp=2 train.global_batch=2400 train.micro_batch=600"
    large, small = (f"{common} model.args.capacity={rows}" for rows in (200_000, 100_000))
    configs = [config_for(small), config_for(large), config_for(f"{small} data.args.repeats=true")]
    (distinct, _), (twice, _), (repeated, _) = results = on_same_ranks(configs, sent_and_held)
    plans = [
        make_plan(config, find_nodes(config, find_hardware(config)), Model(config)).document() for config in configs[:2]
    ]
    assert sum(sent for sent, *_ in results[0]) / 2 == pytest.approx(
        plans[0]["groups"]["world"]["bytes_per_step"], 0.03
    )
    for part, place in (("parameters", 1), ("optimizer", 2)):
        assert plans[1]["memory_bytes"][part] - plans[0]["memory_bytes"][part] == twice[place] - distinct[place]
    assert repeated[0] < 0.01 * distinct[0]


@pytest.mark.slow
def test_an_id_beyond_the_rows_is_named():
    with pytest.raises(RequestError, match=r"tables.single is given the id \d+, and has 9 rows(.|\n)*any_ids"):
        on_ranks(config_for("dp=2 model.args.capacity=9"), record)


@pytest.mark.slow
def test_ranks_that_look_up_different_tables_stop():
    with pytest.raises(RunError, match=r"one rank looks up tables.\w+ while another looks up tables."):
        on_ranks(config_for("dp=2 model._target_=tests.tables.plain.Branching train.micro_batch=1"), record)
