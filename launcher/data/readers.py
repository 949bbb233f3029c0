"""Rows from text and JSON files, in bounded memory.

`datasets` reads these formats too, but cannot say on which line a bad row stands, and guesses types (007 becomes 7).
"""

import json
import re
from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from launcher.data.rows import MOST_ROW_CHARACTERS, Row, check_nesting, too_deep, too_long
from launcher.data.streams import check_text
from launcher.errors import Problem, RequestError

_STRETCH = 1 << 16
# Where a long text is cut so that no token spans the cut: after a single line end, or else before a single space.
_BREAKS = [
    re.compile(r".*\S\n(?=\S)", re.DOTALL),
    re.compile(r".*\S(?= \S)", re.DOTALL),
    re.compile(r".*(?=\S)", re.DOTALL),
]
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_GAP = re.compile(r"[\s\ufeff]*")


def text_rows(stream: IO[str], file: Path) -> Generator[Row, None, None]:
    """The file as one document, in stretches. It starts at its first line of text and ends with its last."""
    line, held, started = 1, "", False
    while block := stream.read(_STRETCH):
        check_text(block, file, line + held.count("\n"))
        held += block
        if not started and (blank := _LEADING_BLANK_LINES.match(held)):
            line, held = line + blank.group().count("\n"), held[blank.end() :]
        if len(held) > MOST_ROW_CHARACTERS:
            raise too_long(f"{file}, line {line}")
        if len(held) > _STRETCH and block.strip():
            cut = _last_break(held)
            yield Row(f"{file}, from line {line}", held[:cut], ends=False)
            line, held, started = line + held.count("\n", 0, cut), held[cut:], True
    yield Row(f"{file}, from line {line}", held.rstrip() + "\n")


def stretches(text: str) -> Iterator[tuple[str, bool]]:
    """`text` in parts, each with whether it is the last. A tokenizer needs some 200 bytes for each character."""
    start = 0
    while len(text) - start > _STRETCH:
        end = start + (_last_break(text[start : start + _STRETCH]) or _STRETCH)
        yield text[start:end], False
        start = end
    yield text[start:], True


def _last_break(text: str) -> int:
    return next((found.end() for pattern in _BREAKS if (found := pattern.match(text))), 0)


def json_rows(stream: IO[str], file: Path, by_line: bool) -> Iterator[Row]:
    """Values one after another, or the items of one list. With `by_line`, a list that fills one line is a row."""
    reader = _JsonReader(stream, file)
    if reader.peek() == "[" and not (by_line and reader.line_is_a_row()):
        reader.skip()
        numbers = count(1)
        while reader.peek() != "]":
            yield reader.row(f" (row {next(numbers)})")
            if reader.peek() == ",":
                reader.skip()
            elif reader.peek() != "]":
                raise reader.error("expected ',' or ']' after a row")
        reader.skip()
        if reader.peek():
            raise reader.error("more follows the list of rows", "put lists, one to a line, in a .jsonl file")
    while reader.peek():
        yield reader.row()


class _JsonReader:
    def __init__(self, stream: IO[str], file: Path) -> None:
        self._stream, self._file = stream, file
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def peek(self) -> str:
        """The next character that is not blank; none at the end."""
        while True:
            self._advance(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def line_is_a_row(self) -> bool:
        """Tells `[1, 2]` or a list of turns from a list of rows that was saved as .jsonl."""
        return bool(re.compile(r'\[ *(\d|\{ *"(role|content|from|value)")').match(self._text, self._at))

    def row(self, label: str = "") -> Row:
        self.peek()
        where = f"{self._file}, line {self._line}{label}"
        value, end = self._decode(where)
        if end - self._at > MOST_ROW_CHARACTERS:
            raise too_long(where)
        check_nesting(value, where)
        self._advance(end)
        return Row(where, value)

    def error(self, cause: str, fix: str = "repair or remove that row") -> RequestError:
        return RequestError(Problem(f"{self._file}, line {self._line}", f"not valid JSON: {cause}", fix))

    def _decode(self, where: str) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep(where) from None
            except json.JSONDecodeError as error:
                # No JSON token holds a line end, so only a fault on the last line read can be for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MOST_ROW_CHARACTERS:
                        raise too_long(where) from None
                    if self._read_more():
                        continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                place = f"column {error.colno}" if line == self._line else f"line {line}"
                raise self.error(f"{error.msg.removesuffix(' at')} at {place}") from None
            except ValueError as error:
                raise self.error(str(error)) from None

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        block = self._stream.read(max(_STRETCH, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :], 0
        check_text(block, self._file, self._line + self._text.count("\n"))
        self._text += block
        return bool(block)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice")
            seen.add(key)
    return fields
