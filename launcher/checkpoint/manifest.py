"""manifest.json: what a checkpoint holds, and where. docs/checkpoints.md specifies the format."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoint.blobs import Blob, DamageError, checksum, damaged, file_in, reading, row_major
from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.safetensors_file import FileLayout, lay_out
from launcher.checkpoint.stored import CHECKSUMS, StoredFile, StoredParts, StoredTiling, label_of
from launcher.checkpoint.tiling import slabs, tiling_fault
from launcher.errors import Problem, RequestError, collect
from launcher.shards import Box
from launcher.topology import Degrees

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
WEIGHT = "weight"
_CHUNK_BYTES = 64 << 20
_NO_CHECKSUM = checksum(b"")
# Checkpoints of the first release lack these.
_LATER_KEYS = ("origin", "chat", "best")


class Key(NamedTuple):
    """`slot` is `weight` for all of the model's state dict, or the optimizer's name for its state (`exp_avg`)."""

    slot: str
    name: str

    def __str__(self) -> str:
        return self.name if self.slot == WEIGHT else f"{self.name} ({self.slot})"


class Chunk(NamedTuple):
    """A box of a tensor that is stored in one piece, under one checksum."""

    key: Key
    dtype: str
    box: Box

    @property
    def label(self) -> str:
        return label_of(*self.key, self.box.offset)

    @property
    def nbytes(self) -> int:
        return self.box.numel * ITEMSIZE[self.dtype]


Shapes = Mapping[Key, tuple[str, tuple[int, ...]]]
"""The dtype and unsplit shape of each tensor."""


def chunks_of(key: Key, dtype: str, box: Box) -> Iterator[Chunk]:
    return (Chunk(key, dtype, slab) for slab in slabs(box, _CHUNK_BYTES // ITEMSIZE[dtype]))


def file_name(rank: int, is_frozen: bool) -> str:
    return f"rank_{rank}_frozen.safetensors" if is_frozen else f"rank_{rank}.safetensors"


class FileRecord(NamedTuple):
    """What the manifest says of a file."""

    bytes: int
    header_bytes: int
    header_xxh3: str


class ShardFile:
    """A file with chunks that one rank writes. Frozen weights have their own, so that checkpoints can share it."""

    def __init__(self, rank: int, chunks: Iterable[Chunk], is_frozen: bool = False) -> None:
        self.name, self.is_frozen = file_name(rank, is_frozen), is_frozen
        self.chunks = {chunk.label: chunk for chunk in chunks}
        self._blank = " ".join([_NO_CHECKSUM] * len(self.chunks))
        tensors = {label: (chunk.dtype, chunk.box.size) for label, chunk in self.chunks.items()}
        self.layout: FileLayout = lay_out(tensors, {CHECKSUMS: self._blank})

    def header(self, checksums: Mapping[str, str]) -> bytes:
        """The layout's, with the checksum of each chunk filled in."""
        filled = " ".join(checksums[label] for label in self.layout.starts)
        return self.layout.header.replace(self._blank.encode(), filled.encode(), 1)

    def record(self, header: bytes) -> FileRecord:
        return FileRecord(self.layout.nbytes, len(header), checksum(header))


class Tile(NamedTuple):
    file: str
    box: Box


@dataclass(frozen=True)
class Index:
    """Which file holds which box of each tensor. Tensors that are cut alike share a tiling."""

    shapes: Shapes
    tiling_of: dict[Key, int]
    tilings: list[tuple[Tile, ...]]


def index_of(shapes: Shapes, files: Iterable[ShardFile]) -> Index:
    tiles = defaultdict(list)
    for file in files:
        for chunk in file.chunks.values():
            tiles[chunk.key].append(Tile(file.name, chunk.box))
    numbers: dict[tuple[Tile, ...], int] = {}
    tiling_of = {key: numbers.setdefault(tuple(tiles[key]), len(numbers)) for key in sorted(shapes)}
    return Index(shapes, tiling_of, list(numbers))


