"""One rank's rows of one table: it answers lookups, sums the gradients that it is sent, and updates."""

import torch
from torch import Tensor

from launcher import Job, Shard
from launcher.toolkit import ShardedTensor

from .cuts import ADMITTED, holder_index, row_ranges, slot_shapes, takes_any_ids
from .directory import IdDirectory, bucket_starts
from .exchange import IdRoute, TableHolders
from .settings import TableSettings
from .updates import update_rows


class TableRows:
    def __init__(self, job: Job, table: str, settings: TableSettings, holders: TableHolders) -> None:
        self._job, self._table, self._settings, self._holders = job, table, settings, holders
        plan, degrees, self._device = job.layout.plan, job.groups.degrees, job.groups.device
        self._home = torch.device("cpu") if settings.host else self._device
        spans, index = row_ranges(plan, table, degrees), holder_index(degrees, job.groups.at)
        self._rows, self._is_first = spans[index], index == 0
        self._ends = torch.tensor([span.stop for span in spans], device=self._device)

        self.shard = self._shard("weight")
        self.is_trained = self.shard.name not in job.blueprint.frozen
        self._weight = torch.zeros(self.shard.local_shape, device=self._home)
        self._slots = {
            slot: torch.zeros(shape, dtype=torch.float32 if shape else torch.int64, device=self._home)
            for slot, shape in slot_shapes(settings.optimizer, self.shard.local_shape).items()
            if self.is_trained
        }
        self.directory = None
        if takes_any_ids(plan, table):
            self.directory = IdDirectory(self._rows, self.shard.shape[0], settings, job.config.train.seed, self._home)
        self._terms: list[tuple[Tensor, Tensor]] = []

    def fetch(self, ids: Tensor) -> Tensor:
        """The rows of distinct ids, in the compute type. All holders call this together."""
        route = self._route(ids, is_lookup=True)
        wanted = route.there(ids).to(self._home)
        if self.directory is None:
            rows = self._weight.index_select(0, wanted - self._rows.start)
        else:
            places, status = self.directory.find(wanted)
            rows = self._weight.index_select(0, places).where(status[:, None] == ADMITTED, 0)
        return route.back(rows.to(self._device, self._job.dtype))

    def add_term(self, ids: Tensor, values: Tensor) -> None:
        """Keep a lookup's gradient. In a table of any ids, two more columns count each id's shows and clicks."""
        # mp's ranks run the same samples, and each has all of the gradient.
        if self._job.groups.at["mp"] == 0:
            self._terms.append((ids, values))

    def sum_gradient(self) -> Tensor:
        """The step's sparse gradient of this rank's rows, on the device. All holders call this together."""
        width, terms = self.shard.shape[1], self._terms
        self._terms = []
        if not terms:
            nothing = torch.zeros(0, width + (2 if self.directory else 0), device=self._device)
            terms = [(torch.zeros(0, dtype=torch.int64, device=self._device), nothing)]
        ids, values = terms[0] if len(terms) == 1 else _by_id(*map(torch.cat, zip(*terms, strict=True)))
        route = self._route(ids, is_lookup=False)
        ids, values = _by_id(route.there(ids), route.there(values))
        # Padding is looked up too, and how much of it there is depends on the layout. It gets a gradient of zero.
        is_touched = (values[:, :width] != 0).any(dim=1)
        if self.directory is None:
            rows = ids - self._rows.start
        else:
            found = self.directory.count(ids.to(self._home), *values[:, width:].to(self._home).T)
            rows, status = (one.to(self._device) for one in found)
            is_touched &= status == ADMITTED
        touched = is_touched.nonzero()[:, 0]
        rows, order = rows[touched].sort()
        grad = values[:, :width].index_select(0, touched[order])
        return torch.sparse_coo_tensor(rows[None], grad, self._weight.shape, is_coalesced=True, check_invariants=False)

    def update(self, grad: Tensor, lr: float) -> None:
        rows, values = grad.indices()[0].to(self._home), grad.values().to(self._home)
        update_rows(self._settings.optimizer, self._job.config, self._weight, self._slots, rows, values, lr)

    def evict(self) -> None:
        """The next id in a freed row starts from zeros."""
        if self.directory and (freed := self.directory.evict()) is not None:
            for tensor in (self._weight, *self._slots.values()):
                if tensor.ndim:
                    tensor.index_fill_(0, freed, 0)

    def state(self) -> list[ShardedTensor]:
        state = [ShardedTensor("weight", self.shard, self._weight)]
        for key, buffer in self.directory.buffers.items() if self.directory else ():
            state.append(ShardedTensor("buffer", self._shard(key), buffer))
        for slot, tensor in self._slots.items():
            whole = Shard.whole(self.shard.name, self.shard.shape[: tensor.ndim])
            shard = whole.select(0, [self._rows]) if tensor.ndim else whole.replicated(self._is_first)
            state.append(ShardedTensor(slot, shard, tensor))
        return state

    def _shard(self, attribute: str) -> Shard:
        shard = self._job.layout.shard(f"{self._table}.{attribute}")
        assert shard is not None
        return shard

    def _route(self, ids: Tensor, is_lookup: bool) -> IdRoute:
        rows = ids if self.directory is None else bucket_starts(ids, self.shard.shape[0])
        return self._holders.route(self._table, torch.bucketize(rows, self._ends, right=True), is_lookup)


def _by_id(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids in ascending order, and the sum of each one's values."""
    if not len(ids):
        return ids, values
    distinct, places = ids.unique(return_inverse=True)
    # On a GPU, index_add_ sums in an order that changes from run to run. An embedding's backward pass does not.
    return distinct, torch.ops.aten.embedding_dense_backward(values, places, len(distinct), -1, False)
