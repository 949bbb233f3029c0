from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from launcher.shards import Box, even_ranges, flat_boxes
from tests.shards.strategies import boxes, seeded, shapes, spans


def numbered(shape):
    return np.arange(prod(shape)).reshape(shape)


def elements(shape, box):
    return numbered(shape)[box.slices].ravel().tolist() if box else []


@seeded
@given(shapes(), st.data())
def test_an_intersection_holds_the_elements_of_both_boxes(shape, data):
    a, b = data.draw(boxes(shape)), data.draw(boxes(shape))
    common = sorted(set(elements(shape, a)) & set(elements(shape, b)))
    assert elements(shape, a.intersect(b)) == common
    assert (a.intersect(b) is None) == (not common)
    assert a.intersect(b) == b.intersect(a)


@seeded
@given(shapes(1), st.data())
def test_within_and_moved_change_the_origin_and_not_the_elements(shape, data):
    outer = data.draw(boxes(shape))
    local = data.draw(boxes(outer.size))
    inner = local.moved(outer.offset)
    assert inner.within(outer) == local
    assert np.array_equal(numbered(shape)[outer.slices][local.slices], numbered(shape)[inner.slices])
    assert inner.numel == len(elements(shape, inner))


@seeded
@given(shapes(), st.data())
def test_flat_boxes_hold_a_flat_run_in_order(shape, data):
    run = data.draw(spans(prod(shape), least=0))
    found = list(flat_boxes(shape, run.start, run.stop))
    assert [element for box in found for element in elements(shape, box)] == list(run)
    assert len(found) <= max(1, 2 * len(shape) - 1)


@seeded
@given(st.integers(0, 200), st.integers(1, 40))
def test_even_ranges_split_as_numpy_does(length, parts):
    expected = np.array_split(np.arange(length), parts)
    assert [list(span) for span in even_ranges(length, parts)] == [part.tolist() for part in expected]


def test_a_scalar_is_one_element():
    scalar = Box.whole(())
    assert (scalar.numel, scalar.intersect(scalar), list(flat_boxes((), 0, 1))) == (1, scalar, [scalar])
