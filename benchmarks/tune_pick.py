"""How good `launch tune`'s picks are on two ranks: `python benchmarks/tune_pick.py [OVERRIDES]`.

Every valid layout is timed. The best of many noisy times is too low, so the leaders and the picks, with no trials and
with three, are then timed again in turns, and their medians are compared. Exits 1 if a pick is over 10% behind.
"""

import io
import json
import shlex
import sys
import tempfile
from argparse import ArgumentParser
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median

from launcher.cli.main import main as launch
from launcher.cluster import run_ranks
from launcher.config import compose
from launcher.config.changes import as_overrides
from launcher.planning.space import Space
from launcher.run.folder import read_metrics
from launcher.start.auto import search_layouts
from launcher.topology import resolve_degrees
from launcher.topology.axes import AXES
from launcher.training.loop import train

BOUND, RIVALS = 0.10, 4
BASE = shlex.split(
    "cluster.ranks_per_node=2 cluster.device=cpu data.seq_len=128 train.global_batch=4 checkpoint.enabled=false "
    "model.config.hidden_size=192 model.config.intermediate_size=512 profile.every=0"
)


def all_layouts(base):
    config = compose(base)
    search = search_layouts(config, base)
    space = Space(config, search.nodes, search.model, search.fixed)
    for degrees in space.degrees():
        sizes = {f"parallel.{axis}": getattr(degrees, axis) for axis in AXES if getattr(degrees, axis) > 1}
        for choice in space.choices(degrees):
            yield from (as_overrides(sizes | choice | saving) for saving in space.savings(degrees))


def identity(words):
    """The same for two ways to write one layout."""
    config = compose(words)
    return repr((resolve_degrees(config.parallel, 2), replace(config.parallel, dp=1, sharding=1), config.train))


def step_seconds(words, steps):
    with tempfile.TemporaryDirectory() as folder:
        config = compose([*words, f"train.steps={steps}", f"run.dir={folder}"])
        run_ranks(lambda placement: train(config, placement), ranks=2, timeout=300, log_dir=Path(folder))
        return median(line["step_seconds"] for line in read_metrics(Path(folder))[2:])


def pick(base, trials):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as said:
        assert launch(["tune", "--json", *base, f"tune.trials={trials}", f"run.dir={folder}"]) == 0
    return json.loads(said.getvalue())["candidates"][0]["overrides"]


def main(base, rounds):
    picks = {"without trials": pick(base, 0), "with 3 trials": pick(base, 3)}
    first = sorted((step_seconds([*base, *layout], 5), layout) for layout in all_layouts(base))
    print(f"{len(first)} layouts, from {first[0][0] * 1e3:.0f} to {first[-1][0] * 1e3:.0f} ms a step\n")
    # Timed twice, a layout would be behind itself by noise.
    finalists = {}
    for layout in (*picks.values(), *(layout for _, layout in first[:RIVALS])):
        finalists.setdefault(identity([*base, *layout]), layout)
    turns = [[step_seconds([*base, *layout], 12) for layout in finalists.values()] for _ in range(rounds)]
    times = dict(zip(finalists, zip(*turns, strict=True), strict=True))
    print("| Layout | Median ms | Range |\n|---|--:|--:|")
    for key, seconds in times.items():
        figures = f"{median(seconds) * 1e3:.0f} | {min(seconds) * 1e3:.0f}-{max(seconds) * 1e3:.0f}"
        print(f"| `{' '.join(finalists[key])}` | {figures} |")
    best = min(map(median, times.values()))
    behind = {name: median(times[identity([*base, *layout])]) / best - 1 for name, layout in picks.items()}
    for name, layout in picks.items():
        print(f"the pick {name}, `{' '.join(layout)}`, is {behind[name]:.1%} behind the best")
    return int(max(behind.values()) > BOUND)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns of the pick and its rivals")
    flags, overrides = parser.parse_known_args()
    sys.exit(main([*BASE, *overrides], flags.rounds))
