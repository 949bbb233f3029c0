"""The tensors of a model's folder, as `from_pretrained` would find them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.checkpoint.blobs import Blob, DamageError, checksum, file_in
from launcher.checkpoint.foreign.huggingface import read_file
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.quantised import dequantised
from launcher.checkpoint.tiling import slabs
from launcher.errors import Problem, RequestError
from launcher.models import hub
from launcher.shards import Box

RANDOM_START = "or start from random weights with model.pretrained=false"
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 64, 256


@dataclass(frozen=True)
class PretrainedFolder:
    folder: Path
    config: dict[str, Any]
    """What config.json holds."""
    stored: dict[str, LazyTensor]
    """The tensors as they lie in the files."""
    tensors: dict[str, LazyTensor]
    """The same, dequantised."""
    notes: list[str]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def blobs(self) -> list[Blob]:
        return list(dict.fromkeys(part.blob for tensor in self.stored.values() for part in tensor.parts))

    def fingerprint(self) -> str:
        """Tells this model from another that is later saved in its place, by the first values of some tensors."""
        names = sorted(self.stored)
        samples = [repr(names).encode()]
        for name in names[:: max(1, len(names) // _SAMPLED_TENSORS)]:
            tensor = self.stored[name]
            if box := next(slabs(Box.whole(tensor.shape), _SAMPLED_ELEMENTS), None):
                samples.append(tensor.window(box).read().tobytes())
        return checksum(b"".join(samples))


def read_folder(folder: Path) -> PretrainedFolder:
    if (folder / "adapter_config.json").is_file():
        cause = f"{folder} holds a peft adapter, which from_pretrained would add to the weights"
        fix = "name its base model, and this as model.lora.path; or merge it with peft's merge_and_unload()"
        raise RequestError(Problem("model.path", cause, fix))
    names = hub.weight_files(folder)
    if not names:
        others = sorted({file.name for pattern in hub.WEIGHT_PATTERNS for file in folder.glob(pattern)})
        cause = f"{folder} holds none of {', '.join(hub.WEIGHT_FILES)}" + (f", only {others[0]}" if others else "")
        raise RequestError(Problem("model.path", cause, f"name a model that save_pretrained wrote, {RANDOM_START}"))
    stored: dict[str, LazyTensor] = {}
    for name in names:
        stored |= _read(file_in(folder, name, folder))
    config = hub.stored_config(folder)
    return PretrainedFolder(folder, config, stored, *dequantised(folder, config, stored))


def vocab_size_in(config: dict[str, Any]) -> int | None:
    return (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size")


def _read(file: Path) -> dict[str, LazyTensor]:
    try:
        return read_file(file)
    except DamageError as error:
        cause, fix = f"cannot read the weights: {error.problems[0].cause}", "save or download the model again"
        start = _first_bytes(file)
        if start.startswith(b"version https://git-lfs"):
            cause, fix = "it is a Git LFS pointer, and not the weights", "run `git lfs pull` in that folder"
        elif file.suffix == ".bin" and start.startswith(b"\x80\x02\x8a\x0a"):
            cause = "it is in the format of torch before 1.6, which cannot be read in parts"
            fix = "load it with from_pretrained, save it with save_pretrained, and name the new folder"
        raise RequestError(Problem(str(file), cause, f"{fix}, {RANDOM_START}")) from error


def _first_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(64)
    except OSError:
        return b""
