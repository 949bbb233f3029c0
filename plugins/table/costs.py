"""What a rank holds of the tables, and what it sends. Traffic is counted as if no id came twice, which is the most."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from launcher.toolkit import FP32, Case, Costs, RankLoad, Transfer

from .cuts import BY_ROW, holder_count, row_ranges, slot_shapes, table_names, takes_any_ids
from .settings import TableSettings

_ID_BYTES, _HEADER_BYTES = 8, 16
# A header, the ids, and then rows or gradients.
_CALLS = 3


class _TableLoad(NamedTuple):
    rows: int
    """Those of the rank that holds the most."""
    width: int
    any_ids: bool
    is_trained: bool
    lookups: list[float]
    """The distinct ids of each lookup of a microbatch."""
    touched: float
    """The distinct ids of a rank's step."""

    @property
    def pushed_bytes(self) -> int:
        """For one id: itself, its gradient, and its counts of shows and clicks."""
        return _ID_BYTES + FP32 * (self.width + (2 if self.any_ids else 0))


class TableCosts(Costs):
    def __init__(self, case: Case, settings: TableSettings) -> None:
        super().__init__(case)
        self._settings = settings

    def custody_bytes(self, load: RankLoad) -> tuple[float, float]:
        if self._settings.host and self.case.on_gpu:
            return 0, 0
        weights = slots = 0
        for table in self._tables(load):
            weights += table.rows * table.width * FP32
            if table.any_ids:
                weights += table.rows * sum(np.dtype(dtype).itemsize for dtype in BY_ROW.values())
            if table.is_trained:
                shapes = slot_shapes(self._settings.optimizer, (table.rows, table.width))
                slots += FP32 * sum(prod(shape) for shape in shapes.values() if shape)
        return weights, slots

    def buffer_bytes(self, load: RankLoad) -> float:
        """Each microbatch's gradients wait for the end of the step, and are then summed, sent and summed again."""
        microbatches = self.case.layout.microbatches
        trained = (table for table in self._tables(load) if table.is_trained)
        return sum((microbatches * sum(table.lookups) + 2 * table.touched) * table.pushed_bytes for table in trained)

    def transfers(self, load: RankLoad) -> Iterator[Transfer]:
        ranks = holder_count(self.case.degrees)
        headers, leaving = _HEADER_BYTES * (ranks - 1), 1 - 1 / ranks
        for table in self._tables(load):
            for ids in table.lookups:
                sent = ids * (_ID_BYTES + table.width * self.case.itemsize)
                yield Transfer("world", _CALLS, headers + leaving * sent, True)
            if table.is_trained:
                yield Transfer("world", _CALLS, headers + leaving * table.touched * table.pushed_bytes, False)

    def _tables(self, load: RankLoad) -> Iterator[_TableLoad]:
        case, layout, blueprint = self.case, self.case.layout, self.case.model.blueprint
        # The trace ran one row, which for text is a short one.
        samples = case.config.train.micro_batch * case.model.objective.rows_per_example
        scale = samples * case.model.tokens / (blueprint.tokens_in_trace or 1) / case.degrees.size(*layout.tokens.axes)
        for table in table_names(layout.plan):
            cut, (rows, width) = layout.plan.tensors[f"{table}.weight"], layout.plan.shapes[f"{table}.weight"]
            if any(layout.rank_of_place[place] != load.index for place in cut.get("place", ())):
                continue
            any_ids = takes_any_ids(layout.plan, table)
            most = float("inf") if any_ids else rows
            inputs = (call.input for call in blueprint.trace.calls.get(table, ()))
            lookups = [min(most, scale * ids.numel()) for ids in inputs if ids is not None]
            held, touched = row_ranges(layout.plan, table, case.degrees), min(most, layout.microbatches * sum(lookups))
            yield _TableLoad(max(map(len, held)), width, any_ids, not cut.get("frozen"), lookups, touched)
