"""What each rank of `launch bench` runs: the collectives of its groups, and some kernels."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from launcher.comm import collectives
from launcher.comm.groups import Groups, connect
from launcher.config import Config
from launcher.config.schema.planning import BenchConfig
from launcher.diagnostics.bench_results import save_profile, summarise
from launcher.hardware import find_hardware
from launcher.placement import Placement
from launcher.run.folder import BENCH_FILE
from launcher.shards.layout import compute_dtype
from launcher.topology import resolve_topology
from launcher.training.trainer import group_kinds

_ROUND_SECONDS = 0.01
_MOST_CALLS = 50
_MAX_BYTES = {"cuda": 2**28, "cpu": 2**24}
# The side of the matmul, the tokens of the attention, and the elements of the sum.
_KERNEL_SIZES = {"cuda": (8192, 8192, 2**27), "cpu": (1024, 512, 2**23)}
Workload = Callable[[], Any]


def bench_rank(config: Config, placement: Placement, on_progress: Callable[[], None] = lambda: None) -> None:
    """All groups of a kind run at once, as they do in training. Rank 0 writes the results into `run.dir`."""
    topology = resolve_topology(config.parallel, placement.world)
    kinds = sorted(kind for kind in group_kinds(config, topology.degrees) if topology.size(kind) > 1)
    with connect(config, placement, kinds) as groups:
        seconds: dict[tuple[str, str, int], float] = {}
        for kind, group in ({kind: groups[kind] for kind in kinds} | {"world": groups.world}).items():
            if group.size() == 1:
                continue
            for size in message_sizes(config.bench, groups.device.type, group.size()):
                for operation, run in _collectives(group, size, groups.device).items():
                    seconds[kind, operation, size] = _time(run, groups, config.bench.repeats)
                on_progress()
        mine = {"host": socket.gethostname(), "seconds": seconds, "rates": dict(_kernel_rates(config, groups))}
        ranks: Any = [None] * placement.world if groups.rank == 0 else None
        dist.gather_object(mine, ranks, group=groups.control, group_dst=0)
        if ranks:
            hardware, folder = find_hardware(config, groups.device, placement.local_world), Path(config.run.dir or ".")
            results = summarise(ranks, config.bench, topology, placement.local_world) | {"backend": groups.backend}
            results["profile"] = str(save_profile(results, hardware, placement.local_world, folder))
            (folder / BENCH_FILE).write_text(json.dumps(results, indent=2) + "\n")


def message_sizes(bench: BenchConfig, device: str, ranks: int) -> list[int]:
    """Bytes of the whole message, which is a whole number of fp32 elements for each rank."""
    most, unit = bench.max_bytes or max(_MAX_BYTES[device], bench.min_bytes), 4 * ranks
    sizes = [bench.min_bytes]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] * bench.factor))
    return sorted({max(1, size // unit) * unit for size in sizes})


def _collectives(group: ProcessGroup, size: int, device: torch.device) -> dict[str, Workload]:
    whole = torch.zeros(size // 4, device=device)
    other, part = torch.zeros_like(whole), whole.new_zeros(len(whole) // group.size())
    ahead, behind = ((group.rank() + step) % group.size() for step in (1, -1))
    return {
        "all_reduce": lambda: collectives.start_all_reduce(whole, group)(),
        "all_gather": lambda: collectives.start_all_gather(whole, part, group)(),
        "reduce_scatter": lambda: collectives.start_reduce_scatter(part, whole, group)(),
        "broadcast": lambda: collectives.broadcast(whole, group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "send": lambda: collectives.start_exchange({ahead: whole}, {behind: whole}, group, device)(),
    }


def _kernel_rates(config: Config, groups: Groups) -> Iterator[tuple[str, float]]:
    """In the units of the hardware profile."""
    device, repeats = groups.device, config.bench.repeats
    side, tokens, elements = _KERNEL_SIZES[device.type]
    options: dict[str, Any] = {"device": device, "dtype": getattr(torch, compute_dtype("auto", device.type))}

    matrix = torch.randn(side, side, **options)
    yield "matmul_tflops", 2 * side**3 / _time(lambda: matrix @ matrix, groups, repeats) / 1e12

    heads = torch.randn(1, 8, tokens, 128, **options, requires_grad=True)

    def attend() -> None:
        output = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        torch.autograd.grad(output, heads, output)

    yield "attention_tflops", 7 * heads.numel() * tokens / _time(attend, groups, repeats) / 1e12

    terms = torch.ones(2, elements, **options)
    yield "memory_gbps", 1.5 * terms.nbytes / _time(lambda: terms[0].add_(terms[1]), groups, repeats) / 1e9

    number = torch.ones(1, **options, requires_grad=True)

    def chain() -> None:  # Three operators a link: two forward and one backward.
        value = number
        for _ in range(100):
            value = value * 1.0 + 1.0
        torch.autograd.grad(value, number)

    yield "op_microseconds", _time(chain, groups, repeats) / 300 * 1e6
    if device.type == "cuda":
        host = torch.empty_like(terms, device="cpu", pin_memory=True)
        yield "host_gbps", terms.nbytes / _time(lambda: host.copy_(terms, non_blocking=True), groups, repeats) / 1e9


def _time(run: Workload, groups: Groups, repeats: int) -> float:
    """Seconds a call: the median of several rounds, each long enough to time, which all ranks begin together."""

    def one_round(calls: int) -> float:
        dist.barrier(groups.control)
        started = time.perf_counter()
        for _ in range(calls):
            run()
        if groups.device.type == "cuda":
            torch.cuda.synchronize(groups.device)
        return (time.perf_counter() - started) / calls

    one_round(1)
    slowest = torch.tensor(one_round(1))
    dist.all_reduce(slowest, dist.ReduceOp.MAX, groups.control)
    calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / slowest.item())))
    return median(one_round(calls) for _ in range(repeats))
