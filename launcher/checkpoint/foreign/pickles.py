"""Read foreign pickles without running them: each allowed name maps to an inert stand-in, and nothing is imported.

Tensors and arrays come out as lazy tensors.
"""

import io
import pickle
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

from launcher.checkpoint.blobs import Blob, damaged, reading, row_major
from launcher.checkpoint.dtypes import BY_NAME, ITEMSIZE
from launcher.checkpoint.foreign.source import interpreting
from launcher.checkpoint.lazy import LazyTensor
from launcher.compat.stdlib import PythonUnpickler
from launcher.errors import Problem, RequestError


class Record:
    """Stands in for any object: it keeps the arguments and the state that the pickle gives it."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _tensor(storage: tuple[Blob, str], start: int, shape: Any, strides: Any, *_: Any) -> LazyTensor:
    blob, dtype = storage
    return LazyTensor.stored(blob, dtype, shape, start * ITEMSIZE[dtype], [n * ITEMSIZE[dtype] for n in strides])


def _typed_tensor(storage: tuple[Blob, str], start: int, shape: Any, strides: Any, *rest: Any) -> LazyTensor:
    return _tensor((storage[0], rest[2]), start, shape, strides)


def _enum_member(enum: Any, name: str) -> Record:
    if enum is not Record:
        raise ValueError("getattr is allowed only to name a member of an enum")
    return Record(name)


_PADDLE = ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
_RECORDS = {
    "argparse": ("Namespace",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
    "_codecs": ("encode",),
    "numpy": ("dtype", "ndarray"),
    "numpy.core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "torch": ("Tensor", "device"),
    "torch.nn.parameter": ("Parameter",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile"),
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
    "paddle.distributed.checkpoint.metadata": _PADDLE,
    "paddle.distributed.flex_checkpoint.dcp.metadata": _PADDLE,
}
_CONTAINERS = (dict, frozenset, list, set, tuple)
_STORAGES = {
    **{"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL"},
    **{"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8"},
}
_ALLOWED: dict[str, Any] = {
    **{f"{module}.{name}": Record for module, names in _RECORDS.items() for name in names},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{name}": dtype for name, dtype in BY_NAME.items()},
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in _CONTAINERS},
    **{f"{module}.getattr": _enum_member for module in ("builtins", "__builtin__")},
    **{f"collections.{kind.__name__}": kind for kind in (Counter, OrderedDict, defaultdict)},
    "torch.Size": tuple,
    "torch.storage.UntypedStorage": "U8",
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
}


def _find_class(path: Path, module: str, name: str) -> Any:
    if (allowed := _ALLOWED.get(f"{module}.{name}")) is None:
        cause = f"its pickle calls {module}.{name}, which is not on the allow-list; nothing in it was run"
        raise RequestError(Problem(str(path), cause, "if you trust the file, save it again without that object"))
    return allowed


def _unpickle(path: Path, file: BinaryIO, storage: Callable[[Any], Any] | None = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _find_class(path, module, name)

        def persistent_load(self, pid: Any) -> Any:
            return storage and storage(pid)

    return Unpickler(file).load()


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file, interpreting(path):
        return _unpickle(path, file)


class _Window(io.RawIOBase):
    """A run of a file's bytes as a file. DCP puts many archives in one."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._at)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def read_torch_file(path: Path, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote, from `start` in the file."""
    with reading(path), path.open("rb") as file, interpreting(path):
        window = _Window(file, start, path.stat().st_size - start if length is None else length)
        if not zipfile.is_zipfile(window):
            raise damaged(path, "the file is cut short, or is not what torch.save writes since torch 1.6")
        archive = zipfile.ZipFile(window)
        entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")

        def storage(pid: Any) -> tuple[Blob, str]:
            info = entries[f"data/{pid[2]}"]
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its tensors are compressed")
            # A zip entry's header has 30 bytes. It ends with the lengths of two fields that lie before the data.
            window.seek(info.header_offset + 26)
            data = start + info.header_offset + 30 + int(np.frombuffer(window.read(4), "<u2").sum())
            return Blob(path, data, info.file_size, crc32=info.CRC or None), pid[1]

        # torch can be told to write no CRCs, which zipfile would take for damage.
        index = entries["data.pkl"]
        index.CRC = index.CRC or None  # type: ignore[assignment]
        return _unpickle(path, io.BytesIO(archive.read(index)), storage)


class _ArrayUnpickler(PythonUnpickler):
    """Steps over strings of bytes and leaves their places instead, so that no array is read into memory."""

    dispatch: ClassVar[dict[int, Any]] = dict(PythonUnpickler.dispatch)
    append: Callable[[Any], None]

    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(file)
        self._path, self._file = path, file

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(self._path, module, name)

    def _skip_bytes(self, width: int) -> None:
        length = int.from_bytes(self._file.read(width), "little")
        self.append(Blob(self._path, self._file.tell(), length))
        self._file.seek(length, io.SEEK_CUR)

    # Frames only batch reads. Without them the file's position is always the pickle's.
    dispatch[pickle.FRAME[0]] = lambda self: self._file.read(8)
    dispatch[pickle.SHORT_BINBYTES[0]] = partial(_skip_bytes, width=1)
    dispatch[pickle.BINBYTES[0]] = partial(_skip_bytes, width=4)
    dispatch[pickle.BINBYTES8[0]] = partial(_skip_bytes, width=8)


def read_arrays(path: Path) -> dict[str, LazyTensor]:
    """The NumPy arrays in a dict that was pickled with protocol 3 or 4."""
    arrays = {}
    with reading(path), path.open("rb") as file, interpreting(path):
        for key, value in _ArrayUnpickler(path, file).load().items():
            array = value[-1] if isinstance(value, tuple) else value
            if isinstance(array, Record):
                _, shape, kind, column_major, blob = array.state
                if kind.state[1] == ">" or not isinstance(blob, Blob):
                    raise ValueError(f"{key} is not a little-endian array under pickle protocol 3 or 4")
                dtype = BY_NAME[np.dtype(str(kind.args[0])).name]
                strides = row_major(shape[::-1], ITEMSIZE[dtype])[::-1] if column_major else None
                arrays[key] = LazyTensor.stored(blob, dtype, shape, strides=strides)
    return arrays
