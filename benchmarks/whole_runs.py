"""Whole commands, `launch` beside a peer's script under `torchrun`: the time to start, to sweep, and peak memory.

    python -m benchmarks.whole_runs [--rounds N] [start] [sweep] [memory]

The two take turns, and their last losses must agree. Neither saves a checkpoint.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.peers import CASES
from benchmarks.workload import model_path, prepare, spread

BIN, SWEEP_POINTS = Path(sys.executable).parent, 8
MEMORY_CASES = [("dp", False), ("dp", True), ("stage1", True), ("stage3", True)]


class Result(NamedTuple):
    seconds: float
    loss: float
    peak_mib: float


class Run:
    def __init__(self, folder: Path, model: str, steps: int, rows: int, tokens: int) -> None:
        self._folder, self._model = folder, model_path(model, folder)
        self._overrides, batches = prepare(model, folder, steps, rows, tokens)
        self._batches = folder / "batches.pt"
        torch.save(batches, self._batches)

    def ours(self, *words: str) -> Result:
        output = Path(tempfile.mkdtemp(dir=self._folder))
        where = "hydra.sweep.dir" if "-m" in words else "run.dir"
        seconds, _ = _timed(BIN / "launch", *words, *self._overrides, f"{where}={output}")
        return _result(seconds, max(output.rglob("metrics.jsonl")).read_text())

    def theirs(self, case: str, peer: str, ranks: int, ours: Result, recompute: bool = False, seed: int = 0) -> Result:
        torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        script = ["-m", "benchmarks.peer_run", case, peer, self._model, self._batches, recompute, seed]
        result = _result(*_timed(*torchrun, *script))
        if not math.isclose(result.loss, ours.loss, rel_tol=1e-3):
            raise AssertionError(f"{peer}'s loss is {result.loss}, and ours {ours.loss}")
        return result


def _timed(*command: Any) -> tuple[float, str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - started, done.stdout


def _result(seconds: float, lines: str) -> Result:
    last = json.loads([line for line in lines.splitlines() if line.startswith("{")][-1])
    return Result(seconds, last["loss"], last["peak_memory_bytes"] / 2**20)


def _print_times(title: str, rounds: list[tuple[float, float]]) -> None:
    ours, theirs = map(list, zip(*rounds, strict=True))
    print(f"{title}: {median(ours):.1f} s, torchrun {median(theirs):.1f} s, ratio {spread(ours, theirs)}\n", flush=True)


def start(folder: Path, rounds: int) -> None:
    run, times = Run(folder, "tiny", steps=1, rows=8, tokens=64), []
    for _ in range(rounds):
        ours = run.ours("parallel.dp=8")
        times.append((ours.seconds, run.theirs("dp", "DDP", 8, ours).seconds))
    _print_times("One step on 8 ranks", times)


def sweep(folder: Path, rounds: int) -> None:
    run, times, seeds = Run(folder, "tiny", steps=2, rows=4, tokens=64), [], range(SWEEP_POINTS)
    for _ in range(rounds):
        ours = run.ours("-m", "parallel.dp=4", f"train.seed={','.join(map(str, seeds))}")
        times.append((ours.seconds, sum(run.theirs("dp", "DDP", 4, ours, seed=seed).seconds for seed in seeds)))
    _print_times(f"{SWEEP_POINTS} runs of two steps on 4 ranks", times)


def memory(folder: Path, rounds: int) -> None:
    """One round: a peak repeats closely. The second step is the first that a peer's optimizer has its state for."""
    run = Run(folder, "smollm2_135m", steps=2, rows=2, tokens=2048)
    print("| Layout | Recomputing | Ours, MiB | Peers, MiB | Over the best peer |\n|---|---|---|---|---|")
    for name, recompute in MEMORY_CASES:
        case = CASES[name]
        ours = run.ours(*case.overrides, f"train.recompute={recompute}")
        peaks = sorted((run.theirs(name, peer, 2, ours, recompute).peak_mib, peer) for peer in case.peers)
        others = ", ".join(f"{peer} {peak:.0f}" for peak, peer in peaks)
        cells = [f"`{case.layout}`", "yes" if recompute else "no", f"{ours.peak_mib:.0f}", others]
        print(f"| {' | '.join(cells)} | {ours.peak_mib / peaks[0][0]:.2f} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (start, sweep, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in flags.parts:
            parts[part](Path(folder), flags.rounds)


if __name__ == "__main__":
    main()
