"""What a step would wait for on a GPU: collectives, reads of the device, and data."""

import threading
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import ProcessGroup, Work

from launcher.start.supervision import Supervision
from launcher.training.loop import Loop
from launcher.training.reader import Reader
from tests.parity.harness import model_folder, on_ranks, on_same_ranks, parity_config
from tests.parity.watching import MATMULS, Operators, host_reads

LAYERS, MICROBATCHES = 4, 2
BF16, FP32 = "bfloat16", "float32"
# By group, operation and type. gloo reduces and scatters with an all-to-all. The embedding and the head are units too.
EXPECTED = {
    "dp=2": {("dp", "allreduce_", FP32): 2},
    "sharding=2": {
        ("sharding", "_allgather_base_", BF16): LAYERS + 2,
        ("sharding", "alltoall_base_", FP32): LAYERS + 2,
    },
    "sharding=2 sharding_stage=2": {
        ("sharding", "_allgather_base_", BF16): LAYERS + 2,
        ("sharding", "alltoall_base_", FP32): MICROBATCHES * (LAYERS + 1) + 1,
    },
    "sharding=2 sharding_stage=3 data.pack=true": {
        ("sharding", "_allgather_base_", BF16): MICROBATCHES * (2 * LAYERS + 1) + 1,
        ("sharding", "alltoall_base_", FP32): MICROBATCHES * (LAYERS + 1) + 1,
    },
    "mp=2 train.micro_batch=2": {
        ("mp", "allreduce_", BF16): MICROBATCHES * (4 * LAYERS + 2),
        ("mp", "_allgather_base_", FP32): MICROBATCHES,
    },
    "pp=2 train.micro_batch=2": {("pp", "send", BF16): MICROBATCHES, ("pp", "recv_", BF16): MICROBATCHES},
    "sep=2 train.micro_batch=2": {
        ("sep", "alltoall_base_", BF16): MICROBATCHES * 4 * LAYERS,
        ("sep", "allreduce_", FP32): 2,
    },
    "cp=2 train.micro_batch=2 data.pack=true": {
        ("sharding", "_allgather_base_", BF16): LAYERS + 2,
        ("sharding", "alltoall_base_", FP32): LAYERS + 2,
        **{("cp", way, dtype): MICROBATCHES * 2 * LAYERS for way in ("send", "recv_") for dtype in (BF16, FP32)},
    },
}
EACH_STEP = {("world", "allreduce_", "float64"): 2}


def _watch_a_step(trainer):
    """With all that a launch does around it: its collectives, and its reads of the device."""
    if trainer.groups.degrees.pp > 1:
        # A stage waits once more for each size of microbatch that it meets for the first time.
        trainer.train_step()
        trainer.samples = 0
    with ExitStack() as cleanup:
        placement = SimpleNamespace(local_world=trainer.groups.topology.world)
        loop = Loop(trainer, placement, cleanup, [Supervision(trainer.config.cluster)])
        with host_reads() as reads, Operators() as operators:
            loop.record(loop.step(trainer.train_step))
    kinds = [(one.group, one.name, str(one.inputs[0][1]).removeprefix("torch.")) for one in operators.collectives()]
    return dict(Counter(kinds)), reads.count


def _configs(model, layouts, folder):
    configs = []
    for index, layout in enumerate(layouts):
        (folder / str(index)).mkdir()
        words = f"{layout} train.precision=bf16 cluster.backend=gloo run.dir={folder / str(index)}"
        configs.append(parity_config(model_folder(model), words, steps=9))
    return configs


def test_each_axis_makes_these_collectives_and_waits_for_the_device_once(tmp_path):
    results = on_same_ranks(_configs("qwen2", EXPECTED, tmp_path), _watch_a_step)
    for ranks, (layout, expected) in zip(results, EXPECTED.items(), strict=True):
        assert list(ranks) == [(expected | EACH_STEP, 1)] * 2, layout


def test_experts_wait_once_more_for_each_exchange_also_when_they_are_recomputed(tmp_path):
    """Of Qwen3's four layers, three have experts."""
    exchanges = 3 * MICROBATCHES
    layouts = {"ep=2": 4, "ep=2 train.recompute=true": 6, "ep=2 train.recompute=selective": 4}
    for ranks, trips in zip(
        on_same_ranks(_configs("qwen3_moe", layouts, tmp_path), _watch_a_step), layouts.values(), strict=True
    ):
        for collectives, reads in ranks:
            on_ep = {key[2]: count for key, count in collectives.items() if key[0] == "ep"}
            assert (on_ep, reads) == ({"int64": exchanges, BF16: trips * exchanges}, 1 + exchanges)


