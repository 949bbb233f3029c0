"""Rows of named slots, from JSON Lines, Parquet or Criteo's TSV into flat arrays in the cache."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

import xxhash

from launcher.config.schema.data import DataConfig
from launcher.data import readers, tables
from launcher.data.formats import format_of, suffix_of
from launcher.data.progress import progress
from launcher.data.rows import Row, as_list, match_column, shown
from launcher.data.streams import check_text, open_text
from launcher.errors import Problem, RequestError
from launcher.tables import plural

LABELS = "labels"
_CRITEO_DENSE = "dense"
_ROWS_HELD = 2**14
_LARGEST_FLOAT = 3.4e38


def values_file(folder: Path, column: int) -> Path:
    return folder / f"values_{column}"


def ends_file(folder: Path, column: int) -> Path:
    """Where each row's values end."""
    return folder / f"ends_{column}"


def write_slots(files: Sequence[Path], data: DataConfig, folder: Path) -> dict[str, Any]:
    """Returns the facts that `SlotRows` reads."""
    writer = _SlotWriter(data, folder)
    with progress(f"Reading {data.path}", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            for row in writer.rows_of(file, advance):
                writer.add(row)
    return writer.finish()


class _SlotColumn:
    def __init__(self, number: int, shape: list[int] | None, rows_before: int) -> None:
        """`shape` is that of one row's numbers. A slot of ids has none."""
        self.number, self.shape = number, shape
        self.values: array[Any] = array("q" if shape is None else "f")
        self.ends, self.total = array("q", bytes(8 * rows_before)), 0
        self.shortest, self.longest = 0 if rows_before else 2**62, 0
        self.holds_padding: str | None = None
        """The first row in which an id is the one that pads."""
        self.hasher = xxhash.xxh3_128()

    def add(self, values: Sequence[Any]) -> None:
        self.values.extend(values)
        self.total += len(values)
        self.ends.append(self.total)
        self.shortest, self.longest = min(self.shortest, len(values)), max(self.longest, len(values))

    def flush(self, folder: Path) -> None:
        for path, held in (
            (values_file(folder, self.number), self.values),
            (ends_file(folder, self.number), self.ends),
        ):
            with path.open("ab") as file:
                held.tofile(file)
            self.hasher.update(held)
            del held[:]


class _SlotWriter:
    def __init__(self, data: DataConfig, folder: Path) -> None:
        self._data, self._slots, self._folder = data, data.slots, folder
        self._dense = {LABELS, *data.slots.dense}
        self._columns: dict[str, _SlotColumn] = {}
        self._rows = self._truncated = self._empty_numbers = 0

    def rows_of(self, file: Path, on_read: Callable[[int], None]) -> Iterator[Row]:
        format_ = format_of(file) or "text"
        if format_ in ("parquet", "arrow"):
            yield from tables.table_rows(file, format_, on_read)
            return
        if format_ not in ("json", "text") and suffix_of(file) != ".tsv":
            fix = "convert it to JSON Lines, to Parquet, or to tab-separated lines as Criteo's are"
            raise RequestError(Problem(str(file), f"data=slots does not read {suffix_of(file)} files", fix))
        with open_text(file, self._data.encoding, on_read) as stream:
            if format_ == "json":
                yield from readers.json_rows(stream, file, by_line=suffix_of(file) != ".json")
                return
            self._dense.add(_CRITEO_DENSE)
            width = None
            for number, line in enumerate(stream, 1):
                check_text(line, file, number)
                if line.strip():
                    cells = line.rstrip("\n").split("\t")
                    width = width or len(cells)
                    yield self._criteo_row(Row(f"{file}, line {number}", cells), width)

    def _criteo_row(self, row: Row, width: int) -> Row:
        cells, count = row.value, self._slots.criteo_numbers
        if len(cells) != width:
            raise row.error(f"it has {len(cells)} cells, and the first line {width}", "keep the tabs of empty cells")
        if width <= 1 + count:
            cause = f"it has {plural(width, 'cell')}, too few for a label, {count} numbers and an id"
            raise row.error(cause, "separate the cells with tabs, and count the numbers in data.slots.criteo_numbers")
        try:
            label, numbers = float(cells[0]), [float(cell or 0) for cell in cells[1 : 1 + count]]
        except ValueError as error:
            fix = "give no header, and count the numbers behind the label in data.slots.criteo_numbers"
            raise row.error(str(error), fix) from None
        self._empty_numbers += cells[1 : 1 + count].count("")
        # The same text means something else in each column.
        ids = {f"C{n}": [f"C{n}:{cell}"] if cell else [] for n, cell in enumerate(cells[1 + count :], 1)}
        dense = {_CRITEO_DENSE: numbers} if count else {}
        return Row(row.where, {self._data.column or LABELS: label, **dense, **ids})

    def add(self, row: Row) -> None:
        if not isinstance(row.value, Mapping):
            raise row.error(f"the row is {shown(row.value)}", "write it as an object with a label and named slots")
        given = {name: value for name, value in row.value.items() if value is not None}
        label = match_column(given, [self._data.column] if self._data.column else ["label", LABELS], row.where)
        fix = "keep one, and name it with data.column=NAME"
        if label is None:
            raise row.error(f"no label among {shown(list(given), 200)}", fix)
        if label != LABELS and LABELS in given:
            raise row.error(f"{label} and {LABELS} are both labels", fix)
        given[LABELS] = given.pop(label)
        for name in self._slots.dense:
            if name not in given:
                raise row.error(f"it has no {name}, which data.slots.dense names", "give it numbers in every row")
        for name in sorted(given.keys() - self._columns.keys()):
            shape = [len(given[name])] if isinstance(given[name], list) else []
            self._columns[name] = _SlotColumn(len(self._columns), shape if name in self._dense else None, self._rows)
        for name, column in self._columns.items():
            read = self._ids if column.shape is None else self._numbers
            column.add(read(row, name, as_list(given.get(name, [])), column))
        self._rows += 1
        if self._rows % _ROWS_HELD == 0:
            self._flush()

    def _numbers(self, row: Row, name: str, values: list[Any], column: _SlotColumn) -> list[Any]:
        for value in values:
            if not isinstance(value, int | float) or abs(value) > _LARGEST_FLOAT or not isfinite(value):
                raise row.error(f"{name} holds {shown(value)}, which is no finite number", "mend or drop the row")
        if column.shortest == 0 or len(values) != (column.shape or [1])[0]:
            cause = f"{name} has {plural(len(values), 'number')}, unlike the rows before"
            raise row.error(cause, "give all rows the same count")
        return values

    def _ids(self, row: Row, name: str, values: list[Any], column: _SlotColumn) -> list[int]:
        if len(values) > self._data.seq_len:
            self._truncated += 1
        ids = []
        for value in values[: self._data.seq_len]:
            if isinstance(value, str):
                ids.append(self._hashed(value))
            elif isinstance(value, int) and -(2**63) <= value < 2**64:
                ids.append(_signed(int(value)))
            else:
                fix = f"give whole numbers or texts; if it holds quantities, add it to data.slots.dense=[{name}]"
                raise row.error(f"{name} holds {shown(value)}, which is no 64-bit id", fix)
        if self._slots.padding in ids:
            column.holds_padding = column.holds_padding or row.where
        return ids

    def _hashed(self, text: str) -> int:
        value, buckets = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")), self._slots.buckets
        if buckets is None:
            return _signed(value)
        value %= buckets - 1
        return value + 1 if value >= self._slots.padding else value

    def _flush(self) -> None:
        for column in self._columns.values():
            column.flush(self._folder)

    def finish(self) -> dict[str, Any]:
        if not self._rows:
            raise RequestError(Problem(str(self._data.path), "it has no rows", "name other data"))
        self._flush()
        columns: dict[str, dict[str, Any]] = {}
        padding = self._slots.padding
        for name, column in self._columns.items():
            is_padded = column.shape is None and column.shortest < max(1, column.longest)
            if is_padded and column.holds_padding:
                cause = f"{name} holds the id {padding}, with which its shorter lists are padded"
                fix = "set data.slots.padding, and the table's padding_idx, to an id that no row has"
                raise RequestError(Problem(column.holds_padding, cause, fix))
            columns[name] = {"number": column.number, "shape": column.shape, "width": max(1, column.longest)}
            columns[name] |= {"is_padded": is_padded, "values": column.total, "digest": column.hasher.hexdigest()}
        warnings = []
        if self._truncated:
            warnings.append(f"{plural(self._truncated, 'list')} of ids truncated to data.seq_len={self._data.seq_len}")
        if self._empty_numbers:
            warnings.append(f"{plural(self._empty_numbers, 'empty number')} read as 0")
        return {"rows": self._rows, "columns": columns, "warnings": warnings}


def _signed(value: int) -> int:
    """The same 64 bits as torch's int64."""
    return value - 2**64 if value >= 2**63 else value
