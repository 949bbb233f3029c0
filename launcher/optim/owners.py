"""Which rank updates each whole tensor, and which pieces travel for that. It follows from shard records alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.shards import Box, Piece

ROUND_ELEMENTS = 2**25
"""What an owner gathers at once, unless one tensor is larger. It bounds the memory, and keeps messages large."""


class Whole(NamedTuple):
    """What an optimizer must see at once: all of the tensor `name`, or one expert's matrix in a stack."""

    name: str
    box: Box


class Move(NamedTuple):
    """A piece of a rank's shard that lies inside one `Whole`."""

    whole: Whole
    piece: Piece

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where it lies in the whole."""
        return self.piece.box.within(self.whole.box).slices


Moves = dict[int, list[Move]]
"""By the rank at the other end, which lists the same moves in the same order."""


@dataclass
class GatherRound:
    """One rank's part in one gathering, and in the way back."""

    owned: list[Whole] = field(default_factory=list)
    to_owners: Moves = field(default_factory=dict)
    from_holders: Moves = field(default_factory=dict)
    to_holders: Moves = field(default_factory=dict)
    from_owners: Moves = field(default_factory=dict)


Holders = dict[Whole, list[tuple[int, Piece]]]


def find_holders(
    pieces: Sequence[Mapping[str, Sequence[Piece]]], shapes: Mapping[str, Sequence[int]], stacked: set[str]
) -> Holders:
    """From each rank's pieces of each tensor. The tensors in `stacked` are taken apart along their first dim."""
    holders: Holders = defaultdict(list)
    for rank, by_name in enumerate(pieces):
        for name, its_pieces in by_name.items():
            box = Box.whole(shapes[name])
            for piece in its_pieces:
                if name not in stacked:
                    holders[Whole(name, box)].append((rank, piece))
                    continue
                for expert, part in _by_expert(piece):
                    holders[Whole(name, box.along(0, expert))].append((rank, part))
    return holders


def choose_owners(holders: Holders, cost: Callable[[Whole], float], ranks: int) -> dict[Whole, int]:
    """The costliest first, each to its least busy holder; or, if that has its fair share, to the least busy rank."""
    costs = {whole: cost(whole) for whole in holders}
    fair, loads = sum(costs.values()) / ranks, [0.0] * ranks
    owners = {}
    for whole in sorted(holders, key=lambda whole: (-costs[whole], whole)):
        owner = min((rank for rank, _ in holders[whole]), key=loads.__getitem__)
        if loads[owner] + costs[whole] > fair:
            owner = min((owner, *range(ranks)), key=loads.__getitem__)
        owners[whole] = owner
        loads[owner] += costs[whole]
    return owners


def plan_rounds(
    holders: Holders, owners: dict[Whole, int], rank: int, distance: Callable[[int, int], int]
) -> list[GatherRound]:
    """The rounds of `rank`. Every rank has as many, and in each all owners work at the same time."""
    rounds: list[GatherRound] = []
    filling: dict[int, tuple[int, int]] = {}
    for whole, owner in owners.items():
        index, elements = filling.get(owner, (0, 0))
        if elements and elements + whole.box.numel > ROUND_ELEMENTS:
            index, elements = index + 1, 0
        filling[owner] = index, elements + whole.box.numel
        if index == len(rounds):
            rounds.append(GatherRound())
        ours = rounds[index]
        if rank != owner and all(holder != rank for holder, _ in holders[whole]):
            continue
        sources = _nearest_copies(holders[whole], owner, distance)
        if rank == owner:
            ours.owned.append(whole)
        for pieces, at_owner, at_holder in (
            (sources, ours.from_holders, ours.to_owners),
            (holders[whole], ours.to_holders, ours.from_owners),
        ):
            for holder, piece in pieces:
                if rank == owner:
                    at_owner.setdefault(holder, []).append(Move(whole, piece))
                if rank == holder:
                    at_holder.setdefault(owner, []).append(Move(whole, piece))
    return rounds


def _by_expert(piece: Piece) -> Iterator[tuple[range, Piece]]:
    for index in range(piece.box.size[0]):
        expert = range(piece.box.offset[0] + index, piece.box.offset[0] + index + 1)
        yield expert, Piece(piece.box.along(0, expert), (piece.at[0] + index, *piece.at[1:]), piece.owned)


def _nearest_copies(
    held: list[tuple[int, Piece]], owner: int, distance: Callable[[int, int], int]
) -> list[tuple[int, Piece]]:
    """Each element once. Replicas have equal gradients, so the one nearest to the owner sends them."""
    copies = defaultdict(list)
    for rank, piece in held:
        copies[piece.box].append((rank, piece))
    return [min(copies[piece.box], key=lambda copy: distance(copy[0], owner)) for _, piece in held if piece.owned]
