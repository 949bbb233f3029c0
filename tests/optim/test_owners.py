from collections import Counter

import pytest
import torch

from launcher.optim import owners
from launcher.optim.owners import choose_owners, find_holders, plan_rounds
from launcher.shards import Shard, even_ranges

SHAPES = {f"layer.{n}.{kind}": shape for n in range(12) for kind, shape in (("up", (24, 8)), ("key", (4, 8)))}
SHAPES |= {"experts": (6, 10, 8)}
RANKS = 6


def _rows(shard, parts, index):
    return shard.select(0, [even_ranges(shard.shape[0], parts)[index]])


LAYOUTS = {
    "replicas": lambda shard, rank: shard.replicated(rank == 0),
    "rows": lambda shard, rank: _rows(shard, RANKS, rank),
    "rows of replicas": lambda shard, rank: _rows(shard, 3, rank % 3).replicated(rank < 3),
    "all on one rank": lambda shard, rank: shard.flat(0, 0 if rank else shard.numel),
    "flat runs": lambda shard, rank: shard.flat(shard.numel * rank // RANKS, shard.numel * (rank + 1) // RANKS),
}


def _plan(layout):
    pieces = [
        {name: LAYOUTS[layout](Shard.whole(name, shape), rank).pieces for name, shape in SHAPES.items()}
        for rank in range(RANKS)
    ]
    holders = find_holders(pieces, SHAPES, {"experts"})
    chosen = choose_owners(holders, lambda whole: whole.box.numel, RANKS)
    return chosen, [
        plan_rounds(holders, chosen, rank, lambda a, b: (a // 3 != b // 3) + (a != b)) for rank in range(RANKS)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_owners_are_balanced_and_get_each_element_once_from_ranks_that_expect_it(layout, monkeypatch):
    monkeypatch.setattr(owners, "ROUND_ELEMENTS", 200)
    chosen, ranks = _plan(layout)
    loads = Counter()
    for whole, owner in chosen.items():
        loads[owner] += whole.box.numel
    assert len(chosen) == 24 + 6 and set(loads.values()) == {2 * 192 + 80 + 2 * 32}
    for turns in zip(*ranks, strict=True):
        for rank, turn in enumerate(turns):
            assert sum(whole.box.numel for whole in turn.owned) <= 200
            counts = {whole: torch.zeros(whole.box.size) for whole in turn.owned}
            for holder, moves in turn.from_holders.items():
                assert turns[holder].to_owners[rank] == moves
                for move in moves:
                    counts[move.whole][move.slices] += 1
            assert all((count == 1).all() for count in counts.values())
            assert all(turns[owner].to_holders[rank] == moves for owner, moves in turn.from_owners.items())


def test_an_owner_gathers_from_its_own_replica():
    assert all(turn.from_holders.keys() == {rank} for rank, turns in enumerate(_plan("replicas")[1]) for turn in turns)
    for rank, turns in enumerate(_plan("rows of replicas")[1]):
        assert {holder // 3 for turn in turns for holder in turn.from_holders} == {rank // 3}
