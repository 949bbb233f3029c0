"""Sharing out attention heads, and the slices of a weight that follow them."""

from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

from launcher.shards.box import even_ranges


class Section(TypedDict):
    """A run of `units` equal slices along the cut dim, such as the key heads of a fused weight."""

    units: int
    width: int
    queries: NotRequired[int]
    """For key/value heads: the query heads that they serve, and follow."""


def total_width(sections: list[Section]) -> int:
    """The length of the dim that the sections make up."""
    return sum(section["units"] * section["width"] for section in sections)


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the key/value heads that serve them."""

    queries: range
    group: int
    """Query heads to a key/value head in the whole set."""

    @property
    def keys(self) -> range:
        first = self.queries.start // self.group
        return range(first, self.queries[-1] // self.group + 1 if self.queries else first)

    @property
    def key_of_query(self) -> list[int] | None:
        """The local key/value head of each query head, or None if each serves equally many."""
        index = [query // self.group - self.keys.start for query in self.queries]
        return None if len({index.count(key) for key in index}) <= 1 else index


def partition_heads(queries: int, keys: int, ranks: int) -> list[HeadShare]:
    return [HeadShare(span, queries // keys) for span in even_ranges(queries, ranks)]


def partition_section(section: Section, ranks: int) -> list[range]:
    """Each rank's units. A key/value head is on every rank that has one of its query heads."""
    if "queries" in section:
        return [share.keys for share in partition_heads(section["queries"], section["units"], ranks)]
    return even_ranges(section["units"], ranks)


class SectionShare(NamedTuple):
    spans: list[range]
    """What a rank holds along the cut dim, in order."""
    borrowed: list[range]
    """Those of `spans` that an earlier rank holds too, and owns."""
    overlaps: bool
    """Whether any two ranks hold the same slice."""


def share_of_sections(sections: list[Section], ranks: int, rank: int) -> SectionShare:
    spans, borrowed, overlaps, start = [], [], False, 0
    for section in sections:
        shares, width = partition_section(section, ranks), section["width"]
        overlaps |= sum(map(len, shares)) > section["units"]
        mine = shares[rank]
        owned_from = max(mine.start, shares[rank - 1].stop) if rank else mine.start
        theirs = range(start + mine.start * width, start + owned_from * width)
        own = range(theirs.stop, start + mine.stop * width)
        spans += [span for span in (theirs, own) if span]
        borrowed.append(theirs)
        start += section["units"] * width
    return SectionShare(spans, borrowed, overlaps)