def _order_of_a_step(trainer):
    """Operators, with a mark where a collective is waited for."""
    operators, wait = Operators(), Work.wait
    Work.wait = lambda work: operators.seen.append(SimpleNamespace(name="wait", group=None)) or wait(work)
    try:
        with operators:
            trainer.train_step()
    finally:
        Work.wait = wait
    return [(one.name, one.group, getattr(one, "inputs", None)) for one in operators.seen]


def test_mps_backward_collectives_travel_while_matmuls_run():
    configs = [parity_config(model_folder("qwen2"), f"mp=2 {one}", batch=1) for one in ("", "sequence_parallel=true")]
    overlapped = []
    for order, _ in on_same_ranks(configs, _order_of_a_step):
        marks = "".join(
            "m" if name in MATMULS else "S" if group == "mp" else "W" * (name == "wait") for name, group, _ in order
        )
        overlapped.append([marks.count(f"S{'m' * count}W") for count in (1, 2, 3)])
    # The head has one weight, an MLP two and attention three. By sequence, the input is gathered again as well.
    assert overlapped == [[1, LAYERS, LAYERS], [1, 2 * LAYERS, 2 * LAYERS]]


def test_the_next_layers_weights_are_on_their_way_before_the_experts_exchange():
    config = parity_config(model_folder("mixtral"), "ep=2 sharding_stage=3", batch=2)
    order = on_ranks(config, _order_of_a_step)[0]
    started = [(group, inputs[0][1]) for name, group, inputs in order if group == "ep" or "allgather" in name]
    before_each = [
        started[:at].count(("sharding", torch.float32)) for at, one in enumerate(started) if one == ("ep", torch.int64)
    ]
    # The root, the embedding, the layer itself, and the next one.
    assert before_each == [4, 5, 6, 6]


def test_no_pass_of_the_experts_sorts_or_scatters_their_tokens():
    order = on_ranks(parity_config(model_folder("mixtral"), "ep=5", batch=5), _order_of_a_step)[0]
    on_tokens = Counter(name for name, _, inputs in order if inputs and inputs[0][0][1:] == (40,) and "index" in name)
    # Out and home, in both passes. The head's choice of tokens is one more, and its gradient is scattered.
    # So is the embedding's.
    assert on_tokens == {"index_select": 4 * LAYERS + 1, "index_add": 1, "index_add_": 1}


def _methods_in_a_measured_step(trainer):
    before, during = dict(vars(ProcessGroup)), []
    trainer.job.task.register_forward_pre_hook(lambda *_: during.append(dict(vars(ProcessGroup)) == before))
    with ExitStack() as cleanup:
        metrics = Loop(trainer, SimpleNamespace(local_world=2), cleanup, []).step(trainer.train_step)
    return set(during), dict(vars(ProcessGroup)) == before, metrics.get("communication_seconds", 1) > 0


def test_measuring_a_step_patches_torch_only_if_asked_to(tmp_path):
    configs = _configs("qwen2", [f"mp=2 profile.every=1 profile.intercept={on}" for on in (False, True)], tmp_path)
    results = on_same_ranks(configs, _methods_in_a_measured_step)
    assert [ranks[0] for ranks in results] == [({True}, True, True), ({False}, True, True)]
    first, second = (
        (tmp_path / str(index) / "ranks.jsonl").read_text().partition("sent_bytes")[2][:40] for index in (0, 1)
    )
    assert first == second and '"mp"' in first


class _Dataset:
    def __init__(self):
        self.reads = []

    def take(self, start, count):
        self.reads.append((start, threading.current_thread() is threading.main_thread()))
        if start > 20:
            raise OSError("a bad row")
        return start


@pytest.mark.parametrize("in_thread", [True, False])
def test_the_next_batch_is_read_ahead_and_its_fault_waits_for_its_step(in_thread):
    dataset = _Dataset()
    reader = Reader(dataset, range(2, 4), in_thread)
    # The third step goes on from a checkpoint, and has no use for what was read.
    for place, following in ((0, 4), (4, 8), (16, 20)):
        assert reader.take(place, following).samples == place + 2
        reader.while_waiting()
    with pytest.raises(OSError, match="a bad row"):
        reader.take(20, None)
    ahead = not in_thread
    assert dataset.reads == [(2, True), (6, ahead), (10, ahead), (18, True), (22, ahead)]