@dataclass(frozen=True)
class Metadata:
    """All that a checkpoint holds beside its tensors."""

    counters: dict[str, Any] = field(default_factory=lambda: {"step": 0})
    degrees: dict[str, int] = field(default_factory=lambda: asdict(Degrees()))
    config: dict[str, Any] = field(default_factory=dict)
    """The run's config. Empty for an import."""
    hf_config: dict[str, Any] = field(default_factory=dict)
    data_fingerprint: str = ""
    tokenizer: str = ""
    """A hub id, an absolute path, or `bytes`."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Tied name -> the name that is stored."""
    cuts: dict[str, Any] = field(default_factory=dict)
    """How each tensor is cut, whatever the degrees."""
    imported_from: str = ""
    fresh: list[str] = field(default_factory=list)
    """Tensors that an import leaves to the model's own initialisation."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The folder or hub commit that the model came from. Empty if none, or in an early checkpoint."""
    chat: dict[str, Any] = field(default_factory=dict)
    """The `template` that conversations went through, and the `stop_token_ids` that were learnt."""
    best: dict[str, Any] = field(default_factory=dict)
    """The run's step with the lowest validation loss so far, as a `Best`. Empty without `checkpoint.keep_best`."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest is sound."""

    path: Path
    format_version: int
    metadata: Metadata
    tensors: dict[Key, LazyTensor]
    file_sizes: dict[Path, int]
    headers: tuple[Blob, ...]
    seal: str
    """The manifest's checksum, which covers every byte of the checkpoint."""

    @property
    def step(self) -> int:
        return self.metadata.counters["step"]

    @property
    def weights(self) -> dict[str, LazyTensor]:
        return {key.name: tensor for key, tensor in self.tensors.items() if key.slot == WEIGHT}

    @property
    def optimizer_slots(self) -> set[str]:
        return {key.slot for key in self.tensors} - {WEIGHT}

    def blobs(self) -> list[Blob]:
        """Every byte of the shard files."""
        return [*self.headers, *(part.blob for tensor in self.tensors.values() for part in tensor.parts)]

    def check_files(self) -> None:
        """Raise DamageError if a file is missing or has the wrong length. Reads none of them."""
        problems: list[Problem] = []
        for path, expected in self.file_sizes.items():
            with collect(problems), reading(path):
                if (size := path.stat().st_size) != expected:
                    raise damaged(path, f"the file has {size} bytes, and {expected} were written")
        if problems:
            raise DamageError(*problems[:10])


def write_manifest(folder: Path, metadata: Metadata, index: Index, files: Mapping[str, FileRecord]) -> None:
    # A user's config may hold a value that JSON lacks, which must not cost the checkpoint.
    head = {"format_version": FORMAT_VERSION, **json.loads(json.dumps(vars(metadata), default=str))}
    head["files"] = {name: record._asdict() for name, record in files.items()}
    lists: dict[str, list[Any]] = {
        "tilings": [[{**vars(tile.box), "file": tile.file} for tile in tiling] for tiling in index.tilings],
        "tensors": [
            {**key._asdict(), "dtype": dtype, "shape": shape, "tiling": index.tiling_of[key]}
            for key, (dtype, shape) in sorted(index.shapes.items())
        ],
    }
    lines = [f"{json.dumps(name)}: {json.dumps(value)}," for name, value in head.items()]
    for name, entries in lists.items():
        lines += [f'"{name}": [', ",\n".join(map(json.dumps, entries)), "],"]
    lines += [f'"xxh3": "{_seal(head | lists)}"']
    (folder / MANIFEST).write_text("\n".join(["{", *lines, "}\n"]), encoding="utf-8")


def read_manifest(folder: Path) -> Checkpoint:
    """Raises DamageError if the manifest is not sound, and a plain RequestError if it is of a newer format."""
    path = folder / MANIFEST
    with reading(path):
        text = path.read_bytes()
    try:
        document = json.loads(text)
        if (version := document["format_version"]) > FORMAT_VERSION:
            cause = f"it is in format {version}, and this version reads formats up to {FORMAT_VERSION}"
            raise RequestError(Problem(str(path), cause, "upgrade parallel-launcher"))
        checkpoint = _parse(path, document)
        if document.pop("xxh3") != _seal(document):
            raise damaged(path, "it does not match its own checksum")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise damaged(path, f"it is not a valid manifest: {cause}") from None
    return checkpoint


