"""From a file to its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from launcher.data.formats import FORMATS
from launcher.errors import Problem, RequestError


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"), 1 << 16)


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame that is to be skipped.
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# A byte that does not decode becomes a lone surrogate, which `check_text` finds where the line is known.
codecs.register_error("launcher.mark", lambda error: ("\udcff", error.end))


@contextmanager
def open_text(file: Path, encoding: str | None, on_read: Callable[[int], None]) -> Iterator[IO[str]]:
    """Decompressed and decoded, with every line ending in LF. `on_read` is told the bytes read from disk."""
    try:
        with io.BufferedReader(_CountedFile(file, on_read), 1 << 16) as raw:
            head = raw.peek(8)
            stream = next((open_(raw) for magic, open_ in _DECOMPRESSORS.items() if head.startswith(magic)), raw)
            encoding = _encoding_of(stream.peek(1024)[:1024], encoding)
            with io.TextIOWrapper(stream, encoding, errors="launcher.mark") as text:
                yield text
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise RequestError(Problem(str(file), f"cannot be read: {error}", "check that the file is whole")) from error


def check_text(text: str, file: Path, first_line: int) -> None:
    """Refuse what `open_text` could not decode."""
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        where = f"{file}, line {line}"
        if found.group() == "\0":
            fix = f"convert it to one of {', '.join(FORMATS)}"
            raise RequestError(Problem(where, "holds a NUL byte, so this is a binary file and not text", fix))
        fix = "save the file as UTF-8, or name its encoding, such as data.encoding=cp1252"
        raise RequestError(Problem(where, "holds bytes that are not valid UTF-8 (or the encoding named)", fix))


def _encoding_of(head: bytes, named: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if named:
        return named
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


class _CountedFile(io.FileIO):
    def __init__(self, file: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(file)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._on_read(count)
        return count
