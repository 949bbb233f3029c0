"""Random shapes, boxes and tilings. Hypothesis is derandomised, so every run draws the same ones."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from launcher.shards import Box

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def shapes(least_dims=0):
    return st.lists(st.integers(1, 6), min_size=least_dims, max_size=4).map(tuple)


@st.composite
def spans(draw, length, least=1):
    start = draw(st.integers(0, length - least))
    return range(start, draw(st.integers(start + least, length)))


@st.composite
def boxes(draw, shape):
    chosen = [draw(spans(length)) for length in shape]
    return Box(tuple(span.start for span in chosen), tuple(map(len, chosen)))


@st.composite
def tilings(draw, shape):
    tiles = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 8)) if shape else 0):
        index, dim = draw(st.integers(0, len(tiles) - 1)), draw(st.integers(0, len(shape) - 1))
        tile = tiles[index]
        if tile.size[dim] > 1:
            cut = draw(st.integers(tile.offset[dim] + 1, tile.end[dim] - 1))
            halves = range(tile.offset[dim], cut), range(cut, tile.end[dim])
            tiles[index : index + 1] = [tile.along(dim, half) for half in halves]
    return tiles
