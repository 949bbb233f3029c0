"""Rows from Parquet and Arrow files, through `datasets`. It is imported only when there is something to tokenise.

Parquet is read a row group at a time, so the size of a row group bounds the memory.
"""

import glob
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from launcher.data.rows import Row, check_nesting
from launcher.errors import Problem, RequestError, first_line


class ClassNumber(int):
    """A value of a column whose classes have names."""

    names: list[str]


def undecoded(rows: Any) -> Any:
    """An `IterableDataset` that gives an image or a recording as its bytes or its path."""
    return rows.decode(False) if re.search(r"\b(Image|Audio|Video)\(", repr(rows.features)) else rows


def table_rows(file: Path, builder: str, on_read: Callable[[int], None]) -> Iterator[Row]:
    from datasets import IterableDataset
    from pyarrow.parquet import read_metadata

    unread = file.stat().st_size
    try:
        if builder == "parquet":
            row_bytes = unread // max(read_metadata(file).num_rows, 1)
            rows = IterableDataset.from_parquet(glob.escape(str(file.absolute())), batch_size=256)
        else:
            row_bytes, rows = 0, IterableDataset.from_file(str(file))
        rows = undecoded(rows)
        for number, columns in enumerate(rows, start=1):
            on_read(row_bytes)
            unread -= row_bytes
            yield table_row(f"{file}, row {number}", columns, rows.features)
    except RequestError:
        raise
    except Exception as error:
        cause = f"cannot be read as {builder.title()}: {first_line(error)}"
        raise RequestError(Problem(str(file), cause, "check that the file is whole")) from error
    on_read(unread)


def table_row(where: str, columns: dict[str, object], features: Any) -> Row:
    """`features` are the types that `datasets` gives the columns, or None if it does not know them."""
    check_nesting(columns, where)
    return Row(where, {name: _as_in_json(value, _type_of(name, features)) for name, value in columns.items()})


def _type_of(key: str, features: Any) -> Any:
    return features.get(key) if isinstance(features, dict) else None


def _as_in_json(value: Any, feature: Any) -> Any:
    """Arrow gives each object the keys of all others, as nulls, and takes text that looks like a date for one."""
    if type(feature).__name__ == "Json":  # It is stored as text, so its nulls are the row's own.
        return value
    if isinstance(value, dict):
        return {key: _as_in_json(item, _type_of(key, feature)) for key, item in value.items() if item is not None}
    if type(value) is int and hasattr(feature, "names"):
        number = ClassNumber(value)
        number.names = feature.names
        return number
    inner = getattr(feature, "feature", None)
    if isinstance(value, list) and value and (hasattr(inner, "names") or not isinstance(value[0], int | float)):
        return [_as_in_json(item, inner) for item in value]
    if isinstance(value, datetime) and value.time() == time() and value.tzinfo is None:
        return value.date().isoformat()
    return value.isoformat() if isinstance(value, date) else value
