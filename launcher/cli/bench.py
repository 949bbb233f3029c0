"""`launch bench`: time the collectives of each group. Its ranks start, and are swept, as a training run's are."""

import json
import logging
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from launcher.config.composition import prepare_command
from launcher.errors import Problem, RunError, Stopped, refuse
from launcher.run.console import log_to_console
from launcher.run.folder import BENCH_FILE, METRICS, folder_of
from launcher.run.status import read_status
from launcher.start.hydra_app import App, config_of, hydra_job
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from launcher.sweep.summary import SweepRow, varying_keys
from launcher.sweep.sweep import Sweep
from launcher.tables import LINK_NAMES, format_size, table

_log = logging.getLogger(__name__)
Json = dict[str, Any]


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch bench",
        usage="%(prog)s [--json] [--sizes] [-m] [OVERRIDES]",
        description="Time the collectives on each group of the layout, and write a hardware profile. "
        "Exits 1 if a threshold is missed.",
        epilog="example: launch bench -m parallel.mp=8 nccl.mp.nchannels=2,4,8 bench.min_gbps.mp=200",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--sizes", action="store_true", help="print every size, not only the smallest and the largest")
    flags, overrides = parser.parse_known_args(argv)
    problems: list[Problem] = []
    words = ["cluster.wait=true", "cluster.max_restarts=0", *overrides, "bench.enabled=true"]
    app = App(*prepare_command(words, problems), problems)
    if app.sweeps and flags.sizes and not flags.json:
        refuse([Problem("--sizes", "a sweep's table has one line a group", "use --json, which has every size")])
    try:
        with log_to_console(), redirect_stdout(sys.stderr if flags.json else sys.stdout):
            results = _sweep(app, problems, overrides) if app.sweeps else _one(app, problems, overrides)
    except Stopped as stopped:
        return 128 + stopped.number
    if results is None:
        return 0
    print(json.dumps(results) if flags.json else _sweep_text(results) if app.sweeps else _text(results, flags.sizes))
    return 0 if results["ok"] else 1


def _one(app: App, problems: list[Problem], overrides: Sequence[str]) -> Json | None:
    config = config_of(app.composed, problems, in_sweep=False)
    if (folder_of(config) / METRICS).exists():
        problems.append(Problem("run.dir", f"{folder_of(config)} holds a training run", "choose another run.dir"))
    with app.running(), hydra_job(app.composed, prepare_launch):
        site, launch = prepare_launch(Request(config, problems, ["bench", *overrides]))
        site.run(launch)
    if config.cluster.dry_run or not site.is_first():
        return None
    if read_status(launch.folder).state == "queued":
        _log.info("the results will be in %s", launch.folder / BENCH_FILE)
        return None
    return _read(launch.folder)


def _sweep(app: App, problems: list[Problem], overrides: Sequence[str]) -> Json | None:
    refuse(problems)
    sweep = Sweep(app.sweep_folder, ["bench", *overrides], needs_losses=False)
    app.sweep(sweep.run_points)
    if sweep.dry_run:
        return None
    varying = varying_keys(sweep.rows)
    points = [{"overrides": [f"{key}={row.overrides[key]}" for key in varying]} | _point(row) for row in sweep.rows]
    return {"ok": all(point["ok"] for point in points), "points": points}


def _point(row: SweepRow) -> Json:
    if row.status == "done" and row.run_dir:
        return _read(Path(row.run_dir))
    return {"ok": row.status in ("skipped", "queued"), "error": (row.error or row.status).partition("\n")[0]}


def _read(folder: Path) -> Json:
    try:
        return json.loads((folder / BENCH_FILE).read_text())
    except FileNotFoundError:
        raise RunError(f"the results are in the first node's {folder}, which this node does not see") from None


def _text(results: Json, every_size: bool) -> str:
    lines = []
    for kind, group in results["groups"].items():
        rows = [
            [operation, format_size(row["bytes"]), f"{row['microseconds']:,.1f}"]
            + [f"{row[name]:.3f}" for name in ("algorithm_gbps", "bus_gbps")]
            for operation, sizes in group["operations"].items()
            for row in (sizes if every_size or len(sizes) == 1 else (sizes[0], sizes[-1]))
        ]
        lines.append(f"{kind}: {group['ranks']} ranks {LINK_NAMES[group['link']]}, on {results['backend']}")
        lines += [table(["operation", "size", "time (us)", "algbw (GB/s)", "busbw (GB/s)"], rows), ""]
    if not lines:
        lines = ["one rank has no collectives to time: give degrees, such as parallel.dp=2", ""]
    rates, presets = results["rates"], str(Path(results["profile"]).parents[1])
    lines.append(
        f"a rank: matmul {rates['matmul_tflops']:.3g} TFLOP/s, attention {rates['attention_tflops']:.3g} TFLOP/s, "
        f"memory {rates['memory_gbps']:,.1f} GB/s"
    )
    use = shlex.join(["launch", "plan", "--config-dir", presets, "hardware=measured"])
    return "\n".join([*lines, *_findings(results), f"plan with these figures: {use}"])


def _sweep_text(results: Json) -> str:
    rows, lines, operations = [], [], []
    for point in results["points"]:
        label = " ".join(point["overrides"])
        findings = [point["error"]] if "error" in point else _findings(point)
        lines += [f"{label}: {line}" if label else line for line in findings]
        for kind, group in point.get("groups", {}).items():
            operations = list(group["operations"])
            cells = [
                f"{sizes[-1]['bus_gbps']:.3f} ({sizes[0]['microseconds']:,.0f})"
                for sizes in group["operations"].values()
            ]
            rows.append([kind, label, *cells])
    legend = "bus GB/s at the largest size (and microseconds at the smallest)"
    return "\n".join(
        [legend, table(["group", "point", *operations], sorted(rows, key=lambda row: row[0]), left=2), *lines]
    )


def _findings(results: Json) -> list[str]:
    return [f"{name}: {line}" for name in ("slow", "missed") for line in results[name]]
