"""A LoRA run's weights: its adapters as peft stores them, or merged into the layers that they adapt."""

import json
from pathlib import Path
from typing import Any

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import Blob
from launcher.checkpoint.describe import listed
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.safetensors_file import lay_out
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.config.schema.model import LoraConfig
from launcher.errors import Problem, RequestError
from launcher.models.lora import DOWN, UP, is_adapter, lora_alpha
from launcher.shards import Box

_SLAB_ELEMENTS = 2**18


def export_adapter(source: Checkpoint, folder: Path, dtype: str | None, stream: Stream) -> None:
    targets = _targets(source)
    if not targets:
        raise RequestError(Problem("--format", f"{source.path} has no LoRA adapters", "use --format hf"))
    cuts, model, lora = source.metadata.cuts["tensors"], source.metadata.config["model"], _lora(source)
    if others := [name for name, cut in cuts.items() if not (is_adapter(name) or cut.keys() & {"frozen", "buffer"})]:
        cause = f"an adapter would lose the other weights that the run trained: {listed(others, 3)}"
        raise RequestError(Problem("--format", cause, "use --format hf, which merges the adapters"))
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": tensor.cast(dtype or tensor.dtype)
        for name, tensor in source.weights.items()
        if is_adapter(name)
    }
    layout = lay_out({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()})
    stream.write_files([(folder / "adapter_model.safetensors", layout)], lambda _, name: tensors[name])
    settings = {
        "peft_type": "LORA",
        "task_type": None if model["_target_"] else "CAUSAL_LM",
        "base_model_name_or_path": model["path"],
        "revision": model.get("revision"),
        "r": lora.r,
        "lora_alpha": lora_alpha(lora),
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "fan_in_fan_out": bool(cuts[targets[0] + UP].get("in_by_out")),
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def merged_weights(
    source: Checkpoint, plain: dict[str, LazyTensor], scratch: Path, stream: Stream
) -> dict[str, LazyTensor]:
    """The `plain` weights with the source's adapters added. The merged ones lie in the file `scratch`."""
    weights = dict(plain)

    def values(name: str, tensor: LazyTensor) -> Any:
        return dtypes.to_torch(stream.read(name, tensor), tensor.dtype).float()

    for target in _targets(source):
        name, lora = f"{target}.weight", _lora(source)
        left, right = (values(target, source.weights[target + side]) for side in (UP, DOWN))
        if source.metadata.cuts["tensors"][target + UP].get("in_by_out"):
            left, right = right.T, left.T
        with scratch.open("ab") as file:
            start, base = file.tell(), weights[name]
            for box in slabs(Box.whole(base.shape), _SLAB_ELEMENTS):
                change = left[box.slices[0]] @ right[:, box.slices[1]] * (lora_alpha(lora) / lora.r)
                file.write((values(name, base.window(box)) + change).numpy().tobytes())
            weights[name] = LazyTensor.stored(Blob(scratch, start, file.tell() - start), "F32", base.shape)
    return weights


def _targets(source: Checkpoint) -> list[str]:
    return [name.removesuffix(UP) for name in source.weights if name.endswith(UP)] if _lora(source).r else []


def _lora(source: Checkpoint) -> LoraConfig:
    return LoraConfig(**source.metadata.config.get("model", {}).get("lora", {}))
