"""Checked rows on disk, each with the images or recordings that it names or holds."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from launcher.data.arrays import DiskArray, Ints
from launcher.errors import Problem, RequestError, RunError


class Attachment(NamedTuple):
    """An image or a recording, not decoded."""

    path: str | None
    """Absolute. None if the row itself holds the bytes."""
    data: bytes = b""
    stamp: str = ""
    """Of the file, just before it was read."""

    @property
    def name(self) -> str:
        return self.path or f"the file of {len(self.data):,} bytes in the row"


@dataclass
class RowRecord:
    where: str
    values: dict[str, Any]
    """JSON, once the record is measured. `input_ids` or `labels` holds its tokens."""
    attachments: list[Attachment] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    """What was changed or left out, each with any advice."""
    is_dropped: bool = False

    def error(self, cause: str, fix: str) -> RequestError:
        return RequestError(Problem(self.where, cause, fix))

    @property
    def length(self) -> int:
        tokens = self.values.get("input_ids", self.values.get("labels"))
        return len(tokens) if isinstance(tokens, list) else 1


def stamp_of(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (there may be millions)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns};"


def write_records(folder: Path, records: Iterable[RowRecord]) -> dict[str, Any]:
    """Stream `records` into `folder`, and return the facts that `Records` takes."""
    content, stamps = xxhash.xxh3_128(), xxhash.xxh3_128()
    with ExitStack() as stack:
        names = ("records", "offsets", "lengths", "digests", "bytes", "paths")
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        files["offsets"].write(bytes(8))
        attachments = 0
        extremes: dict[str, tuple[Any, int]] = {}

        def kept(records: Iterable[RowRecord]) -> Iterator[RowRecord]:
            """A dropped row's files are stamped too, since the row may fit once one of them has changed."""
            for record in records:
                for path, _, stamp in record.attachments:
                    if path is not None:
                        files["paths"].write(json.dumps(path).encode() + b"\n")
                        stamps.update(stamp.encode())
                if not record.is_dropped:
                    yield record

        for index, record in enumerate(kept(records)):
            values, places = json.dumps(record.values, separators=(",", ":")), []
            own = xxhash.xxh3_64(values.encode())
            for path, data, _ in record.attachments:
                checksum = xxhash.xxh3_64_hexdigest(data)
                own.update(checksum.encode())
                places.append([path, files["bytes"].tell(), len(data), checksum])
                if path is None:
                    files["bytes"].write(data)
            attachments += len(places)
            content.update(own.digest())
            files["digests"].write(own.digest())
            for name, rank in _ranks(record).items():
                extremes[name] = min(extremes.get(name, (rank, index)), (rank, index))
            files["records"].write(f"[{json.dumps(record.where)},{values},{json.dumps(places)}]".encode())
            files["offsets"].write(files["records"].tell().to_bytes(8, "little"))
            files["lengths"].write(record.length.to_bytes(4, "little"))
    facts = {"fingerprint": content.hexdigest(), "stamps": stamps.hexdigest()}
    return facts | {"attachments": attachments, "extremes": {name: index for name, (_, index) in extremes.items()}}


def _ranks(record: RowRecord) -> dict[str, Any]:
    """The least of each is a record that the model is tried on before launch. It is traced on the `example`."""
    labels = record.values.get("labels")
    return {
        "example": (not record.attachments, record.length),
        "shortest": record.length,
        "longest": -record.length,
        "most labels": -len(labels) if isinstance(labels, list) else 0,
    }


class Records:
    """Several threads may read at once."""

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self._folder, self.facts = folder, facts
        self._count = (folder / "lengths").stat().st_size // 4

    def __len__(self) -> int:
        return self._count

    def lengths(self) -> Ints:
        return DiskArray.of_file(self._folder / "lengths", "<i4").read(0, len(self))

    def digests(self) -> Ints:
        return DiskArray.of_file(self._folder / "digests", "<i8").read(0, len(self))

    def paths(self) -> Iterator[str]:
        with (self._folder / "paths").open("rb") as file:
            yield from map(json.loads, file)

    def stamps_now(self) -> str:
        """Differs from `facts["stamps"]` if an attached file was written to, or has gone."""
        stamps = xxhash.xxh3_128()
        for path in self.paths():
            stamps.update(stamp_of(path).encode())
        return stamps.hexdigest()

    def read(self, index: int) -> RowRecord:
        edges = self._read("offsets", 8 * index, 16)
        start, stop = int.from_bytes(edges[:8], "little"), int.from_bytes(edges[8:], "little")
        where, values, places = json.loads(self._read("records", start, stop - start))
        return RowRecord(where, values, [self._attachment(where, *place) for place in places])

    def _attachment(self, where: str, path: str | None, offset: int, size: int, checksum: str) -> Attachment:
        try:
            data = self._read("bytes", offset, size) if path is None else Path(path).read_bytes()
        except OSError as error:
            raise RunError(f"{where}: {path} can no longer be read: {error.strerror}") from error
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise RunError(f"{where}: {path or self._folder} was changed while it was in use; restore it, and resume")
        return Attachment(path, data)

    def _read(self, name: str, offset: int, size: int) -> bytes:
        try:
            with (self._folder / name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise RunError(f"{self._folder / name} can no longer be read: {error.strerror}") from error
