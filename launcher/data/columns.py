"""Which column plays which part in a sample, and which columns play none."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from launcher.config.keys import choose_from
from launcher.config.schema.data import SourceConfig
from launcher.data.findings import Findings, listed
from launcher.data.rows import Row, match_column, missing_column
from launcher.errors import Problem, RequestError, refuse

Names = Mapping[str, tuple[str, ...]]
"""For each part, the columns that may play it, the likeliest first."""

_MOST_NAMED_COLUMNS = 20
_MOST_REMEMBERED = 256


class Columns:
    """The usual names of one kind of data, with the user's on top. `data.column` names the first part."""

    def __init__(self, usual: Names, source: SourceConfig, findings: Findings, fixed: tuple[str, ...] = ()) -> None:
        """The `fixed` parts are never taken from a less likely column, even where the likeliest is empty."""
        refuse(_problems(usual, source))
        self.chosen = {part: None if name is None else str(name) for part, name in source.columns.items()}
        if source.column:
            self.chosen[next(iter(usual))] = source.column
        taken = [name for name in self.chosen.values() if name]
        self.names = {
            part: tuple(name for name in names if match_column(taken, [name], "data.columns") is None)
            for part, names in usual.items()
        }
        self.names |= {part: (name,) if name else () for part, name in self.chosen.items()}
        self.findings = findings
        self._found: dict[tuple[str, ...], Names] = {}
        self._seen: set[str] = set()
        self._fixed = fixed
        self._playing: set[str] = set()
        self._passed_over: set[str] = set()

    def of(self, row: Row) -> "Fields":
        # Most rows are dicts, and asking for that is several times as quick.
        has_columns = type(row.value) is dict or isinstance(row.value, Mapping)
        columns = tuple(row.value) if has_columns else ()
        if (found := self._found.get(columns)) is None:
            if len(self._found) == _MOST_REMEMBERED:
                self._found.clear()
            found = self._found[columns] = self._narrowed(_find(self.names, columns, row.where), row)
            self._seen.update(found)
        return Fields(row, has_columns, found, self)

    def _narrowed(self, found: Names, row: Row) -> Names:
        """With one column for each fixed part. A row of JSON may lack that column, where a table's has it empty."""
        for part in found.keys() & self._fixed:
            self._playing.add(found[part][0])
            self._passed_over.update(found[part][1:])
            if both := self._playing & self._passed_over:
                cause = f"'{min(both)}' would be the {part} of only those rows that lack a likelier column"
                raise row.error(cause, f"give every row its {part} in one column, and name it with data.columns.{part}")
        return {part: names[:1] if part in self._fixed else names for part, names in found.items()}

    def check_all_seen(self, *inside_turns: str) -> None:
        """After the last row. A misspelt name would otherwise leave its part out of every sample."""
        for part, name in self.chosen.items():
            if name and self._seen and part not in self._seen and part not in inside_turns:
                fix = "name a column that the rows have"
                raise RequestError(Problem(f"data.columns.{part}", f"no row has a column '{name}'", fix))


class Fields:
    """One row's values by their parts. It remembers which columns were read."""

    def __init__(self, row: Row, has_columns: bool, found: Names, columns: Columns) -> None:
        self.row, self.has_columns, self._found, self._columns = row, has_columns, found, columns
        self._used: set[str] = set()

    def column(self, part: str) -> str | None:
        """The column that plays `part`. A table gives each row every column, so one with a value comes first."""
        names = self._found.get(part, ())
        if len(names) > 1:
            return next((name for name in names if not is_empty(self.row.value[name])), names[0])
        return names[0] if names else None

    def peek(self, part: str) -> Any:
        return self.row.value[self.column(part)] if part in self._found else None

    def take(self, part: str) -> Any:
        """The value, or None if the row has no such column."""
        column = self.column(part) if part in self._found else None
        return None if column is None else self.take_column(column)

    def take_column(self, column: str) -> Any:
        self._used.add(column)
        return self.row.value[column]

    def require(self, part: str) -> Any:
        """A row that is a bare value stands for the column."""
        if not self.has_columns:
            return self.row.value
        if part not in self._found:
            raise missing_column(self.row.where, (*self._columns.names[part], part)[0], list(self.row.value))
        return self.take(part)

    def names(self, part: str) -> tuple[str, ...]:
        """The columns that could play `part`."""
        return self._columns.names[part]

    def note(self, what: str) -> None:
        self._columns.findings.add(what, self.row.where)

    def note_unused(self) -> None:
        values = self.row.value
        if not self.has_columns or len(values) == len(self._used):
            return
        if unused := [name for name in values if name not in self._used and not is_empty(values[name])]:
            self._columns.findings.add(_not_used(tuple(unused)), self.row.where)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (type(value) in (list, dict) and not value)


def _find(names: Names, columns: tuple[str, ...], where: str) -> Names:
    found = {}
    for part, spellings in names.items():
        matches = [match_column(columns, [name], where) for name in spellings]
        if present := tuple(match for match in matches if match is not None):
            found[part] = present
    return found


@lru_cache(maxsize=_MOST_REMEMBERED)
def _not_used(columns: tuple[str, ...]) -> str:
    names = listed(sorted(map(repr, columns)), _MOST_NAMED_COLUMNS)
    return f"the column {names} is not used" if len(columns) == 1 else f"the columns {names} are not used"


def _problems(usual: Names, source: SourceConfig) -> Iterator[Problem]:
    main = next(iter(usual))
    for part, name in source.columns.items():
        key = f"data.columns.{part}"
        if part not in usual:
            cause = f"a row of data={source.kind} has no such part; write data.columns.PART=YOUR_COLUMN"
            yield Problem(key, cause, choose_from(str(part), list(usual)))
        elif not isinstance(name, str | int | None):
            yield Problem(key, f"cannot be {name!r}", "name one column, or null for none")
        elif name in (None, "") and part in ("role", "content"):
            yield Problem(key, "cannot be null, since each turn has one", "name the key, or leave this out")
        elif part == main and source.column:
            yield Problem(key, "names the same part as data.column", "set only one of them")
