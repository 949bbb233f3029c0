"""`launch verify --replay`: a run's next step at full size, twice."""

import json
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from launcher.errors import Stopped
from launcher.run.console import log_to_console
from launcher.start.replay import replay


def run_replay(run: str, overrides: list[str], tolerance: float | None, as_json: bool) -> int:
    try:
        with log_to_console(), redirect_stdout(sys.stderr) if as_json else redirect_stdout(sys.stdout):
            verdict = replay(Path(run).expanduser().resolve(), overrides, tolerance)
    except Stopped as stopped:
        print(f"stopped by {signal.Signals(stopped.number).name}", file=sys.stderr)
        return 128 + stopped.number
    if verdict is None:
        return 0
    verdict["errors"] = {kind: min(error, sys.float_info.max) for kind, error in verdict["errors"].items()}
    print(json.dumps(verdict) if as_json else _text(verdict))
    return 0 if verdict["ok"] else 1


def _text(verdict: dict[str, Any]) -> str:
    from launcher.verification.replay_verdict import seat_lines

    lines = ["", f"step {verdict['step']}, from {verdict['checkpoint']}"]
    for name, take in zip(("first", "second"), verdict["takes"], strict=True):
        lines.append("  {name} take: {layout} on {world} rank(s), in {dtype}".format(name=name, **take))
    lines += [f"  - {note}" for note in verdict["notes"]]
    lines += [
        "",
        "largest relative error",
        *(f"  {error:8.1e}  {kind}" for kind, error in verdict["errors"].items()),
        "",
    ]
    if not verdict["ok"]:
        lines += [f"FAILED: {verdict['departure']}", *seat_lines(verdict["ran_on"])]
        if suspect := verdict["suspect"]:
            lines.append("every disagreement involves {device} of {host}".format(**suspect))
    elif verdict["first_inexact"] is None:
        lines.append("OK: the two takes agree exactly")
    else:
        limits = "{output:g} in outputs, {gradient:g} in their gradients and {parameter:.2g} in the parameters'".format(
            **verdict["limits"]
        )
        lines += [f"OK: the two takes agree to {limits}", f"They first differ at all in {verdict['first_inexact']}."]
    return "\n".join(lines)
