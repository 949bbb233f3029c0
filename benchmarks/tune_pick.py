"""How good the pick of `launch tune tune.trials=3` is on two ranks: `python benchmarks/tune_pick.py [ROUNDS]`.

Every valid layout is timed, apart from the trials. The best of many noisy times is too low, so the leaders and the
pick are then timed again in turns, and their medians are compared. Exits 1 if the pick is over 10% behind.
"""

import io
import json
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from launcher.cli.main import main as launch
from launcher.cluster import run_ranks
from launcher.config import compose
from launcher.jobs.auto import search_layouts
from launcher.jobs.folder import read_metrics
from launcher.planning.plan import as_overrides
from launcher.planning.space import AXES, Space
from launcher.training.loop import train

BOUND, LEADERS = 0.10, 4
BASE = shlex.split(
    "cluster.ranks_per_node=2 cluster.device=cpu data.seq_len=128 train.global_batch=4 checkpoint.enabled=false "
    "model.config.hidden_size=192 model.config.intermediate_size=512 profile.every=0"
)


def all_layouts():
    config = compose(BASE)
    search = search_layouts(config, BASE)
    space = Space(config, search.nodes, search.model, search.fixed)
    for degrees in space.degrees():
        sizes = {f"parallel.{axis}": getattr(degrees, axis) for axis in AXES if getattr(degrees, axis) > 1}
        for choice in space.choices(degrees):
            yield from (as_overrides(sizes | choice | saving) for saving in space.savings(degrees))


def step_seconds(layout, steps):
    with tempfile.TemporaryDirectory() as folder:
        config = compose([*BASE, *layout, f"train.steps={steps}", f"run.dir={folder}"])
        run_ranks(lambda placement: train(config, placement), ranks=2, log_dir=Path(folder))
        return median(line["step_seconds"] for line in read_metrics(Path(folder))[2:])


def pick():
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as said:
        assert launch(["tune", "--json", *BASE, "tune.trials=3", f"run.dir={folder}"]) == 0
    return json.loads(said.getvalue())["candidates"][0]["overrides"]


def main(rounds):
    picked, layouts = pick(), list(all_layouts())
    first = sorted((step_seconds(layout, 5), layout) for layout in layouts)
    print(f"{len(layouts)} layouts, from {first[0][0] * 1e3:.0f} to {first[-1][0] * 1e3:.0f} ms a step\n")
    finalists = [picked, *(layout for _, layout in first[:LEADERS])]
    times = list(zip(*([step_seconds(layout, 12) for layout in finalists] for _ in range(rounds)), strict=True))
    print("| | Layout | Median ms | Range |\n|---|---|--:|--:|")
    for number, (layout, seconds) in enumerate(zip(finalists, times, strict=True)):
        figures = f"{median(seconds) * 1e3:.0f} | {min(seconds) * 1e3:.0f}-{max(seconds) * 1e3:.0f}"
        print(f"| {f'timed {number}.' if number else 'picked'} | `{' '.join(layout)}` | {figures} |")
    behind = median(times[0]) / min(map(median, times)) - 1
    print(f"\nthe pick is {behind:.1%} behind the best")
    return int(behind > BOUND)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 5))
