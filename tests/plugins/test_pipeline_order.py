"""Each schedule replayed under NCCL's rules.

A group's sends and receives run in the order in which a rank started them, each after the computing that the rank had
started by then. A message moves when its send and its receive are both first in line.
"""

from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest

from launcher.comm import collectives
from launcher.plugins.pipeline import neighbours
from launcher.plugins.pipeline.order import Kind, Pass, Receive, Send, actions_of, needed_by, passes_of
from launcher.plugins.pipeline.schedules import SCHEDULES
from tests.parity.harness import assert_parity, slow

WIRE = 0.02
KINDS = [("gpipe", 2), ("1f1b", 2), ("interleaved", 2), ("interleaved", 4), ("zero_bubble", 2), ("dualpipe", 2)]
CASES = [
    (SCHEDULES[schedule](pp, stages), count)
    for schedule, stages in KINDS
    for pp, count in [(2, 2), (2, 8), (3, 6), (3, 7), (4, 16), (4, 32), (8, 32)]
    if SCHEDULES[schedule](pp, stages).fits(count)
]


def replay(rows, ranks, group_of, blocking=False):
    """The length of the step. A deadlock is a cycle, and raises. With `blocking`, the host waits for each message."""
    waits_for, takes = {}, {}
    for row in rows:
        computing, last_in_group = None, {}
        for action in row:
            if isinstance(action, Pass):
                node, needed = action, needed_by(action, len(ranks))
                takes[node] = 2 if action.kind is Kind.FULL_BACKWARD else 1
                crosses = needed and ranks[needed.source] != ranks[needed.target]
                waits_for[node], computing = {computing, needed if crosses else None}, node
            else:
                node = action.message
                group, takes[node] = group_of(ranks[node.source], ranks[node.target]), WIRE
                waits_for.setdefault(node, set()).update({computing, last_in_group.get(group)})
                last_in_group[group], computing = node, node if blocking else computing
    ends = {None: 0}
    for node in TopologicalSorter(waits_for).static_order():
        if node is not None:
            ends[node] = takes[node] + max(ends[other] for other in waits_for[node])
    return max(ends.values())


def by_pair(source, target):
    return frozenset((source, target))


@pytest.mark.parametrize(
    ("schedule", "count"), CASES, ids=lambda one: one if isinstance(one, int) else type(one).__name__
)
def test_no_schedule_deadlocks_or_loses_time_to_the_order_of_its_messages(schedule, count):
    ranks, passes = schedule.stage_ranks(), passes_of(schedule, count)
    forward = [[one for one in row if one.kind is Kind.FORWARD] for row in passes]
    training, evaluating = ([actions_of(one, ranks, rank) for rank in range(schedule.pp)] for one in (passes, forward))
    for rows in (training, evaluating):
        sent, received = ([a.message for row in rows for a in row if isinstance(a, kind)] for kind in (Send, Receive))
        assert sorted(sent) == sorted(received) == sorted(set(sent))
        # NCCL connects two ranks at their first message, and the host waits for that.
        replay(rows, ranks, by_pair, blocking=True)
    ideal = schedule.seconds([3 * len(ranks) / schedule.pp] * schedule.pp, count)
    assert replay(training, ranks, by_pair) <= 1.03 * ideal


def _check_the_pairs(trainer):
    start, groups = collectives.start_pair_exchange, trainer.groups

    def between_two(outgoing, like, group, device):
        assert group.size() == 2 and groups.kinds[group] == "pp"
        return start(outgoing, like, group, device)

    neighbours.collectives = SimpleNamespace(start_pair_exchange=between_two)


@pytest.mark.parametrize("layout", ["pp=3 schedule=interleaved", slow("pp=3 schedule=dualpipe dp=2"), slow("pp=4")])
def test_each_pair_of_neighbours_has_a_group_and_matches_one_process(layout):
    assert_parity("llama_7_layers", layout, batch=12, prepare=_check_the_pairs)
