"""How long a step takes: operators at the hardware's rates, and what of the traffic they do not hide."""

from collections import defaultdict
from typing import NamedTuple

from launcher.planning.case import Case
from launcher.planning.costs import FP32, RankLoad, Sizes, Transfer
from launcher.planning.traffic import rank_transfers
from launcher.shards.model_plan import FIRST

# An assumption: the share of elementwise traffic and of launches that is left when torch.compile has fused the code.
_COMPILED = 1 / 3


class Seconds(NamedTuple):
    """The mean rank's step."""

    compute: float
    communication: dict[str, float]
    """By group: the part that computing does not hide."""
    bubble: float
    optimizer: float

    @property
    def total(self) -> float:
        return self.compute + sum(self.communication.values()) + self.bubble + self.optimizer


class _RankTime(NamedTuple):
    compute: float
    each_microbatch: dict[str, float]
    once: dict[str, float]
    optimizer: float


def step_seconds(case: Case) -> Seconds:
    alike = {(load.runs, load.sends): load for load in case.loads}
    known = {key: _rank_time(case, load) for key, load in alike.items()}
    times = [known[load.runs, load.sends] for load in case.loads]
    count, ranks = case.layout.microbatches, len(times)
    paces = [time.compute + sum(time.each_microbatch.values()) for time in times]
    bubble = case.schedule.seconds(paces) - count * sum(paces) / ranks
    slowest = max(times, key=lambda time: sum(time.once.values()) + time.optimizer)
    communication = defaultdict(float, slowest.once)
    for time in times:
        for kind, seconds in time.each_microbatch.items():
            communication[kind] += count * seconds / ranks
    return Seconds(count * sum(time.compute for time in times) / ranks, dict(communication), bubble, slowest.optimizer)


def _rank_time(case: Case, load: RankLoad) -> _RankTime:
    hardware, share = case.hardware, case.hardware.share(case.ranks_per_node)
    slower = 1.0
    if case.on_gpu and case.itemsize == FP32:
        slower = hardware.peak_tflops / hardware.fp32_tflops if hardware.peak_tflops and hardware.fp32_tflops else 16
    matmul_rate, attention_rate = (
        rate * 1e12 * share / slower for rate in (hardware.matmul_tflops, hardware.attention_tflops)
    )
    memory_rate = hardware.memory_gbps * 1e9 * share

    transfers = rank_transfers(case, load)
    repeated, once = ([t for t in transfers if t.each_microbatch == each] for each in (True, False))
    launch = hardware.op_microseconds * 1e-6 / min(1, share)

    attention = device = 0.0
    host = launch * sum(transfer.operators for transfer in repeated)
    for place, count in load.runs:
        cost = case.microbatch[place]
        left = _COMPILED if case.config.train.compile and place != FIRST else 1
        attention += count * cost.attention_flops / attention_rate
        device += count * (cost.matmul_flops / matmul_rate + left * cost.moved_bytes / memory_rate)
        host += count * left * cost.operators * launch
    held = Sizes.of(case.units(load))
    shard, slots = case.state.updated_elements(load), case.optimizer.of(load).slots
    # Each weight is read in both passes, and its gradient is written, read, and added to an fp32 sum.
    device += attention + 2 * (held.whole * case.itemsize + held.trained * (case.itemsize + FP32)) / memory_rate
    compute = max(device, host) if case.on_gpu else device + host

    # The norm, the clipping, and the update of each weight and slot.
    optimizer = shard * FP32 * (7 + 2 * slots) / memory_rate
    optimizer += case.optimizer.of(load).flops / (matmul_rate * slower)  # Muon computes in bf16 in any run.
    if case.config.parallel.offload and case.on_gpu:
        optimizer += shard * FP32 * (4 + 2 * slots) / (hardware.host_gbps * 1e9)
    backward = 3 / 4 if case.config.train.recompute is True else 2 / 3
    cover = {"attention": attention, "forward": compute * (1 - backward), "backward": compute * backward}
    compute += 2 * sum(transfer.sent_bytes for transfer in repeated if transfer.is_copied) / memory_rate
    optimizer += 2 * sum(transfer.sent_bytes for transfer in once if transfer.is_copied) / memory_rate
    if not case.on_gpu:  # A GPU's host launches these ahead of the work.
        optimizer += launch * sum(transfer.operators for transfer in once)
    return _RankTime(compute, _exposed(case, repeated, cover), _exposed(case, once, cover), optimizer)


def _exposed(case: Case, transfers: list[Transfer], cover: dict[str, float]) -> dict[str, float]:
    """Uses up `cover`, the computing that transfers can hide behind. CPUs hide nothing: the same cores do both."""
    exposed: dict[str, float] = defaultdict(float)
    for transfer in transfers:
        seconds = case.link(transfer.kind).seconds(transfer.calls, transfer.sent_bytes)
        if transfer.beside and case.on_gpu:
            # The first or the last of a series has nothing to hide behind.
            hidden = min(cover[transfer.beside], seconds * (1 - 1 / max(2, transfer.calls)))
            cover[transfer.beside] -= hidden
            seconds -= hidden
        exposed[transfer.kind] += seconds
    return exposed
