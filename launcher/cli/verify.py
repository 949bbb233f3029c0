"""`launch verify`: this layout against one process, parameter by parameter."""

from __future__ import annotations

import json
import logging
import math
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from launcher.cluster import warm_up
from launcher.config import compose
from launcher.config.changes import changed
from launcher.config.limits import above_limit
from launcher.errors import Problem, RequestError, refuse
from launcher.start.auto import choose_layout

if TYPE_CHECKING:
    from launcher.verification import Verdict

_SHOWN = 5


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch verify",
        usage="%(prog)s [--json] [--steps N] [--max-ranks N] [OVERRIDES]\n"
        "       %(prog)s [--json] [--tolerance X] --replay RUN_DIR [OVERRIDES]",
        description="Run a few steps of this layout and of one process, and compare them. Exits 1 if they differ.",
        epilog="example: launch verify +model=llama3_70b parallel.mp=8 parallel.pp=4 parallel.sharding=16"
        " train.global_batch=64",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="steps to compare (default: 3)")
    parser.add_argument("--max-ranks", type=int, default=16, metavar="N", help="scale down past N ranks (default: 16)")
    parser.add_argument("--replay", metavar="RUN_DIR", help="compare the run's next step at full size, taken twice")
    parser.add_argument("--tolerance", type=float, metavar="X", help="the relative error that --replay allows")
    flags, overrides = parser.parse_known_args(argv)
    if flags.replay is not None:
        return _replay(parser, flags, overrides)
    if flags.tolerance is not None:
        refuse([Problem("--tolerance", "is only for --replay", "leave it out")])
    counts = {"--steps": flags.steps, "--max-ranks": flags.max_ranks}
    refuse(Problem(flag, f"cannot be {value}", "use 1 or more") for flag, value in counts.items() if value < 1)
    if flags.steps > 10_000:
        raise RequestError(above_limit("--steps", flags.steps, 10_000))
    config = compose(overrides)

    warm_up()
    from launcher.start.revision import pin_revision
    from launcher.verification import verify

    logging.basicConfig(stream=sys.stderr, format="warning: %(message)s")
    config = changed(config, pin_revision(config))
    if config.parallel.auto:
        config = changed(config, choose_layout(config, overrides))
    summary = _summary(verify(config, flags.steps, flags.max_ranks))
    print(json.dumps(summary) if flags.json else _text(summary))
    return 0 if summary["ok"] else 1


def _replay(parser: ArgumentParser, flags: Namespace, overrides: list[str]) -> int:
    from launcher.cli.replay import run_replay

    unused = [name for name in ("steps", "max_ranks") if getattr(flags, name) != parser.get_default(name)]
    cause = "--replay takes one step at full size"
    problems = [Problem(f"--{name.replace('_', '-')}", cause, "leave it out") for name in unused]
    if flags.tolerance is not None and not 0 < flags.tolerance < math.inf:
        problems.append(Problem("--tolerance", f"cannot be {flags.tolerance:g}", "use a number above 0, such as 0.05"))
    refuse(problems)
    return run_replay(flags.replay, overrides, flags.tolerance, flags.json)


def _summary(verdict: Verdict) -> dict[str, Any]:
    from launcher.verification import TOLERANCE

    trial, worst = verdict.trial, verdict.worst_parameters()
    errors: dict[str, float] = {}
    for finding in verdict.findings:
        what = finding.name if finding.kind == "metric" else finding.kind
        errors[what] = max(errors.get(what, 0.0), _finite(finding.error))
    module, how = verdict.departure or (None, None)
    return {
        "ok": verdict.ok,
        "tolerance": TOLERANCE,
        "worst_parameter": worst[0].name,
        "worst_error": _finite(worst[0].error),
        "worst_parameters": [asdict(finding) | {"error": _finite(finding.error)} for finding in worst[:_SHOWN]],
        "errors": errors,
        "first_module": module,
        "departure": how,
        "checked": {
            "model": trial.config.model.name,
            "parameters": sum(map(math.prod, trial.blueprint.shapes.values())),
            "layout": str(trial.topology.degrees),
            "degrees": asdict(trial.topology.degrees),
            "world": trial.topology.world,
            "device": trial.config.cluster.device,
            "engine": trial.config.engine.name,
            "steps": max(finding.step for finding in verdict.findings),
            "global_batch": trial.config.train.global_batch,
            "micro_batch": trial.config.train.micro_batch,
            "seq_len": trial.config.data.seq_len,
        },
        "notes": trial.notes,
    }


def _finite(error: float) -> float:
    return min(error, sys.float_info.max)  # JSON has no infinity.


def _text(summary: dict[str, Any]) -> str:
    heading = (
        "{model} ({parameters:,} parameters), {layout} on {world} {device} ranks with the {engine} engine:\n"
        "{steps} steps of {global_batch} x {seq_len} tokens, in microbatches of {micro_batch}"
    )
    lines = [heading.format(**summary["checked"]), *(f"  - {note}" for note in summary["notes"])]
    lines += ["", "largest relative error"]
    lines += [f"  {error:8.1e}  {what}" for what, error in summary["errors"].items()]
    lines += ["", "worst parameters"]
    lines += ["  {error:8.1e}  {name} ({kind}, step {step})".format(**row) for row in summary["worst_parameters"]]
    if summary["ok"]:
        return "\n".join([*lines, "", f"OK: the layout matches one process to {summary['tolerance']:.0e}"])
    return "\n".join([*lines, "", f"FAILED: {summary['departure']}"])
