"""Box arithmetic over real files, against NumPy."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.checkpoint import blobs
from launcher.checkpoint.blobs import Blob
from launcher.checkpoint.lazy import LazyTensor, concatenate
from launcher.checkpoint.tiling import slabs, tiling_fault
from launcher.shards import Box, even_ranges
from tests.shards.strategies import boxes, seeded, shapes, tilings


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("lazy") / "bytes"

    def append(array):
        with path.open("ab") as file:
            blob = Blob(path, file.tell(), array.nbytes)
            file.write(array.tobytes())
        return LazyTensor.stored(blob, "U32", array.shape)

    return append


def numbered(shape):
    return np.arange(prod(shape), dtype=np.uint32).reshape(shape)


@seeded
@given(shape=shapes(), scratch=st.sampled_from([4, 24, 1 << 18]), gap=st.sampled_from([1, 4096]), data=st.data())
def test_any_window_of_any_tiling_in_any_order_of_dims(store, shape, scratch, gap, data):
    whole = numbered(shape)
    parts = [part for tile in data.draw(tilings(shape)) for part in store(whole[tile.slices]).placed(tile.offset)]
    order = data.draw(st.permutations(range(len(shape))))
    expected = whole.transpose(order)
    box = data.draw(boxes(expected.shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "_SCRATCH_BYTES", scratch)
        found = LazyTensor("U32", shape, tuple(parts)).rearranged(order).window(box).read(gap)
    assert np.array_equal(found, expected[box.slices])


@seeded
@given(shape=shapes(), ranks=st.integers(1, 7))
def test_flat_runs_become_the_tensor_again(store, shape, ranks):
    flat = numbered(shape).ravel()
    joined = concatenate([store(flat[run.start : run.stop]) for run in even_ranges(len(flat), ranks)], 0)
    assert np.array_equal(LazyTensor("U32", shape, tuple(joined.unflattened(shape))).read(), numbered(shape))


@seeded
@given(shapes(), st.integers(1, 50), st.data())
def test_slabs_are_bounded_and_in_row_major_order(shape, most, data):
    box = data.draw(boxes(shape))
    found = list(slabs(box, most))
    assert all(0 < slab.numel <= most for slab in found)
    joined = np.concatenate([numbered(shape)[slab.slices].ravel() for slab in found])
    assert np.array_equal(joined, numbered(shape)[box.slices].ravel())


@seeded
@given(shapes(1), st.sampled_from(["none", "move", "add", "remove"]), st.data())
def test_a_tiling_is_accepted_exactly_when_it_holds_each_element_once(shape, change, data):
    tiles = data.draw(tilings(shape))
    if change == "move":
        size = tiles[0].size
        tiles[0] = Box(tuple(data.draw(st.integers(0, n - k)) for n, k in zip(shape, size, strict=True)), size)
    tiles += [data.draw(boxes(shape))] if change == "add" else []
    tiles = tiles[1:] if change == "remove" else tiles
    times = np.zeros(shape)
    for tile in tiles:
        times[tile.slices] += 1
    assert (tiling_fault(shape, tiles) is None) == (times == 1).all()


def test_a_pinwheel_tiles_although_no_straight_cut_makes_it():
    arms = [Box((0, 0), (1, 2)), Box((0, 2), (2, 1)), Box((2, 1), (1, 2)), Box((1, 0), (2, 1))]
    assert tiling_fault((3, 3), [*arms, Box((1, 1), (1, 1))]) is None
    assert "overlap in one place" in tiling_fault((3, 3), [*arms, Box((0, 0), (1, 1))])
