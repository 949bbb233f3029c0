"""The tables beside the engine that trains the rest of the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit import ShardedTensor
from launcher.toolkit.runtime import Batch, Engine

from .cuts import table_names, takes_any_ids
from .exchange import TableHolders
from .lookup import TableLookup
from .rows import TableRows
from .settings import TableSettings


def spread_tables(job: Job, settings: TableSettings) -> None:
    tables, lookups = table_names(job.layout.plan), {}
    present: dict[str, Any] = dict(job.model.named_modules())
    for table in tables:
        if table in present and job.layout.shard(f"{table}.weight") is not None:
            module = present[table]
            lookups[table] = TableLookup(job, table, module)
            module.forward = torch.compiler.disable(lookups[table].forward)
            # A model may still ask the weight for its shape, its type or its device. Its values must not pass for real.
            blank = torch.full((), torch.nan, dtype=job.dtype, device=job.groups.device).expand(module.weight.shape)
            del module.weight
            module.weight = blank
    if tables:
        job.make_engine = partial(TableEngine, job.make_engine, lookups, settings)


class TableEngine(Engine):
    def __init__(
        self, make_inner: Callable[[Job], Engine], lookups: dict[str, TableLookup], settings: TableSettings, job: Job
    ) -> None:
        self._inner, self._device = make_inner(job), job.groups.device
        self.optimizer, self.replica_axes = self._inner.optimizer, self._inner.replica_axes
        tables = table_names(job.layout.plan)
        holders = TableHolders(job.groups, tables)
        self._tables = [TableRows(job, table, settings, holders) for table in lookups]
        for lookup, rows in zip(lookups.values(), self._tables, strict=True):
            lookup.rows = rows
        self._trained = [rows for rows in self._tables if rows.is_trained]
        self.trained = [*self._inner.trained, *(rows.shard for rows in self._trained)]
        self._admits = any(takes_any_ids(job.layout.plan, table) for table in tables)

    def step(self, batches: list[Batch], prepare: Callable[[list[Tensor]], bool]) -> None:
        def with_tables(dense: list[Tensor]) -> bool:
            sparse = [rows.sum_gradient() for rows in self._trained]
            is_applied = prepare([*dense, *sparse])
            for rows, grad in zip(self._trained, sparse, strict=True):
                if is_applied:
                    rows.update(grad, self.optimizer.rate_of(rows.shard.name))
                rows.evict()
            return is_applied

        self._inner.step(batches, with_tables)

    def figures(self) -> dict[str, Tensor]:
        if not self._admits:
            return self._inner.figures()
        admitted = turned_away = torch.zeros((), dtype=torch.int64, device=self._device)
        for rows in self._tables:
            if rows.directory:
                admitted = admitted + rows.directory.admitted.to(self._device)
                turned_away = turned_away + rows.directory.turned_away.to(self._device)
        return self._inner.figures() | {"table_ids": admitted, "table_ids_turned_away": turned_away}

    def forward(self, batches: list[Batch]) -> None:
        self._inner.forward(batches)

    def release(self) -> None:
        self._inner.release()

    def state(self) -> list[ShardedTensor]:
        return self._inner.state() + [held for rows in self._tables for held in rows.state()]

    def publish(self) -> None:
        self._inner.publish()
        for rows in self._tables:
            if rows.directory:
                rows.directory.reload()
