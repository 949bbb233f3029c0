"""The names of LoRA's tensors: in the model, and in peft's files."""

from collections.abc import Sequence
from typing import NamedTuple

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
BASE_LAYER = ".base_layer"


class AdapterKind(NamedTuple):
    """What follows a target's name in the names of the adapter's two matrices, and in that of the adapted weight."""

    down: str
    up: str
    weight: str


OF_LINEAR = AdapterKind(".lora_A.default.weight", ".lora_B.default.weight", ".weight")
OF_EMBEDDING = AdapterKind(".lora_embedding_A.default", ".lora_embedding_B.default", ".weight")
STACKED = AdapterKind("_stacked_lora_A", "_stacked_lora_B", "")
"""The target is not a module but one weight of stacked experts."""
KINDS = (OF_LINEAR, OF_EMBEDDING, STACKED)


def plain_name(name: str) -> str:
    """A tensor's name in the model without adapters."""
    return name.replace(f"{BASE_LAYER}.", ".")


def target_of(name: str) -> tuple[str, AdapterKind] | None:
    """What the tensor adapts, or None if it is no part of an adapter."""
    for kind in KINDS:
        for suffix in (kind.down, kind.up):
            if name.endswith(suffix):
                return name.removesuffix(suffix), kind
    return None


def partner_of(name: str) -> str | None:
    """The adapter's other matrix."""
    if (found := target_of(name)) is None:
        return None
    target, kind = found
    return target + (kind.up if name.endswith(kind.down) else kind.down)


def is_adapter(name: str) -> bool:
    return target_of(name) is not None


def peft_name(name: str, stacked: Sequence[str]) -> str:
    """A tensor's name in peft's file. `stacked` are the experts' adapted weights, in the model's order.

    peft wraps the experts' module once for each adapted weight, the first one innermost.
    """
    module, _, own = name.rpartition(".")
    wrapped = [weight for weight in stacked if weight.rpartition(".")[0] == module]
    if not wrapped:
        return PEFT_PREFIX + (name.replace(".default", "") if is_adapter(name) else name)
    found = target_of(name)
    if found is None:
        return f"{PEFT_PREFIX}{module}{BASE_LAYER * len(wrapped)}.{own}"
    depth = wrapped[::-1].index(found[0])
    side = OF_LINEAR.down if name.endswith(STACKED.down) else OF_LINEAR.up
    return PEFT_PREFIX + module + BASE_LAYER * depth + side.replace(".default", "")
