"""Flat buckets of parameters, each gathered or reduced by one collective.

A bucket is a table [ranks, width]. Row r has rank r's part of every tensor, which is what rank r's shard records say
that it holds. Gradients are added straight into the table, so only the gathered weights are ever copied.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher import Shard
from launcher.toolkit.runtime import MatrixSum, collectives, scratch

from .cuts import sharding_dim

# Matmuls and fused optimizer kernels want tensors that start at a multiple of 16 bytes.
_ALIGNMENT = 8


class Table:
    """Where each tensor's parts lie in a bucket."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.ranks, self.width = group, group.size(), 0
        self.shards: dict[str, Shard] = {}
        """This rank's part of each tensor."""
        self.shapes: dict[str, torch.Size] = {}
        self._places: dict[str, tuple[int, int, int]] = {}

    def add(self, mine: Shard, shape: torch.Size, is_expert: bool) -> None:
        self.shapes[mine.name], shape = shape, shape or torch.Size([1])
        dim = sharding_dim(shape, is_expert, self.ranks)
        size = -(-shape[dim] // self.ranks) * prod(shape[:dim]) * prod(shape[dim + 1 :])
        self.shards[mine.name], self._places[mine.name] = mine, (self.width, size, dim)
        self.width += -(-size // _ALIGNMENT) * _ALIGNMENT

    def borrow(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return scratch.borrow(self.ranks * self.width, dtype, device).view(self.ranks, self.width)

    def parts(self, row: Tensor) -> dict[str, Tensor]:
        """This rank's parts, as views of its row."""
        return {
            name: row.narrow(0, self._places[name][0], prod(shard.local_shape)).view(shard.local_shape)
            for name, shard in self.shards.items()
        }

    def matrix(self, table: Tensor, name: str) -> MatrixSum:
        """Of a tensor that is split by rows."""
        (start, size, _), shape = self._places[name], self.shapes[name]
        return MatrixSum(table.view(-1)[start:], shape, size // shape[1], self.width)

    def pairs(self, table: Tensor, name: str, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of `table`, each with the same elements of the contiguous `whole`."""
        start, size, dim = self._places[name]
        columns = table[:, start : start + size]
        if dim:
            yield columns.unflatten(1, (len(whole), -1)), whole.view(len(whole), self.ranks, -1).transpose(0, 1)
        elif size:
            # The last ranks hold less, or nothing, where the ranks do not divide the rows.
            flat, (full, rest) = whole.view(-1), divmod(whole.numel(), size)
            yield columns[:full], flat[: full * size].view(full, size)
            if rest:
                yield columns[full, :rest], flat[full * size :]


class Weights:
    """Parameters of one type. Between uses each is a single NaN in its shape, so that a stray use cannot pass."""

    def __init__(self, table: Table, parameters: dict[str, Tensor], stored: torch.dtype, stays: bool) -> None:
        """`stored` is the type of this rank's part. With `stays`, the whole tensors keep their memory between uses."""
        first = next(iter(parameters.values()))
        self.is_trained = first.requires_grad
        self._table, self._parameters, self._dtype = table, parameters, first.dtype
        self._row = torch.zeros(table.width, dtype=stored, device=first.device)
        self.parts = table.parts(self._row)
        self._nan = first.new_full((), torch.nan)
        self._arriving: tuple[Tensor, collectives.Wait] | None = None
        self._is_whole, self._stays = False, stays
        # Autograd keeps views of these for the backward pass, so they keep their storage and only lose its memory.
        self._wholes: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            self._wholes[name] = parameter.new_empty(parameter.shape)
            self._free(name)

    def prefetch(self) -> None:
        if not self._is_whole and self._arriving is None:
            table = self._table.borrow(self._dtype, self._row.device)
            row = self._row if self._row.dtype == self._dtype else table[self._table.group.rank()].copy_(self._row)
            self._arriving = table, collectives.start_all_gather(table.view(-1), row, self._table.group)

    def gather(self) -> None:
        self.prefetch()
        if self._arriving is None:
            return
        (table, wait), self._arriving, self._is_whole = self._arriving, None, True
        wait()
        for name, whole in self._wholes.items():
            if not self._stays:
                whole.untyped_storage().resize_(whole.nbytes)
            for source, target in self._table.pairs(table, name, whole):
                target.copy_(source)
            self._parameters[name].data = whole
        scratch.give_back(table.view(-1))

    def release(self) -> None:
        if self._arriving is not None:
            self._arriving[1]()
            self._arriving = None
        if self._is_whole:
            self._is_whole = False
            for name in self._wholes:
                self._free(name)

    def _free(self, name: str) -> None:
        self._parameters[name].data = self._nan.expand(self._wholes[name].shape)
        if not self._stays:
            self._wholes[name].untyped_storage().resize_(0)


class Gradients:
    """The fp32 sums of some parameters' gradients: whole until they are reduced, and then this rank's part."""

    def __init__(self, table: Table, replicas: ProcessGroup, device: torch.device, stays: bool) -> None:
        """`replicas` hold the same part. A bucket that `stays` is reduced once a step, in place, and used again."""
        self.table, self._replicas, self._device, self._stays = table, replicas, device, stays
        self._whole: Tensor | None = None
        self._row: Tensor | None = None
        self.written: set[str] = set()
        """The tensors with a gradient that is not yet reduced."""

    def add(self, name: str, grad: Tensor) -> None:
        for target, source in self.table.pairs(self._allocated(), name, grad.contiguous()):
            if name in self.written:
                target.add_(source)
            else:
                target.copy_(source)
        self.written.add(name)

    def sum_of(self, name: str) -> MatrixSum:
        total = self.table.matrix(self._allocated(), name)
        if name not in self.written:
            for run in total.runs():
                run.zero_()
            self.written.add(name)
        return total

    def start_reducing(self) -> collectives.Wait:
        """All ranks reduce all of it, since which parameters a microbatch uses may depend on its samples."""
        for name in self.table.shards.keys() - self.written:
            self.add(name, torch.zeros(self.table.shapes[name], device=self._device))
        whole, group, self.written = self._allocated(), self.table.group, set()
        if self._stays:
            self._row = whole[group.rank()]
            return (
                collectives.start_reduce_scatter(self._row, whole.view(-1), group) if group.size() > 1 else lambda: None
            )
        self._whole, part = None, scratch.borrow(self.table.width, torch.float32, self._device)
        wait = collectives.start_reduce_scatter(part, whole.view(-1), group)

        def finish() -> None:
            wait()
            scratch.give_back(whole.view(-1))
            if self._row is None:
                self._row = part
            else:
                self._row.add_(part)
                scratch.give_back(part)

        return finish

    def start_summing_replicas(self) -> collectives.Wait | None:
        assert self._row is not None
        return collectives.start_all_reduce(self._row, self._replicas) if self._replicas.size() > 1 else None

    def take(self) -> dict[str, Tensor]:
        assert self._row is not None
        row, self._row = self._row, None
        return self.table.parts(row)

    def _allocated(self) -> Tensor:
        if self._whole is None:
            self._whole = self.table.borrow(torch.float32, self._device)
        return self._whole
