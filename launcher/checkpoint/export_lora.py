"""A LoRA run's weights, with its adapters merged into the layers that they adapt."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint import dtypes
from launcher.checkpoint.blobs import Blob
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.config.schema.model import LoraConfig
from launcher.errors import Problem, RequestError
from launcher.models.adapter_names import plain_name, target_of
from launcher.models.lora import Targets, lora_scale
from launcher.shards import Box

_SLAB_ELEMENTS = 2**18
_TIE = "tie_word_embeddings"


def merged_weights(
    source: Checkpoint, plain: dict[str, LazyTensor], scratch: Path, stream: Stream
) -> dict[str, LazyTensor]:
    """The `plain` weights with the source's adapters added. The merged ones lie in the file `scratch`."""
    weights, stored = dict(plain), source.weights

    def values(name: str, tensor: LazyTensor) -> Any:
        return dtypes.to_torch(stream.read(name, tensor), tensor.dtype).float()

    for target, kind in targets_in(source).items():
        name, scale = target + kind.weight, lora_scale(lora_of(source))
        left, right = (values(target, stored[target + side]) for side in (kind.up, kind.down))
        if source.metadata.cuts["tensors"][target + kind.up].get("in_by_out"):
            left, right = right.mT, left.mT
        with scratch.open("ab") as file:
            start, base = file.tell(), weights[name]
            for box in slabs(Box.whole(base.shape), _SLAB_ELEMENTS):
                *experts, rows, columns = box.slices
                change = left[(*experts, rows)] @ right[(*experts, slice(None), columns)] * scale
                file.write((values(name, base.window(box)) + change).numpy().tobytes())
            weights[name] = LazyTensor.stored(Blob(scratch, start, file.tell() - start), "F32", base.shape)
    return weights


def broken_ties(source: Checkpoint) -> dict[str, str]:
    """The tied weights that differ once the adapters are merged, each with the name under which it is stored."""
    aliases = source.metadata.aliases
    adapted = {target + kind.weight for target, kind in targets_in(source).items()}
    # A module that the model holds twice has one adapter, and stays one module.
    shared = {target + kind.weight for target, kind in filter(None, map(target_of, aliases))}
    ties = {plain_name(alias): plain_name(name) for alias, name in aliases.items()}
    return {alias: name for alias, name in ties.items() if adapted & {alias, name} and alias not in shared}


def untied(source: Checkpoint) -> Checkpoint:
    """The checkpoint of a model whose config gives the head a weight of its own."""
    metadata, ties = source.metadata, broken_ties(source)
    config = without_tie(metadata.hf_config)
    if config == metadata.hf_config:
        alias, name = next(iter(ties.items()))
        cause = f"the model's code ties {alias} to {name}, and with the adapters merged they would differ"
        raise RequestError(Problem("--format", cause, "use --format peft"))
    aliases = {alias: name for alias, name in metadata.aliases.items() if plain_name(alias) not in ties}
    return replace(source, metadata=replace(metadata, hf_config=config, aliases=aliases))


def without_tie(config: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: False if key == _TIE else value for key, value in config.items()}
    if isinstance(config.get("text_config"), dict):
        values["text_config"] = without_tie(config["text_config"])
    return values


def targets_in(source: Checkpoint) -> Targets:
    """In the model's order."""
    if not lora_of(source).r:
        return {}
    stored = source.weights
    return dict(filter(None, (target_of(name) for name in source.metadata.cuts["tensors"] if name in stored)))


def lora_of(source: Checkpoint) -> LoraConfig:
    return LoraConfig(**source.metadata.config.get("model", {}).get("lora", {}))
