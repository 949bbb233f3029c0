"""From the path that a user typed to files, and from a file to its text."""

import bz2
import codecs
import difflib
import glob
import gzip
import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from launcher.errors import Problem, RequestError

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".arrow": "arrow",
    ".npy": "npy",
    **dict.fromkeys([".bin", ".idx"], "megatron"),
}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz"}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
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
_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state"}
_log = logging.getLogger(__name__)
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# A byte that does not decode becomes a lone surrogate, which `check_text` finds where the line is known.
codecs.register_error("launcher.mark", lambda error: ("\udcff", error.end))


def suffix_of(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED_SUFFIXES else file).suffix.lower()


def format_of(file: Path) -> str | None:
    return FORMATS.get(suffix_of(file))


def find_files(typed: str, split: str, key: str) -> list[Path]:
    """The files that a file name, a folder, a glob or a Megatron prefix names, in a fixed order."""
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        files = _of_split(_files_in(path, key), path, split, key)
    elif os.path.isfile(path):  # noqa: PTH113
        files = [path]
    elif os.path.isfile(f"{path}.idx"):  # noqa: PTH113
        files = [Path(f"{path}.idx")]
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (may be absolute)
        files = [match for match in matches if match.is_file()]
    for file in files:
        if not os.access(file, os.R_OK):
            raise RequestError(Problem(key, f"{file} cannot be read: permission denied", "check its permissions"))
    return files


def not_found(typed: str, key: str, detail: str = "") -> RequestError:
    path = Path(typed)
    if os.path.exists(path):  # noqa: PTH110
        return RequestError(Problem(key, f"{typed} is a pipe or a device", "save the data to a file, and name that"))
    siblings = [Path(name).name for name in glob.glob(glob.escape(str(path.parent)) + "/*")]  # noqa: PTH207
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    fix = f"did you mean {path.with_name(nearest[0])}?" if nearest else "name a file, a folder, a glob or a hub dataset"
    return RequestError(Problem(key, f"no file matches {typed}{detail}", fix))


def _files_in(folder: Path, key: str) -> list[Path]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if format_of(file)
        and file.is_file()
        and file.stem.lower() not in _NOT_DATA
        and not file.match("cache-*.arrow")
        and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
    )
    if not files:
        fix = f"files in a folder must end in {', '.join(FORMATS)}; name others with a glob such as '{folder}/*.py'"
        raise RequestError(Problem(key, f"{folder} holds no data files", fix))
    return files


def _of_split(files: list[Path], folder: Path, split: str, key: str) -> list[Path]:
    """A folder with train.jsonl and test.jsonl holds two splits, and nobody means to train on both."""

    def split_of(file: Path) -> str | None:
        words = re.findall("[a-z]+", str(file.relative_to(folder)).lower())
        return next((_SPLITS[word] for word in words if word in _SPLITS), None)

    present = set(map(split_of, files))
    unmarked = [file for file in files if split_of(file) is None]
    if "train" not in present or present <= {"train", None}:
        if len(present) > 1 and (held_out := [file for file in files if split_of(file) not in ("train", None)]):
            _log.warning("%s has no train split, so all its files are read, %s among them", folder, held_out[0].name)
        return files
    if unmarked:
        _log.warning("%s has splits, so files that name none are not read, such as %s", folder, unmarked[0].name)
    if not (chosen := [file for file in files if split_of(file) == _SPLITS.get(split, split)]):
        cause = f"{folder} has no files of the split '{split}', only of {', '.join(sorted(filter(None, present)))}"
        raise RequestError(Problem(key, cause, "choose one of those, or name the files with a glob"))
    return chosen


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
