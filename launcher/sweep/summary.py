"""A sweep's table: on the terminal, and in SWEEP_DIR/sweep.json and sweep.csv."""

import csv
import io
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from launcher.disks import take_lock
from launcher.run.folder import read_metrics, tokens_per_second, write_whole
from launcher.run.status import read_status
from launcher.tables import format_size

_FIGURES = (
    "status",
    "final_loss",
    "tokens_per_second",
    "peak_memory_bytes",
    "steps",
    "run_dir",
    "error",
    "val_loss",
    "best_val_loss",
)


@dataclass
class SweepRow:
    """One point. `status` is skipped, pending, queued, running, stopped, failed or done."""

    overrides: dict[str, str]
    run_dir: str | None
    status: str = "pending"
    final_loss: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    steps: int = 0
    error: str | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None

    def update(self) -> None:
        """Read how the run stands. The first step warms up, so it is left out of the speed."""
        if self.run_dir is None:
            return
        status, steps = read_status(Path(self.run_dir)), read_metrics(Path(self.run_dir))
        self.status, self.error = status.state.replace("new", "pending"), status.error
        if steps:
            self.steps = int(steps[-1]["step"])
            done = self.status == "done"
            self.final_loss = steps[-1]["loss"] if done else None
            # A loss that was not finite is logged as null.
            losses = [step["val_loss"] for step in steps if done and "val_loss" in step]
            self.val_loss = losses[-1] if losses else None
            self.best_val_loss = min((loss for loss in losses if loss is not None), default=None)
            self.tokens_per_second = tokens_per_second(steps[1:] or steps)
            self.peak_memory_bytes = int(max(step["peak_memory_bytes"] for step in steps))


def save_summary(folder: Path, rows: Sequence[SweepRow] | None = None) -> None:
    """Bring `rows` up to date and save them. By default they are the rows that were saved before."""
    if rows is None and not (folder / "sweep.json").exists():  # A job that does not see the folder has said so.
        return
    # An array's tasks end at once on several nodes. One that died holding the lock must not block the rest.
    lock = take_lock(folder / ".sweep.lock", patience=10)
    try:
        if rows is None:
            rows = [SweepRow(**row) for row in json.loads((folder / "sweep.json").read_text())]
        for row in rows:
            row.update()
        write_whole(folder / "sweep.json", json.dumps([asdict(row) for row in rows], indent=2) + "\n")
        keys, text = varying_keys(rows), io.StringIO()
        lines = [[*(row.overrides.get(key) for key in keys), *(getattr(row, n) for n in _FIGURES)] for row in rows]
        lines.insert(0, [*keys, *_FIGURES])
        csv.writer(text).writerows(map(_inert, line) for line in lines)
        write_whole(folder / "sweep.csv", text.getvalue())
    finally:
        if lock:
            (folder / ".sweep.lock").unlink(missing_ok=True)
            lock.close()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    formula = isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[-+.\deE]+", cell)
    return f"'{cell}" if formula else cell


def print_summary(rows: Sequence[SweepRow]) -> None:
    keys = varying_keys(rows)
    losses = ["final_loss"]
    if any(row.best_val_loss is not None for row in rows):
        losses += ["val_loss", "best_val_loss"]
    figures = (Column(name.replace("_", " "), justify="right") for name in (*losses, "tokens/s", "peak memory"))
    table = Table(*(Column(Text(name), overflow="fold") for name in ("folder", *keys, "status")), *figures, box=None)
    for row in rows:
        cells = [
            Path(row.run_dir).name if row.run_dir else "",
            *(row.overrides.get(key, "") for key in keys),
            row.status,
            *("" if (loss := getattr(row, name)) is None else f"{loss:.4f}" for name in losses),
            "" if row.tokens_per_second is None else f"{row.tokens_per_second:,.0f}",
            "" if row.peak_memory_bytes is None else format_size(row.peak_memory_bytes),
        ]
        table.add_row(*map(Text, cells))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def varying_keys(rows: Sequence[SweepRow]) -> list[str]:
    """The overrides in which the points differ."""
    keys = dict.fromkeys(key for row in rows for key in row.overrides)
    return [key for key in keys if len({row.overrides.get(key) for row in rows}) > 1]
