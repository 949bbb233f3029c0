"""The table in docs/support.md."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import transformers

from scripts.many_trials import OK

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TEXT_AXES = ("mp", "pp", "sharding", "ep", "sep", "cp", "packed")
IMAGES = "images"
AXES = (*TEXT_AXES, IMAGES)
REFUSED, UNBUILT = "refused", "no tiny model"
_START, _END = "<!-- support table -->\n", "<!-- end -->"
_VERSION = f"transformers {transformers.__version__}"
_NOT_BUILT = "The script makes no tiny model that runs of: "


@dataclass
class Row:
    results: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    share: float = 0.0
    """Of the parameters in the layers' matrices, what mp splits."""

    def record(self, axes: Iterable[str], outcome: str) -> None:
        """`outcome` is a word, and after a colon the cause."""
        result, _, cause = outcome.partition(": ")
        self.results |= dict.fromkeys(axes, result)
        if "on text alone" in cause:
            cause = "it does not run on text alone"
        # What comes ahead of the last colon only names the axis again.
        note = " ".join(re.split("(?<!Error): ", cause)[-1].split()).replace("|", "/")
        if note and note not in self.notes and result != UNBUILT:
            self.notes.append(note)

    def cells(self) -> list[str]:
        share = f"{self.share:.0%}" if self.results.get("mp") == OK else ""
        return [*(self.results.get(axis, "") for axis in AXES), share, "; ".join(self.notes)]


def with_rows(page: str, rows: dict[str, list[str]]) -> str:
    unbuilt = sorted(name for name, cells in rows.items() if set(cells) <= {UNBUILT, ""})
    counts = [sum(cells[index] == OK for cells in rows.values()) for index in range(len(AXES))]
    table = [
        [_VERSION, *AXES, "mp splits", "Why not"],
        ["---"] * (len(AXES) + 3),
        [f"**Verified, of {len(rows)} types**", *(f"**{count}**" for count in counts), "", ""],
        *([f"`{name}`", *rows[name]] for name in sorted(rows) if name not in unbuilt),
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    if unbuilt:
        lines += ["", _NOT_BUILT + ", ".join(f"`{name}`" for name in unbuilt) + "."]
    return page.partition(_START)[0] + _START + "\n".join([*lines, _END]) + page.partition(_END)[2]


def read_rows(page: str) -> dict[str, list[str]]:
    text = page.partition(_START)[2].partition(_END)[0]
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", text)]
    if table and table[0][0] != _VERSION:
        raise SystemExit(f"the table is of {table[0][0]}, and {_VERSION} is installed: run all types")
    rows = {name.strip("`"): cells for name, *cells in table[3:]}
    for name in re.findall(r"`(.+?)`", text.partition(_NOT_BUILT)[2]):
        rows[name] = [*[UNBUILT] * len(TEXT_AXES), "", "", ""]
    return rows
