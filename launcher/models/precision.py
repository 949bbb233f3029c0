"""The tensors that a model's class keeps in fp32 while the rest has 16 bits, such as a router's weight and bias."""

import re
from typing import Any

# Private. transformers reads these two lists when it loads a model in the type.
_LISTS = {
    "bfloat16": ("_keep_in_fp32_modules_strict",),
    "float16": ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}


def fp32_under(model: Any, name: str) -> list[str]:
    """The 16-bit types under which `from_pretrained` would leave the tensor `name` in fp32."""
    return [dtype for dtype, lists in _LISTS.items() if any(_is_listed(model, one, name) for one in lists)]


def _is_listed(model: Any, attribute: str, name: str) -> bool:
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in getattr(model, attribute, None) or ())
