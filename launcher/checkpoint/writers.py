"""Which rank writes which chunk. Each element gets one writer, and ranks that hold the same share the work.

Most tensors of a model are cut like many others: the same projection of each layer, and its optimizer's state. Such a
family is planned once, so the plan grows as tensors plus ranks, and not as their product.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from launcher.checkpoint.dtypes import ITEMSIZE
from launcher.checkpoint.manifest import Chunk, Index, Key, Shapes, ShardFile, Tile, file_name
from launcher.checkpoint.tiling import tiling_fault
from launcher.errors import RunError
from launcher.shards import Box

Holding = tuple[tuple[Box, bool], ...]
"""The chunks that a rank has of one tensor, and whether it owns each."""
Share = dict[int, list[Box]]
"""What a rank writes of the tensors of each tiling."""


@dataclass(frozen=True)
class WriteOffer:
    """What a rank holds, in some tens of kilobytes."""

    roster: bytes
    """Its `Shapes`, packed. The ranks of a pipeline stage have the same, which is unpacked once."""
    holdings: list[Holding]
    """The distinct ones. The first is empty."""
    holding_of: np.ndarray
    """For each tensor of the roster, its place in `holdings`."""


def make_offer(shapes: Shapes, holdings: Mapping[Key, Holding]) -> WriteOffer:
    places: dict[Holding, int] = {(): 0}
    holding_of = np.array([places.setdefault(holdings.get(key, ()), len(places)) for key in shapes], np.int32)
    roster = zlib.compress(json.dumps(list(shapes.items())).encode())
    return WriteOffer(roster, list(places), holding_of)


def plan_writes(offers: Sequence[WriteOffer], frozen: Collection[str]) -> tuple[Index, list[Share]]:
    """From the offer of each rank, the manifest's index and the share of each rank."""
    shapes, table = _table_of(offers)
    families: dict[tuple[object, ...], list[Key]] = defaultdict(list)
    for key in sorted(shapes):
        families[key.name in frozen, shapes[key], table[key].tobytes()].append(key)

    index = Index(shapes, {}, [])
    shares: list[Share] = [{} for _ in offers]
    # Frozen weights are balanced separately, so that they go to the same files whatever else the run holds.
    loads = {is_frozen: np.zeros(len(offers), np.int64) for is_frozen in (False, True)}
    for keys in sorted(families.values(), key=lambda keys: -prod(shapes[keys[0]][1])):
        (dtype, shape), is_frozen = shapes[keys[0]], keys[0].name in frozen
        holders, load = _holders_of(offers, table[keys[0]]), loads[is_frozen]
        if fault := tiling_fault(shape, list(holders)):
            raise RunError(f"{keys[0]} cannot be saved, because the ranks' shards do not add up to it: {fault}")
        # Where ranks hold the same boxes, they take turns at the family's tensors. Each turn is a tiling.
        turns = min(len(keys), max(map(len, holders.values()), default=1))
        for turn in range(turns):
            members, number, tiling = keys[turn::turns], len(index.tilings), []
            for box, ranks in holders.items():
                writer = int(ranks[load[ranks].argmin()])
                load[writer] += len(members) * box.numel * ITEMSIZE[dtype]
                shares[writer].setdefault(number, []).append(box)
                tiling.append(Tile(file_name(writer, is_frozen), box))
            index.tilings.append(tuple(tiling))
            index.tiling_of.update(dict.fromkeys(members, number))
    return index, shares


def files_of(
    rank: int, share: Share, shapes: Shapes, tiling_of: Mapping[Key, int], frozen: Collection[str]
) -> list[ShardFile]:
    """The files of a rank that holds `shapes`."""
    chunks: dict[bool, list[Chunk]] = defaultdict(list)
    for key, (dtype, _) in shapes.items():
        for box in share.get(tiling_of[key], ()):
            chunks[key.name in frozen].append(Chunk(key, dtype, box))
    return [ShardFile(rank, some, is_frozen) for is_frozen, some in sorted(chunks.items())]


def _table_of(offers: Sequence[WriteOffer]) -> tuple[Shapes, dict[Key, np.ndarray]]:
    """All tensors, and for each the place of its holding in each rank's offer."""
    rosters = {packed: _unpacked(packed) for packed in {offer.roster for offer in offers}}
    shapes = {key: shape for roster in rosters.values() for key, shape in roster.items()}
    row_of = {key: row for row, key in enumerate(shapes)}
    rows = {packed: np.array([row_of[key] for key in roster], np.int64) for packed, roster in rosters.items()}
    table = np.zeros((len(shapes), len(offers)), np.int32)
    for rank, offer in enumerate(offers):
        table[rows[offer.roster], rank] = offer.holding_of
    return shapes, dict(zip(shapes, table, strict=True))


def _unpacked(roster: bytes) -> Shapes:
    return {Key(*key): (dtype, tuple(shape)) for key, (dtype, shape) in json.loads(zlib.decompress(roster))}


def _holders_of(offers: Sequence[WriteOffer], places: np.ndarray) -> dict[Box, np.ndarray]:
    """The ranks that could write each chunk. Replicas can be cut in different places, so the owners' chunks count."""
    holders: dict[Box, list[int]] = defaultdict(list)
    owned = set()
    for rank in np.flatnonzero(places).tolist():
        for box, is_owner in offers[rank].holdings[places[rank]]:
            holders[box].append(rank)
            if is_owner:
                owned.add(box)
    return {box: np.array(holders[box]) for box in sorted(owned)}
