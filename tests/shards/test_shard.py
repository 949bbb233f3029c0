from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.shards import Shard, even_ranges
from tests.shards.strategies import seeded, shapes, spans


def numbered(shape):
    return torch.arange(prod(shape)).reshape(shape)


def assert_describes(shard, local, whole):
    """Every local element lies in exactly one piece, which says where in the whole it came from."""
    seen = torch.zeros_like(local)
    for piece, view in shard.views(local):
        assert torch.equal(view, whole[piece.box.slices])
    for _, view in shard.views(seen):
        view += 1
    assert (seen == 1).all()


@seeded
@given(shapes(1), st.data())
def test_pieces_follow_any_chain_of_selections_and_a_flat_cut(shape, data):
    whole = numbered(shape)
    shard, local = Shard.whole("w", shape), whole
    for dim in data.draw(st.lists(st.integers(0, len(shape) - 1), max_size=3)):
        kept = data.draw(st.lists(spans(local.shape[dim], least=0), min_size=1, max_size=3))
        shard = shard.select(dim, kept)
        local = torch.cat([local.narrow(dim, span.start, len(span)) for span in kept], dim).contiguous()
        assert shard.local_shape == local.shape
        assert_describes(shard, local, whole)
    run = data.draw(spans(local.numel(), least=0))
    assert_describes(shard.flat(run.start, run.stop), local.flatten()[run.start : run.stop], whole)


@seeded
@given(shapes(1), st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.data())
def test_each_element_has_one_owner_under_overlapping_cuts_replicas_and_flat_runs(shape, mp, dp, zero, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    owners = torch.zeros(shape, dtype=torch.int64)
    for own in even_ranges(shape[dim], mp):
        borrowed = range(max(0, own.start - data.draw(st.integers(0, 2))), own.start)
        shard = Shard.whole("w", shape).select(dim, [span for span in (borrowed, own) if span], [borrowed])
        for replica in range(dp):
            for run in even_ranges(prod(shard.local_shape), zero):
                for piece in shard.replicated(replica == 0).flat(run.start, run.stop).pieces:
                    owners[piece.box.slices] += piece.owned
    assert (owners == 1).all()


def test_views_refuse_a_tensor_that_is_not_contiguous():
    with pytest.raises(ValueError, match="not contiguous"):
        list(Shard.whole("w", (2, 3)).views(numbered((3, 2)).T))
