"""The private names of transformers' modelling code. Tried on transformers 5.27.1."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.initialization import TORCH_INIT_FUNCTIONS
from transformers.integrations.moe import _grouped_linear
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# transformers reads these two lists when it loads a model in the type.
_KEPT_IN_FP32 = {
    "bfloat16": ("_keep_in_fp32_modules_strict",),
    "float16": ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}
grouped_linear = _grouped_linear


def collect_like(original: Any, stand_in: Any) -> None:
    """Give a stand-in the hooks by which a model collects the hidden states of its layers."""
    for hook in filter(_collects, original._forward_hooks.values()):
        stand_in.register_forward_hook(hook)


def has_other_hooks(module: Any) -> bool:
    """Whether its result goes to a hook that a stand-in does not get."""
    return not all(map(_collects, module._forward_hooks.values()))


def _collects(hook: Any) -> bool:
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def attending_with(config: Any, name: str) -> Any:
    """A context for this config alone. The setter would also overwrite each inner config's value."""
    return _with_item(vars(config), "_attn_implementation_internal", name)


def attention_function(module: Any) -> Callable[..., Any]:
    """What an attention module calls. Its eager function is a global of the file that defines it."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)


def experts_implementation(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def set_experts_implementation(module: Any, name: str) -> None:
    module.config._experts_implementation = name


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


class DefaultGate:
    """Gives experts that transformers has not decorated the gate that `apply_gate` asks them for."""

    def _apply_gate(self: Any, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def apply_post_expert_norm(experts: Any, results: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(results, expert_ids)


def fp32_patterns(model: Any) -> dict[str, list[str]]:
    """For each 16-bit type, the patterns of the tensors that the model's class keeps in fp32 under it."""
    return {
        dtype: [pattern for name in lists for pattern in getattr(model, name, None) or ()]
        for dtype, lists in _KEPT_IN_FP32.items()
    }


def replacing_init_function(name: str, function: Callable[..., Tensor]) -> Any:
    """A context in which models initialise with `function`. transformers keeps its own references to torch's."""
    return _with_item(TORCH_INIT_FUNCTIONS, name, function)


@contextmanager
def _with_item(values: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = values.get(key)
    values[key] = value
    try:
        yield
    finally:
        values[key] = before
