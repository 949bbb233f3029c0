"""Tokenised documents on disk, end to end. A corpus knows nothing of `seq_len`, so a sweep over that shares it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from launcher.data.arrays import DiskArray, Extent, Floats, Ints
from launcher.data.dataset import IGNORED, NO_COLUMNS, Chat, Tokens

CorpusShape = Literal["rows", "documents", "stream"]
"""Rows stay whole, or are truncated. Documents go on in the next sample. A stream is cut wherever a sample is full."""

NEVER = np.iinfo(np.int32).max


class EncodedRow(NamedTuple):
    """A row, or the next stretch of a document. With no tokens, it stands for a row that is skipped."""

    input_ids: Ints
    labels: Ints | None = None
    ends: bool = True
    columns: Mapping[str, Floats] = NO_COLUMNS

    @classmethod
    def of(cls, row: Tokens) -> "EncodedRow":
        return cls(row.input_ids, row.labels, columns=row.columns)

    def tokens(self) -> Tokens:
        return Tokens(self.input_ids, self.input_ids if self.labels is None else self.labels, self.columns)


class Corpus:
    """A folder that `write_corpus` filled, or one that indexes token files where they lie."""

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder = folder
        self.shape: CorpusShape = facts["shape"]
        self.fingerprint: str = facts["fingerprint"]
        self.skipped: int = facts.get("skipped", 0)
        self.files: int = facts.get("files", 0)
        self.chat = Chat(**facts["chat"]) if facts.get("chat") else None
        self.notes: list[str] = facts.get("notes", [])
        """What was dropped, changed or left out on the way here."""
        self.offsets = DiskArray.of_file(folder / "offsets", "<i8")
        """Where each document starts, and where the last one ends."""
        if "extents" in facts:
            self.tokens = DiskArray([Extent(*extent) for extent in facts["extents"]], watched=True)
        else:
            self.tokens = DiskArray.of_file(folder / "tokens", facts["dtype"])
        labelled = facts.get("labelled", False)
        self._labels = DiskArray.of_file(folder / "labels", "<i4") if labelled else None
        self.first_targets = DiskArray.of_file(folder / "first_targets", "<i4") if labelled else None
        """Where in each row the first predicted token is, or `NEVER`."""
        self._columns = [
            (name, per_token, DiskArray.of_file(folder / f"column{number}", "<u4"))
            for number, (name, per_token) in enumerate(facts.get("columns", []))
        ]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def offset_blocks(self) -> Iterator[Ints]:
        """The offsets in bounded memory. Each block ends with the first of the next, so `np.diff` misses no row."""
        return (offsets for _, offsets in self.offsets.blocks(overlap=1))

    def bounds(self) -> Iterator[tuple[int, int]]:
        """Where each document starts and ends."""
        for offsets in self.offset_blocks():
            yield from pairwise(offsets.tolist())

    def read(self, start: int, stop: int) -> Tokens:
        input_ids = self.tokens.read(start, stop)
        return Tokens(input_ids, input_ids if self._labels is None else self._labels.read(start, stop))

    def row(self, number: int, most: int = NEVER) -> Tokens:
        """Its first `most` tokens, with the objective's columns."""
        start, stop = self.offsets.read(number, number + 2).tolist()
        stop = min(stop, start + most)
        columns = {
            name: values.read_floats(start, stop) if per_token else values.read_floats(number, number + 1).reshape(())
            for name, per_token, values in self._columns
        }
        return self.read(start, stop)._replace(columns=columns)


def write_corpus(folder: Path, rows: Iterable[EncodedRow], shape: CorpusShape, vocab_size: int) -> dict[str, Any]:
    """Stream `rows` into `folder`, and return the facts that `Corpus` takes."""
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<").str
    labelled = shape == "rows"
    content = hashlib.sha256()
    per_token: dict[str, bool] = {}
    with ExitStack() as stack:
        names = ["tokens", "offsets", "labels", "first_targets"] if labelled else ["tokens", "offsets"]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

        def write(name: str, data: bytes) -> None:
            files[name].write(data)
            content.update(data)

        write("offsets", bytes(8))
        start = end = skipped = 0
        for input_ids, labels, ends, columns in rows:
            end += len(input_ids)
            if end == start:
                if ends:
                    skipped += 1
                continue
            write("tokens", input_ids.astype(dtype).tobytes())
            if labelled:
                labels = input_ids if labels is None else labels
                write("labels", labels.astype("<i4").tobytes())
                write("first_targets", first_target(labels).to_bytes(4, "little"))
            for number, (name, values) in enumerate(columns.items()):
                if name not in per_token:
                    per_token[name] = values.ndim > 0
                    files[f"column{number}"] = stack.enter_context((folder / f"column{number}").open("wb"))
                    content.update(f"{name}:{values.ndim}".encode())
                write(f"column{number}", values.astype("<f4").tobytes())
            if ends:
                write("offsets", end.to_bytes(8, "little"))
                start = end
    facts = {"shape": shape, "dtype": dtype, "labelled": labelled, "skipped": skipped}
    return facts | {"columns": list(per_token.items()), "fingerprint": content.hexdigest()}


def first_target(labels: Ints) -> int:
    """Nothing comes before the first token, so its label is never predicted."""
    targets = np.flatnonzero(labels[1:] != IGNORED)
    return int(targets[0]) + 1 if len(targets) else NEVER
