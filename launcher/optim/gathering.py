"""Bringing the pieces of tensors together on their owners, and handing the results back to all that hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.comm.collectives import start_exchange
from launcher.comm.groups import Groups
from launcher.optim.owners import GatherRound, Move, Moves, Whole, choose_owners, find_holders, plan_rounds
from launcher.shards import Shard


class Gathering:
    """All ranks make one together, and go through its `rounds` together."""

    def __init__(
        self,
        shards: dict[str, Shard],
        shapes: Mapping[str, Sequence[int]],
        stacked: set[str],
        cost: Callable[[Whole], float],
        groups: Groups,
    ) -> None:
        self._shards, self._groups = shards, groups
        everyone: list[Any] = [None] * groups.topology.world
        dist.all_gather_object(everyone, {name: shard.pieces for name, shard in shards.items()}, group=groups.control)
        places = [tuple(groups.topology.coordinates(rank).values()) for rank in range(len(everyone))]

        @cache
        def axes_apart(one: int, other: int) -> int:
            return sum(here != there for here, there in zip(places[one], places[other], strict=True))

        holders = find_holders(everyone, shapes, stacked)
        self.rounds = plan_rounds(holders, choose_owners(holders, cost, len(everyone)), groups.rank, axes_apart)

    def gather(
        self, turn: GatherRound, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
    ) -> dict[Whole, Tensor]:
        """New tensors with the wholes that this rank owns in this round, from each rank's local `tensors`."""
        me = self._groups.rank
        outgoing = {
            owner: _packed([self._view(tensors, move) for move in moves], dtype)
            for owner, moves in turn.to_owners.items()
            if owner != me
        }
        finish = self._start(outgoing, turn.from_holders, dtype)
        wholes = {whole: torch.empty(whole.box.size, dtype=dtype, device=device) for whole in turn.owned}
        for move in turn.to_owners.get(me, ()):
            wholes[move.whole][move.slices].copy_(self._view(tensors, move))
        for move, values in finish():
            wholes[move.whole][move.slices].copy_(values)
        return wholes

    def hand_back(
        self, turn: GatherRound, wholes: Mapping[Whole, Tensor], tensors: Mapping[str, Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each piece that this rank holds: its tensor's name, its view of `tensors`, and its part of `wholes`."""
        me, outgoing = self._groups.rank, {}
        # Replicas get the same message, which then exists only once.
        messages: dict[Any, Tensor] = {}
        for holder, moves in turn.to_holders.items():
            if holder != me:
                content = tuple((move.whole, move.piece.box) for move in moves)
                if content not in messages:
                    messages[content] = _packed([wholes[move.whole][move.slices] for move in moves], dtype)
                outgoing[holder] = messages[content]
        finish = self._start(outgoing, turn.from_owners, dtype)
        for move in turn.from_owners.get(me, ()):
            yield move.whole.name, self._view(tensors, move), wholes[move.whole][move.slices]
        for move, values in finish():
            yield move.whole.name, self._view(tensors, move), values

    def _start(
        self, outgoing: dict[int, Tensor], incoming: Moves, dtype: torch.dtype
    ) -> Callable[[], Iterator[tuple[Move, Tensor]]]:
        groups = self._groups
        sizes = {
            peer: [move.piece.box.numel for move in moves] for peer, moves in incoming.items() if peer != groups.rank
        }
        like = {peer: torch.empty(sum(counts), dtype=dtype, device="meta") for peer, counts in sizes.items()}
        wait = start_exchange(outgoing, like, groups.world, groups.device)

        def finish() -> Iterator[tuple[Move, Tensor]]:
            for peer, flat in wait().items():
                for move, values in zip(incoming[peer], flat.split(sizes[peer]), strict=True):
                    yield move, values.view(move.piece.box.size)

        return finish

    def _view(self, tensors: Mapping[str, Tensor], move: Move) -> Tensor:
        name = move.whole.name
        ((_, view),) = replace(self._shards[name], pieces=(move.piece,)).views(tensors[name])
        return view


def _packed(views: list[Tensor], dtype: torch.dtype) -> Tensor:
    sizes = [view.numel() for view in views]
    flat = views[0].new_empty(sum(sizes), dtype=dtype)
    for place, view in zip(flat.split(sizes), views, strict=True):
        place.view(view.shape).copy_(view)
    return flat
