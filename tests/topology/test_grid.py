import json
import re
from itertools import chain
from math import prod
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import RequestError
from launcher.topology import GROUP_KINDS, Degrees, Topology, resolve_degrees, resolve_topology
from launcher.topology.grid import GRID_AXES

PADDLE = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data_files/topology.jsonl").read_text().splitlines()
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

# The coordinates in which the ranks of one group differ.
VARIES = {kind: (kind,) for kind in GROUP_KINDS} | {
    "dp_sep": ("dp", "sep"),
    "pp_mp": ("pp", "mp"),
    "cp_mp": ("cp", "mp"),
    "check": ("pp", "sharding", "sep", "mp"),
}


def divisors(number):
    return st.sampled_from([n for n in range(1, number + 1) if number % n == 0])


@st.composite
def topologies(draw):
    sizes = {axis: draw(st.integers(1, 4 if axis == "sharding" else 3)) for axis in GRID_AXES}
    pool = sizes["sharding"] * sizes["sep"] * sizes["mp"]
    degrees = Degrees(**sizes, cp=draw(divisors(sizes["sharding"])), ep=draw(divisors(pool)))
    carved = draw(st.lists(st.sampled_from(["cp", "ep", "moe_sharding"]), unique=True))
    assume("moe_sharding" not in carved or degrees.ep == 1 or degrees.sharding % degrees.moe_sharding == 0)
    return Topology(degrees, draw(st.permutations([*GRID_AXES, *carved])))


@pytest.mark.parametrize("case", PADDLE, ids=lambda case: ",".join(f"{k}{v}" for k, v in case["degrees"].items()))
def test_the_groups_are_those_that_paddle_builds(case):
    degrees = {axis: size for axis, size in case["degrees"].items() if axis != "moe_sharding"}
    topology = resolve_topology(ParallelConfig(**degrees, order=case["order"] or list(GRID_AXES)))
    assert topology.world == case["world"]
    assert {kind: topology.groups(kind) for kind in case["groups"]} == case["groups"]


@seeded
@given(topologies())
def test_every_kind_partitions_the_world_along_its_own_axes(topology):
    at = [topology.coordinates(rank) for rank in range(topology.world)]
    for kind, axes in VARIES.items():
        groups = topology.groups(kind)
        assert sorted(chain(*groups)) == list(range(topology.world))
        size = prod(getattr(topology.degrees, axis) for axis in axes)
        for group in groups:
            assert len(group) == len({tuple(at[rank][axis] for axis in axes) for rank in group}) == size
        assert topology.group_of(kind, groups[-1][-1]) == groups[-1]


@seeded
@given(topologies())
def test_a_ranks_place_in_its_group_is_its_coordinate(topology):
    """torch sorts a group's ranks, so any other order would hand ranks each other's shards."""
    at = [topology.coordinates(rank) for rank in range(topology.world)]
    for kind in (kind for kind, axes in VARIES.items() if axes == (kind,)):
        for group in topology.groups(kind):
            assert group == sorted(group)
            assert [at[rank][kind] for rank in group] == list(range(len(group)))


@seeded
@given(topologies())
def test_ranks_that_split_one_sample_read_the_same_slice(topology):
    reader = [topology.data_parallel_rank(rank) for rank in range(topology.world)]
    assert set(reader) == set(range(topology.degrees.data_parallel_size))
    for kind in ("mp", "pp", "sep", "cp"):
        assert all(len({reader[rank] for rank in group}) == 1 for group in topology.groups(kind))


def test_neighbours_and_names():
    topology = Topology(Degrees(pp=3, mp=2))
    assert [topology.pipeline_neighbours(rank) for rank in (1, 3, 5)] == [(5, 3), (1, 5), (3, 1)]
    assert topology.describe(3) == "rank 3 (pp=1 mp=1)"


@pytest.mark.parametrize(
    ("asked", "ranks", "resolved"),
    [
        ({"mp": 2}, None, Degrees(mp=2)),
        ({"mp": 2}, 6, Degrees(dp=3, mp=2)),
        ({"cp": 2, "ep": 3}, None, Degrees(sharding=6, cp=2, ep=3)),
        ({"mp": 2, "ep": 4}, 8, Degrees(dp=2, sharding=2, mp=2, ep=4)),
    ],
)
def test_auto_degrees(asked, ranks, resolved):
    assert resolve_degrees(ParallelConfig(**asked), ranks) == resolved


@seeded
@given(st.sampled_from(["auto", 1, 2, 3]), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2), st.integers(1, 24))
def test_every_degree_offered_for_a_misfit_fits(dp, mp, pp, cp, ranks):
    asked = {"dp": dp, "mp": mp, "pp": pp, "cp": cp}
    try:
        assert resolve_degrees(ParallelConfig(**asked), ranks).world == ranks
    except RequestError as error:
        (problem,) = error.problems
        for axis, size in re.findall(r"parallel\.(\w+)=(\d+)", problem.fix):
            assert resolve_degrees(ParallelConfig(**asked | {axis: int(size)}), ranks).world == ranks
        offered = int(re.search(r"(\d+) ranks", problem.fix)[1])
        assert resolve_degrees(ParallelConfig(**asked), offered).world == offered


@pytest.mark.parametrize(
    ("asked", "ranks", "said"),
    [
        ({"mp": 3}, 8, r"multiple of 3 ranks, and there are 8(?s:.*)parallel.mp=2, or 6 or 9 ranks"),
        ({"sharding": 3, "cp": 2}, None, r"parallel.cp(?s:.*)sharding to 2 or 4"),
        ({"sharding": 2, "ep": 4}, None, "parallel.ep"),
        ({"mp": 2, "order": ["dp"]}, None, "mp=2 has no place"),
        ({"order": ["dp", "dp"]}, None, "named 2 times"),
        ({"mp": 3, "order": ["tp"]}, 8, r"multiple of 3(?s:.*)'tp' is not an axis"),
        ({"mp": 4, "ep": 2, "order": ["moe_sharding", "mp"]}, None, "leave moe_sharding out"),
        ({"dp": 10**9}, None, "1,000,000,000 ranks"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(asked, ranks, said):
    with pytest.raises(RequestError, match=said):
        resolve_topology(ParallelConfig(**asked), ranks)
