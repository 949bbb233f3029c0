"""Rectangular parts of a tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod


@dataclass(frozen=True, order=True)
class Box:
    """`size` elements along each dim, from `offset`."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.size)

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(start + length for start, length in zip(self.offset, self.size, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offset, self.end))

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both boxes, or None if there are none."""
        offset = tuple(map(max, self.offset, other.offset))
        size = tuple(min(a, b) - start for a, b, start in zip(self.end, other.end, offset, strict=True))
        return Box(offset, size) if all(length > 0 for length in size) else None

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.size)

    def moved(self, by: Sequence[int]) -> "Box":
        return Box(tuple(a + b for a, b in zip(self.offset, by, strict=True)), self.size)

    def along(self, dim: int, span: range) -> "Box":
        """This box with its extent along `dim` replaced by `span`."""
        return Box(
            (*self.offset[:dim], span.start, *self.offset[dim + 1 :]),
            (*self.size[:dim], len(span), *self.size[dim + 1 :]),
        )


def even_ranges(length: int, parts: int) -> list[range]:
    """`range(length)` in `parts` runs whose lengths differ by at most one, the longer ones first."""
    short, extra = divmod(length, parts)
    edges = accumulate((short + (part < extra) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def flat_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes that hold elements `start` to `stop - 1` of a row-major tensor, in that order."""
    if not shape and start < stop:
        yield Box((), ())
        return
    while start < stop:
        row, column = divmod(start, prod(shape[1:]))
        width = prod(shape[1:])
        if column == 0 and stop - start >= width:
            rows = (stop - start) // width
            yield Box.whole(shape).along(0, range(row, row + rows))
            start += rows * width
        else:
            end = min(width, column + stop - start)
            yield from (Box((row, *box.offset), (1, *box.size)) for box in flat_boxes(shape[1:], column, end))
            start += end - column
