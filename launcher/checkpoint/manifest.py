"""manifest.json: what a checkpoint holds, and where. docs/checkpoints.md specifies the format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoint.blobs import Blob, DamageError, checksum, damaged, file_in, reading, row_major
from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.safetensors_file import FileLayout, lay_out
from launcher.checkpoint.tiling import slabs, tiling_fault
from launcher.errors import Problem, RequestError, collect
from launcher.shards import Box
from launcher.topology import Degrees

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
WEIGHT = "weight"
_CHUNK_BYTES = 64 << 20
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
        return f"{self.key.slot}/{self.key.name}@{','.join(map(str, self.box.offset))}"

    @property
    def nbytes(self) -> int:
        return self.box.numel * ITEMSIZE[self.dtype]


Shapes = Mapping[Key, tuple[str, tuple[int, ...]]]
"""The dtype and unsplit shape of each tensor."""


def chunks_of(key: Key, dtype: str, box: Box) -> Iterator[Chunk]:
    return (Chunk(key, dtype, slab) for slab in slabs(box, _CHUNK_BYTES // ITEMSIZE[dtype]))


class ShardFile:
    """A file with chunks that one rank writes. Frozen weights have their own, so that checkpoints can share it."""

    def __init__(self, rank: int, chunks: Iterable[Chunk], is_frozen: bool = False) -> None:
        self.name = f"rank_{rank}_frozen.safetensors" if is_frozen else f"rank_{rank}.safetensors"
        self.is_frozen = is_frozen
        self.chunks = {chunk.label: chunk for chunk in chunks}
        self.layout: FileLayout = lay_out({label: (c.dtype, c.box.size) for label, c in self.chunks.items()})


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


def write_manifest(
    folder: Path, metadata: Metadata, shapes: Shapes, files: Iterable[tuple[ShardFile, Mapping[str, str]]]
) -> None:
    """`files` come with the checksum of each chunk, by its label."""
    tensors = {key: {**key._asdict(), "dtype": dtype, "shape": shape} for key, (dtype, shape) in shapes.items()}
    chunks: dict[Key, list[dict[str, Any]]] = {key: [] for key in shapes}
    records = {}
    for file, checksums in files:
        header = file.layout.header
        records[file.name] = {"bytes": file.layout.nbytes, "header_bytes": len(header), "header_xxh3": checksum(header)}
        for label, chunk in file.chunks.items():
            where = {"file": file.name, "key": label, "start": file.layout.starts[label]}
            chunks[chunk.key].append({**vars(chunk.box), **where, "xxh3": checksums[label]})
    entries = [tensors[key] | {"chunks": chunks[key]} for key in sorted(shapes)]
    # A user's config may hold a value that JSON lacks, which must not cost the checkpoint.
    head = {"format_version": FORMAT_VERSION, **json.loads(json.dumps(vars(metadata), default=str)), "files": records}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}," for name, value in head.items()]
    lines += ['"tensors": [', ",\n".join(map(json.dumps, entries)), "],"]
    lines += [f'"xxh3": "{_seal(head | {"tensors": entries})}"']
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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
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
    paths = {name: file_in(path.parent, name, path) for name in document["files"]}
    sizes = {paths[name]: file["bytes"] for name, file in document["files"].items()}
    headers = [Blob(paths[name], 0, f["header_bytes"], f["header_xxh3"]) for name, f in document["files"].items()]
    tensors = {}
    for entry in document["tensors"]:
        key, dtype, shape = Key(entry["slot"], entry["name"]), entry["dtype"], _naturals(entry["shape"])
        parts = []
        for chunk in entry["chunks"]:
            box = Box(_naturals(chunk["offset"]), _naturals(chunk["size"]))
            file = paths.get(chunk["file"]) or file_in(path.parent, chunk["file"], path)
            blob = Blob(file, chunk["start"], box.numel * ITEMSIZE[dtype], chunk["xxh3"])
            if not 0 <= blob.start <= sizes.get(file, 0) - blob.nbytes:
                raise damaged(path, f"a chunk of {key} is not inside a listed file")
            parts.append(Part(box, blob, 0, row_major(box.size, ITEMSIZE[dtype]), (dtype,)))
        if fault := tiling_fault(shape, [part.box for part in parts]):
            raise damaged(path, f"for {key}, {fault}")
        tensors[key] = LazyTensor(dtype, shape, tuple(parts))
    return Checkpoint(path.parent, document["format_version"], metadata, tensors, sizes, tuple(headers))


def _naturals(values: list[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError(f"{values} should be whole numbers")
    return tuple(values)
