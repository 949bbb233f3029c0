"""The numbers that an objective reads from a row beside its tokens: one a row, or one a token."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from launcher.data.arrays import Floats, Ints
from launcher.data.columns import Fields
from launcher.data.rows import Row, shown

_FIX = "write one number for the row, or a list with one for each token, not shifted"


class NumberReader:
    """The first row settles, for each column, which of the two it holds."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._first: dict[str, tuple[int, str]] = {}

    def read(self, fields: Fields, length: int, kept: Ints | slice) -> dict[str, Floats]:
        """`length` counts the row's tokens with their padding, and `kept` picks those without it."""
        row, found = fields.row, {}
        for name in self.names:
            column = fields.column(name)
            if column is None:
                among = f" among {shown(list(row.value), 200)}" if fields.has_columns else ""
                fix = f"add it to every row, or name yours with data.columns.{name}=NAME"
                raise row.error(f"the objective reads '{name}', and there is no such column{among}", fix)
            values = _as_floats(fields.take_column(column), row, column)
            dims, where = self._first.setdefault(name, (values.ndim, row.where))
            if values.ndim != dims:
                here, there = ("a list", "one number") if values.ndim else ("one number", "a list")
                raise row.error(f"'{column}' is {here} here, and {there} at {where}", "write it alike in all rows")
            if values.ndim and len(values) != length:
                raise row.error(f"'{column}' has {len(values)} values and the row has {length} tokens", _FIX)
            found[name] = values[kept] if values.ndim else values
            if not np.isfinite(found[name]).all():
                raise row.error(f"'{column}' holds a number that is not finite in float32", "repair or remove that row")
        return found


def _as_floats(value: Any, row: Row, column: str) -> Floats:
    given = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(given, str):  # A table's cell.
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    items = given if isinstance(given, list | tuple) else [given]
    if not {int, float}.issuperset(map(type, items)):
        for item in items:
            if not isinstance(item, int | float | np.integer | np.floating | np.bool_):
                raise row.error(f"'{column}' holds {shown(item)}, which is not a number", _FIX)
    try:
        with np.errstate(over="ignore"):
            return np.array(given, np.float32)
    except OverflowError:
        raise row.error(f"'{column}' holds a number too large for float32", "repair or remove that row") from None
