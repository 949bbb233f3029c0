"""Rows from CSV and TSV files, in bounded memory."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from launcher.data.findings import Findings
from launcher.data.rows import MOST_ROW_CHARACTERS, Row, folded, match_column, missing_column, too_long
from launcher.data.streams import check_text
from launcher.errors import Problem, RequestError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_MOST_HEADER_CHARACTERS = 1 << 16
_MOST_NAME_CHARACTERS = 256
_PLAIN_QUOTES = "if quotes in this file are plain text, set data.csv_quotes=false"


def csv_rows(
    stream: IO[str], file: Path, columns: Sequence[str], delimiter: str, quotes: bool, findings: Findings
) -> Iterator[Row]:
    """Rows under the header that names one of `columns`. The header also shows which delimiter is in use."""
    lines = _lines(stream, file)
    head = list(islice(lines, _MOST_TITLE_LINES))
    if not "".join(head).strip():
        return
    above, delimiter, header = _find_header(head, file, columns, delimiter)
    for number, title in enumerate(head[: above - 1], start=1):
        if title.strip(_DELIMITERS + " \n") and not title.lower().startswith("sep="):
            findings.add("lines above the header are left out", f"{file}, line {number}")
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    reader = csv.reader(
        chain(head[above:], lines),
        delimiter=delimiter,
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=True,
    )
    names, keys = _names(header), _distinct(header)
    # Prose has a blank after each comma, and code is indented with its tabs. Neither separates cells.
    separator = re.compile(rf"{re.escape(delimiter)}(?<=\S.)(?=[^ ])")
    while True:
        lines_read = reader.line_num
        where = f"{file}, line {above + lines_read + 1}"
        if (cells := _next_cells(reader, where)) is None:
            return
        if not _filled(cells):
            continue
        if _is_header(cells, header, names):
            # Files that were joined may each have their columns in another order.
            header, keys = cells, _distinct(cells)
            findings.add("a repeated header is left out", where)
            continue
        if _filled(cells[len(header) :]) or _filled(header[len(cells) :]):
            cause = f"the row has {len(cells)} cells and the header has {len(header)}"
            fix = f"fill every column, and put quotes round text with {delimiter!r}"
            raise RequestError(Problem(where, cause, fix))
        if reader.line_num > lines_read + 1 and any(_holds_rows(cell, separator, len(header)) for cell in cells):
            findings.add("a quote opens a cell that takes in lines which look like rows", where, _PLAIN_QUOTES)
        yield Row(where, dict(zip(keys, cells, strict=False)))


def _next_cells(reader: Any, where: str) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        fix = f'close each quoted cell, and write a quote inside one as ""; {_PLAIN_QUOTES}'
        cause = "not valid CSV: " + str(error).replace("\t", "\\t")
        raise RequestError(Problem(where, cause, fix)) from None


def _names(cells: list[str]) -> list[str]:
    return sorted(folded(cell) for cell in cells if cell.strip())


def _distinct(header: list[str]) -> list[str]:
    """A column with an earlier one's name gets its number too, so that it can be named as unused."""
    first = {name: at for at, name in reversed(list(enumerate(header)))}
    return [name if first[name] == at else f"{name} (column {at + 1})" for at, name in enumerate(header)]


def _is_header(cells: list[str], header: list[str], names: list[str]) -> bool:
    if len(names) == 1:  # The only column may well hold its own name in another letter case.
        return cells == header
    first = folded(cells[0][:_MOST_NAME_CHARACTERS])
    return (not first or first in names) and _names(cells) == names


def _holds_rows(cell: str, separator: re.Pattern[str], width: int) -> bool:
    """Whether the cell looks like rows that a stray quote swallowed. Its first and last line make up one row."""
    first, line_end, rest = cell.partition("\n")
    whole, _, last = rest.rpartition("\n")
    if width == 1 or not line_end or len(separator.findall(f"{last} {first}")) < width - 1:
        return False
    return all(len(separator.findall(line)) >= width - 1 for line in whole.split("\n") if line)


def _find_header(head: list[str], file: Path, columns: Sequence[str], usual: str) -> tuple[int, str, list[str]]:
    """The number of lines up to and with the header, its delimiter, and its cells."""
    head = [line[:_MOST_HEADER_CHARACTERS] for line in head]
    for number, line in enumerate(head, start=1):
        where = f"{file}, line {number}"
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            header = next(csv.reader([line], delimiter=delimiter), [])
            # Under a line of several cells, a match is a value that happens to be spelt like the column.
            titles = csv.reader(head[: number - 1], delimiter=delimiter)
            column = match_column(header, columns, where)
            if column is not None and all(_filled(title) < max(_filled(header), 2) for title in titles):
                repeated = [name for name in dict.fromkeys(header) if name.strip() and header.count(name) > 1]
                if (twice := match_column(repeated, columns, where)) is not None:
                    raise RequestError(Problem(where, f"two columns are named '{twice}'", "rename one"))
                return number, delimiter, header
    number, line = next((number, line) for number, line in enumerate(head, start=1) if line.strip())
    header = next(csv.reader([line], delimiter=max(_DELIMITERS, key=line.count)))
    raise missing_column(f"{file}, line {number}", columns[0], header)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _lines(stream: IO[str], file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MOST_ROW_CHARACTERS + 2), ""), start=1):
        if len(line) > MOST_ROW_CHARACTERS + 1:
            raise too_long(f"{file}, line {number}")
        check_text(line, file, number)
        # Each of several joined files brings its byte-order mark.
        yield line.removeprefix("\ufeff")
