"""Keeping a pass over a very wide model small."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_TRIM_EVERY_BYTES = 2**25
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


@contextmanager
def trimming_heap() -> Iterator[None]:
    """glibc does not reuse a freed tensor that lies between small live blocks, so each layer would take new pages."""
    made = 0

    def count(module: nn.Module, args: Any, result: Any) -> None:
        nonlocal made
        made += result.nbytes if isinstance(result, Tensor) else 0
        if made > _TRIM_EVERY_BYTES:
            made = 0
            _malloc_trim(0)

    with nn.modules.module.register_module_forward_hook(count):
        yield