def _seal(document: Mapping[str, Any]) -> str:
    return checksum(json.dumps(document, separators=(",", ":")).encode())


def _parse(path: Path, document: dict[str, Any]) -> Checkpoint:
    values: dict[str, Any] = {key: {} for key in _LATER_KEYS} | document
    metadata = Metadata(**{item.name: values[item.name] for item in fields(Metadata)})
    for name, default in vars(Metadata()).items():
        if type(getattr(metadata, name)) is not type(default):
            raise ValueError(f"{name} is not a {type(default).__name__}")
    _naturals([metadata.counters["step"], *vars(Degrees(**metadata.degrees)).values()])
    files = {}
    for name, record in document["files"].items():
        file = file_in(path.parent, name, path)
        nbytes, header_bytes = _naturals([record["bytes"], record["header_bytes"]])
        files[name] = StoredFile(Blob(file, 0, header_bytes, record["header_xxh3"]), nbytes)
    version = document["format_version"]
    tensors = dict((_tensors_of_format_1 if version == 1 else _tensors)(path, document, files))
    sizes = {file.header.path: file.nbytes for file in files.values()}
    headers = tuple(file.header for file in files.values())
    return Checkpoint(path.parent, version, metadata, tensors, sizes, headers, document["xxh3"])


_Files = Mapping[str, StoredFile]


def _tensors(path: Path, document: dict[str, Any], files: _Files) -> Iterator[tuple[Key, LazyTensor]]:
    tilings = [
        StoredTiling([_box_of(tile) for tile in tiles], [_file_of(path, tile, files) for tile in tiles])
        for tiles in document["tilings"]
    ]
    checked = set()
    for entry in document["tensors"]:
        key, dtype, shape = Key(entry["slot"], entry["name"]), entry["dtype"], _naturals(entry["shape"])
        (number,) = _naturals([entry["tiling"]])
        if dtype not in ITEMSIZE:
            raise KeyError(dtype)
        if (shape, number) not in checked:
            _check_tiling(path, key, shape, tilings[number].boxes)
            checked.add((shape, number))
        yield key, LazyTensor(dtype, shape, StoredParts(*key, dtype, tilings[number]))


def _tensors_of_format_1(path: Path, document: dict[str, Any], files: _Files) -> Iterator[tuple[Key, LazyTensor]]:
    """That manifest lists every chunk, with its place in its file and its checksum."""
    for entry in document["tensors"]:
        key, dtype, shape = Key(entry["slot"], entry["name"]), entry["dtype"], _naturals(entry["shape"])
        parts = []
        for chunk in entry["chunks"]:
            box, file = _box_of(chunk), _file_of(path, chunk, files)
            blob = Blob(file.header.path, chunk["start"], box.numel * ITEMSIZE[dtype], chunk["xxh3"])
            if not 0 <= blob.start <= file.nbytes - blob.nbytes:
                raise damaged(path, f"a chunk of {key} is not inside a listed file")
            parts.append(Part(box, blob, 0, row_major(box.size, ITEMSIZE[dtype]), (dtype,)))
        _check_tiling(path, key, shape, [part.box for part in parts])
        yield key, LazyTensor(dtype, shape, tuple(parts))


def _box_of(chunk: Mapping[str, Any]) -> Box:
    return Box(_naturals(chunk["offset"]), _naturals(chunk["size"]))


def _file_of(path: Path, chunk: Mapping[str, Any], files: _Files) -> StoredFile:
    if chunk["file"] not in files:
        raise damaged(path, f"a chunk is in {file_in(path.parent, chunk['file'], path).name}, which it does not list")
    return files[chunk["file"]]


def _check_tiling(path: Path, key: Key, shape: Sequence[int], boxes: Sequence[Box]) -> None:
    if fault := tiling_fault(shape, boxes):
        raise damaged(path, f"for {key}, {fault}")


def _naturals(values: list[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError(f"{values} should be whole numbers")
    return tuple(values)
