"""Which rows of a table each rank holds: an equal run, among all the ranks of the table's pipeline stage."""

from __future__ import annotations

from collections.abc import Mapping

from launcher import Shard
from launcher.toolkit import Degrees, ModelPlan, RankLayout, even_ranges

STYLE = "table"
BUCKET_ROWS = 16
"""In a table of any ids, an id's hash picks a bucket of so many rows, which one rank holds."""
BY_ROW = {"ids": "int64", "status": "uint8", "shows": "float32", "clicks": "float32", "last_seen": "int64"}
"""The buffers of such a table that have an entry for each row, with their types."""
CLOCK = "clock"
"""Its count of steps, which every rank has."""
FREE, WAITING, ADMITTED = 0, 1, 2
"""The values of `status`."""
_AXES = ("dp", "sharding", "sep", "mp")


def table_names(plan: ModelPlan) -> list[str]:
    """The modules that are tables."""
    weights = (name for name, cut in plan.tensors.items() if cut.get("apart") and not cut.get("buffer"))
    return [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]


def takes_any_ids(plan: ModelPlan, table: str) -> bool:
    return f"{table}.ids" in plan.shapes


def holder_count(degrees: Degrees) -> int:
    return degrees.size(*_AXES)


def holder_index(degrees: Degrees, at: Mapping[str, int]) -> int:
    index = 0
    for axis in _AXES:
        index = index * degrees.size(axis) + at[axis]
    return index


def row_ranges(plan: ModelPlan, table: str, degrees: Degrees) -> list[range]:
    """The rows of each holder."""
    rows, unit = plan.shapes[f"{table}.weight"][0], BUCKET_ROWS if takes_any_ids(plan, table) else 1
    units = even_ranges(-(-rows // unit), holder_count(degrees))
    return [range(min(span.start * unit, rows), min(span.stop * unit, rows)) for span in units]


def cut_rows(shard: Shard, layout: RankLayout) -> Shard:
    """It starts from the whole tensor again, since earlier plugins took the ranks for copies of each other."""
    table, _, attribute = shard.name.rpartition(".")
    whole, index = Shard.whole(shard.name, shard.shape), holder_index(layout.degrees, layout.at)
    if attribute == CLOCK:
        return whole.replicated(index == 0)
    return whole.select(0, [row_ranges(layout.plan, table, layout.degrees)[index]])


def slot_shapes(optimizer: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The optimizer's state for a table. Adam's `updates` counts its steps."""
    if optimizer == "adam":
        return {"exp_avg": shape, "exp_avg_sq": shape, "updates": ()}
    return {"row_squares": shape[:1]} if optimizer == "adagrad" else {}
