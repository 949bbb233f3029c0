"""Cut a box into pieces of bounded size, and check that boxes cover a tensor exactly once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from launcher.shards import Box


def slabs(box: Box, most: int) -> Iterator[Box]:
    """The box in row-major order, as boxes of at most `most` elements."""
    if box.numel <= most:
        if box.numel:
            yield box
        return
    dim = next(dim for dim, length in enumerate(box.size) if length > 1)
    rows = max(1, most // (box.numel // box.size[dim]))
    for start in range(box.offset[dim], box.end[dim], rows):
        yield from slabs(box.along(dim, range(start, min(start + rows, box.end[dim]))), most)


def tiling_fault(shape: Sequence[int], boxes: Sequence[Box]) -> str | None:
    """What keeps the boxes from holding each element exactly once, or None."""
    whole = Box.whole(shape)
    for box in boxes:
        if len(box.offset) != len(shape) or len(box.size) != len(shape) or box.intersect(whole) != box:
            return f"the box of size {list(box.size)} at {list(box.offset)} is not inside the shape {list(shape)}"
    surplus = sum(box.numel for box in boxes) - whole.numel
    if surplus > 0:
        return f"the boxes overlap in {surplus} elements"
    if surplus < 0:
        return f"the boxes leave a gap of {-surplus} elements"
    if not boxes:
        return None
    # An overlap and a gap of equal size would pass so far, and comparing all pairs of boxes takes quadratic time.
    # So mark each box's corners with +1 and -1, as in a difference array: the prefix sums of the marks count the boxes
    # that hold an element. That count is 1 everywhere exactly when the marks equal those of the whole tensor.
    cut = [dim for dim, length in enumerate(shape) if any(box.size[dim] != length for box in boxes)]
    corners: Counter[tuple[int, ...]] = Counter()
    signs = [prod(choice) for choice in product((1, -1), repeat=len(cut))]
    for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
        edges = [(box.offset[dim], box.offset[dim] + box.size[dim]) for dim in cut]
        for corner, sign in zip(product(*edges), signs, strict=True):
            corners[corner] += weight * sign
    return "the boxes overlap in one place and leave a gap in another" if any(corners.values()) else None
