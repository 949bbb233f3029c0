"""Our step time over that of the best peer, on two CPU ranks of one thread, and our bytes over the least.

    python -m benchmarks.step_time [--model 40m|smollm2_135m] [--rounds N] [CASE ...]

All contenders of a case live in the same two processes and take turns step by step, from the same weights on the
same samples. A ratio is taken within each round; the table gives its median and range. We run twice:
as a launch does, and on gloo alone as under `cluster.backend=gloo`, which leaves us no transport that the peers lack.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.workload import prepare, spread
from launcher.cluster import run_ranks
from launcher.comm import shared_memory
from launcher.comm.groups import connect
from launcher.comm.interception import intercepting
from launcher.comm.meter import Meter
from launcher.config import Config, compose
from launcher.optim.muon import muon_matrices
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.callback import Metrics
from launcher.training.trainer import Trainer, group_kinds

TOKENS, WARM_UP, FP32 = 256, 1, 4
# Stock torch cannot cut 9 heads in two, or tie an embedding across stages.
NO_PEER = {"smollm2_135m": ("mp", "pp")}
# All contenders live at once, and with this one too SmolLM2 takes over 23 GiB. It is the slowest at its stage.
LEFT_OUT = {"smollm2_135m": ("ZeRO-1",)}


def without_shared_memory(step: Callable[[], Metrics]) -> Metrics:
    """The collectives use gloo for a group that has no shared memory."""
    opened, shared_memory._OPEN = shared_memory._OPEN, {}
    try:
        return step()
    finally:
        shared_memory._OPEN = opened


def race(
    placement: Placement, config: Config, contenders: peers.Contenders, batches: torch.Tensor
) -> tuple[dict[str, list[float]], float]:
    """Seconds of each contender's steps, and our bytes over the least. Raises if a peer's loss differs from ours."""
    torch.set_num_threads(1)
    with connect(config, placement, group_kinds(config, resolve_degrees(config.parallel))) as groups:
        trainer, on_gloo = Trainer(config, groups), Trainer(config, groups)
        trainer.fill_weights()
        on_gloo.fill_weights()
        work = peers.Work(config.model.path or "", config.train.global_batch)
        steps = {name: make(work) for name, make in (contenders | {"floor": peers.floor}).items()}
        steps["ours"] = lambda batch: trainer.train_step()["loss"]
        steps["on gloo"] = lambda batch: without_shared_memory(on_gloo.train_step)["loss"]
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for number, batch in enumerate(batches):
            losses = {}
            for name in list(steps)[:: 1 if number % 2 else -1]:
                dist.barrier()
                started = time.perf_counter()
                losses[name] = steps[name](batch)
                dist.barrier()
                seconds[name].append(time.perf_counter() - started)
            if not all(math.isclose(losses[name], losses["ours"], rel_tol=1e-3) for name in (*contenders, "on gloo")):
                raise AssertionError(f"the losses of step {number + 1} differ: {losses}")
        meter = Meter({}, groups.device)
        with meter.measuring(), intercepting(meter):
            trainer.train_step()
        times = {name: times[WARM_UP:] for name, times in seconds.items()}
        return times, sum(meter.sent.values()) / least_bytes(trainer)


def least_bytes(trainer: Trainer) -> float:
    """What each of two ranks sends in a step of the textbook algorithm, with ring collectives."""
    degrees, model, rows = trainer.groups.degrees, trainer.blueprint.hf_config, trainer.config.train.global_batch
    activations = rows * TOKENS * model.hidden_size * FP32
    if degrees.mp > 1:  # Two all-reduces a layer in each direction, and one each for the embedding and the head.
        return (4 * model.num_hidden_layers + 2) * activations
    if degrees.pp > 1:
        return activations + model.tie_word_embeddings * model.vocab_size * model.hidden_size * FP32
    blueprint, microbatches = trainer.blueprint, rows // 2
    half = sum(math.prod(shape) for name, shape in blueprint.shapes.items() if name not in blueprint.buffers) * FP32 / 2
    stage = trainer.config.parallel.sharding_stage if degrees.sharding > 1 else 1
    # A rank sends half of the other's half of Muon's matrices in bf16, and gets the same back.
    matrices = sum(math.prod(blueprint.shapes[name]) for name in muon_matrices(trainer.config.optim, blueprint))
    return half * {1: 2, 2: microbatches + 1, 3: 3 * microbatches}[stage] + matrices


def main() -> None:
    from benchmarks import step_time  # Ranks find functions by module, and do not run this one as a script.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(peers.CASES))
    parser.add_argument("--model", choices=["40m", "smollm2_135m"], default="40m")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    ratios = "Over the best peer | The same on gloo alone | Over the floor | Bytes over the least"
    print(f"| Layout | Ours, s | Peers, s | {ratios} |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.cases:
            case = peers.CASES[name]
            contenders = {} if name in NO_PEER.get(flags.model, ()) else case.peers
            contenders = {peer: make for peer, make in contenders.items() if peer not in LEFT_OUT.get(flags.model, ())}
            overrides, batches = prepare(flags.model, Path(folder), WARM_UP + flags.rounds, case.rows, TOKENS)
            config = compose([*overrides, *case.overrides])
            ranks = run_ranks(step_time.race, config, contenders, batches, ranks=2, log_dir=Path(folder))
            times, sent = ranks[0][0], fmean(rank[1] for rank in ranks)
            ranked = sorted(contenders, key=lambda peer: median(times[peer]))
            cells = [
                f"`{case.layout}`" if case.optim == "adamw" else f"`{case.layout} optim={case.optim}`",
                f"{median(times['ours']):.2f}",
                ", ".join(f"{peer} {median(times[peer]):.2f}" for peer in ranked),
                *(spread(times[us], times[ranked[0]]) if ranked else "no peer runs it" for us in ("ours", "on gloo")),
                spread(times["ours"], times["floor"]),
                f"{sent:.2f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
