"""Token files that are read where they lie: NumPy's .npy, and Megatron's .bin with its .idx."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.data.arrays import BLOCK, DiskArray, Extent, Ints
from launcher.data.corpus import CorpusShape
from launcher.data.encoders import first_outside
from launcher.data.formats import format_of
from launcher.data.progress import progress
from launcher.errors import Problem, RequestError

# Magic, version, dtype code, sequences, document edges. Then each sequence's length, each one's byte in the .bin,
# and the edges: the sequence at which each document starts, and the count of all. A sequence may be one sentence.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _TokenFile(NamedTuple):
    tokens: Extent
    shape: CorpusShape
    ends: Iterator[Ints]
    """Where its documents end."""


def with_partners(files: Sequence[Path]) -> list[Path]:
    """`files`, and the other half of each Megatron pair."""
    paired = []
    for file in files:
        pair = [file.with_suffix(".bin"), file.with_suffix(".idx")] if format_of(file) == "megatron" else [file]
        for half in pair:
            if not half.is_file():
                fix = "keep Megatron's .bin and .idx together; save a bare array of tokens with numpy.save"
                raise _error(file, f"{half.name} is not beside it", fix)
        paired += pair
    return list(dict.fromkeys(paired))


def index_token_files(folder: Path, files: Sequence[Path], vocab_size: int) -> dict[str, Any]:
    """Check every token, write the offsets of the documents to `folder`, and return the facts that `Corpus` takes."""
    parts = [_npy(file) if format_of(file) == "npy" else _megatron(file) for file in files if file.suffix != ".idx"]
    content, start = hashlib.sha256(), 0
    total = sum(part.tokens.length for part in parts)
    with (folder / "offsets").open("wb") as offsets, progress("Checking tokens", total) as advance:
        offsets.write(bytes(8))
        for part in parts:
            if part.shape != parts[0].shape:
                cause = f"it and {parts[0].tokens.path} are not both rows, or both a flat stream of tokens"
                raise _error(part.tokens.path, cause, "combine them through data.mixture")
            for ends in part.ends:
                data = (start + ends).astype("<i8").tobytes()
                offsets.write(data)
                content.update(data)
            for at, ids in DiskArray([part.tokens]).blocks():
                if (found := first_outside(ids, vocab_size)) is not None:
                    cause = f"token id {ids[found]} at index {at + found} is outside the vocabulary of {vocab_size}"
                    raise _error(part.tokens.path, cause, "tokenise with the model's own tokenizer")
                content.update(ids.astype("<u4").tobytes())
                advance(len(ids))
            start += part.tokens.length
    return {"shape": parts[0].shape, "extents": [part.tokens for part in parts], "fingerprint": content.hexdigest()}


def _npy(file: Path) -> _TokenFile:
    fix = "save integers of shape [tokens] or [rows, length] with numpy.save, uncompressed"
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, OSError) as error:
        raise _error(file, f"not a whole .npy array: {error}", fix) from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.size:
        raise _error(file, f"holds {array.dtype} of shape {list(array.shape)}", fix)
    if not array.flags.c_contiguous:
        raise _error(file, "is stored column by column", "save numpy.ascontiguousarray(tokens)")
    size, width = array.size, array.shape[-1]
    stride = width * BLOCK
    ends = (np.arange(at, min(at + stride, size), width) + width for at in range(0, size, stride))
    tokens = Extent(str(file.resolve()), array.dtype.str, array.offset, size)
    return _TokenFile(tokens, "rows" if array.ndim == 2 else "stream", ends)


def _megatron(file: Path) -> _TokenFile:
    index, fix = file.with_suffix(".idx"), "write the pair again with Megatron's preprocess_data.py"
    with index.open("rb") as stream:
        header = stream.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\xff")
    magic, version, code, count, edge_count = _INDEX_HEADER.unpack(header)
    if magic != _INDEX_MAGIC or version != 1 or code not in _INDEX_DTYPES:
        raise _error(index, "not a version 1 Megatron index of integer tokens", fix)
    if index.stat().st_size < _INDEX_HEADER.size + 12 * count + 8 * edge_count:
        raise _error(index, f"is too short for its {count} sequences", fix)
    width = np.dtype(_INDEX_DTYPES[code]).itemsize
    lengths = DiskArray([Extent(str(index), "<i4", _INDEX_HEADER.size, count)])
    pointers = DiskArray([Extent(str(index), "<i8", _INDEX_HEADER.size + 4 * count, count)])
    edges = DiskArray([Extent(str(index), "<i8", _INDEX_HEADER.size + 12 * count, edge_count)])
    in_order = all((np.diff(block) >= 0).all() for _, block in edges.blocks(overlap=1))
    if not (edge_count and in_order and (edges[0], edges[edge_count - 1]) == (0, count)):
        raise _error(index, "its documents do not cover its sequences in order", fix)
    total = sum(int(block.sum()) for _, block in lengths.blocks())
    if total * width != file.stat().st_size:
        raise _error(file, f"has {file.stat().st_size} bytes where {index.name} describes {total * width}", fix)

    def ends() -> Iterator[Ints]:
        end = last_end = 0
        edge_blocks, waiting = edges.blocks(), np.empty(0, np.int64)
        for at, block in lengths.blocks():
            stops = end + np.cumsum(block)
            if (block < 0).any() or (pointers.read(at, at + len(block)) != (stops - block) * width).any():
                raise _error(index, "its sequences do not lie end to end", fix)
            end, until = stops[-1], at + len(block)
            while not len(waiting) or waiting[-1] < until:
                waiting = np.concatenate([waiting, next(edge_blocks)[1]])
            found = np.unique(stops[waiting[(at < waiting) & (waiting <= until)] - 1 - at])
            yield found[found > last_end]
            waiting, last_end = waiting[waiting > until], found.max(initial=last_end)

    return _TokenFile(Extent(str(file.resolve()), _INDEX_DTYPES[code], 0, total), "stream", ends())


def _error(file: Path | str, cause: str, fix: str) -> RequestError:
    return RequestError(Problem(str(file), cause, fix))
