"""What was dropped, changed or left out while rows were read."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.tables import plural

# Rows with ever new column names must not fill the memory, or the screen.
_MOST_KINDS = 50
_MOST_NAMED = 5


@dataclass
class _Occurrences:
    first: str
    latest: str
    advice: str
    rows: int = 1


class Findings:
    """For each thing found: in how many rows, and where first."""

    def __init__(self) -> None:
        self._found: dict[str, _Occurrences] = {}

    def add(self, what: str, where: str, advice: str = "") -> None:
        """Count the row at `where`, once however often it is added."""
        if what not in self._found and len(self._found) >= _MOST_KINDS:
            what, advice = "more is left out than can be listed", ""
        found = self._found.get(what)
        if found is None:
            self._found[what] = _Occurrences(where, where, advice)
        elif found.latest != where:
            found.latest = where
            found.rows += 1

    def lines(self) -> list[str]:
        lines = []
        for what, found in self._found.items():
            line = f"{what} ({plural(found.rows, 'row')}, first at {found.first})"
            lines.append(f"{line}; {found.advice}" if found.advice else line)
        return lines


def listed(names: Sequence[object], most: int = _MOST_NAMED) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
