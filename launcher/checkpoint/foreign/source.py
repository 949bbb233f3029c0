"""What the reader of each foreign format returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.checkpoint.blobs import damaged
from launcher.checkpoint.dtypes import TORCH_NAME
from launcher.checkpoint.lazy import LazyTensor, Part
from launcher.checkpoint.manifest import Key
from launcher.checkpoint.tiling import tiling_fault
from launcher.errors import Problem, RequestError


@dataclass
class ForeignCheckpoint:
    kind: str
    tensors: dict[Key, LazyTensor]
    counters: dict[str, Any] = field(default_factory=lambda: {"step": 0})
    aliases: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    """The config.json of a Hugging Face folder."""


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """A foreign file can hold anything, so whatever goes wrong in making sense of it is reported as its fault."""
    try:
        yield
    except (RequestError, OSError):
        raise
    except Exception as error:
        raise damaged(path, f"it does not hold what its format prescribes ({type(error).__name__}: {error})") from error


def assemble(index: Path, name: str, shape: Sequence[int], dtype: str, parts: Iterable[Part]) -> LazyTensor:
    """A tensor from parts that must tile it."""
    tensor = LazyTensor(dtype, tuple(shape), tuple(parts))
    if fault := tiling_fault(shape, [part.box for part in tensor.parts]):
        raise damaged(index, f"for {name}, {fault}")
    if any(part.dtypes[-1] != dtype for part in tensor.parts):
        raise damaged(index, f"the shards of {name} are not all {dtype}")
    return tensor


def whole_number(value: LazyTensor | float) -> int:
    """A step counter, which optimizers keep as a number or as a tensor."""
    if not isinstance(value, LazyTensor):
        return int(value)
    for part in value.parts:
        part.blob.verify()
    return int(value.read().view(TORCH_NAME[value.dtype]).item())


def common_step(index: Path, steps: Iterable[LazyTensor | float]) -> int:
    """The one optimizer step of all parameters. With different ones, Adam's bias correction could not go on."""
    found = sorted({whole_number(step) for step in steps})
    if len(found) > 1:
        cause = f"its parameters are at different optimizer steps, from {found[0]} to {found[-1]}"
        raise RequestError(Problem(str(index), cause, "pass --weights-only"))
    return found[0] if found else 0
