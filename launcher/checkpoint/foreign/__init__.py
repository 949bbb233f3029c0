"""Other systems' checkpoints, read as lazy tensors."""

from pathlib import Path

from launcher.checkpoint.blobs import reading
from launcher.checkpoint.foreign import dcp, deepspeed, huggingface, paddle
from launcher.checkpoint.foreign.source import ForeignCheckpoint, interpreting
from launcher.checkpoint.manifest import MANIFEST
from launcher.errors import Problem, RequestError

__all__ = ["ForeignCheckpoint", "read_source"]


def read_source(path: Path, weights_only: bool = False) -> ForeignCheckpoint:
    """Detect the format of a folder or file, and find its tensors."""
    for reader in (dcp, deepspeed, paddle, huggingface):
        if index := reader.detect(path):
            with reading(index), interpreting(index):
                return reader.read(index, weights_only)
    if (path / MANIFEST).is_file():
        raise RequestError(Problem(str(path), "it needs no import", "start from it with checkpoint.resume=PATH"))
    cause = "it is not a checkpoint of a known kind" if path.exists() else "there is no such file or folder"
    fix = (
        "name a Hugging Face folder, a DCP folder (.metadata), a DeepSpeed folder (*_optim_states.pt), "
        "a PaddlePaddle folder (N.metadata), or one file of weights"
    )
    raise RequestError(Problem(str(path), cause, fix))
