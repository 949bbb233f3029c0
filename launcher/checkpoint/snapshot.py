"""Host memory for a copy of the chunks that a rank writes, so that training can go on meanwhile."""

from collections.abc import Mapping

import torch
from torch import Tensor

from launcher.checkpoint.manifest import Chunk

_BLOCK_BYTES = 1 << 30
_ALIGNMENT = 64


def allocate_snapshot(views: Mapping[Chunk, Tensor]) -> dict[Chunk, Tensor]:
    """torch rounds pinned memory up to a power of two, so the chunks share blocks of such sizes."""
    is_pinned = any(not view.is_cpu for view in views.values())
    sizes = {chunk: -(-chunk.nbytes // _ALIGNMENT) * _ALIGNMENT for chunk in views}
    left, block, snapshot = sum(sizes.values()), torch.empty(0, dtype=torch.uint8), {}
    for chunk, size in sorted(sizes.items(), key=lambda item: -item[1]):
        if len(block) < size:
            left_rounded_down = 1 << (left.bit_length() - 1)
            size_rounded_up = 1 << (size - 1).bit_length()
            nbytes = max(min(_BLOCK_BYTES, left_rounded_down), size_rounded_up)
            block = torch.empty(nbytes, dtype=torch.uint8, pin_memory=is_pinned)
        snapshot[chunk] = block[: chunk.nbytes].view(views[chunk].dtype).view(chunk.box.size)
        block, left = block[size:], left - size
    return snapshot
