"""The closed forms against the order of the schedules."""

import pytest

from launcher.plugins.pipeline.order import passes_of
from launcher.plugins.pipeline.schedules import SCHEDULES

CASES = [
    (name, pp, count) for name in ("interleaved", "zero_bubble", "dualpipe") for pp, count in ((2, 4), (4, 8), (4, 16))
]
CASES += [
    ("zero_bubble", 4, 4),
    ("interleaved", 4, 4),
    ("1f1b", 4, 4),
    ("1f1b", 3, 7),
    ("gpipe", 4, 2),
    ("gpipe", 2, 5),
]
TICKS = {"FORWARD": 1, "BACKWARD_INPUT": 1, "BACKWARD_WEIGHT": 1, "FULL_BACKWARD": 2}


def actions(schedule, count):
    """Each rank's (kind, stage, microbatch), in order."""
    return [[(kind.name, stage, number) for kind, stage, number in row] for row in passes_of(schedule, count)]


@pytest.mark.parametrize(("name", "pp", "count"), CASES)
def test_microbatches_in_flight(name, pp, count):
    schedule = SCHEDULES[name](pp, 2)
    for rank, row in enumerate(actions(schedule, count)):
        held = most = 0
        for kind, _, _ in row:
            held += {"FORWARD": 1, "BACKWARD_WEIGHT": 0}.get(kind, -1)
            most = max(most, held)
        assert schedule.in_flight(rank, count).activations == most


@pytest.mark.parametrize(("name", "pp", "count"), CASES)
def test_the_length_of_a_step(name, pp, count):
    schedule = SCHEDULES[name](pp, 2)
    rows, clocks, done = actions(schedule, count), [0] * pp, {}
    stages = len(schedule.stage_ranks())
    while any(rows):
        for rank, row in enumerate(rows):
            while row:
                kind, stage, microbatch = row[0]
                step = {"FORWARD": -1, "BACKWARD_WEIGHT": 0}.get(kind, 1)
                needs = (step, stage + step, microbatch) if step and 0 <= stage + step < stages else None
                if needs and needs not in done:
                    break
                clocks[rank] = done[step, stage, microbatch] = max(clocks[rank], done.get(needs, 0)) + TICKS[kind]
                row.pop(0)
    assert schedule.seconds([3 * stages / pp] * pp, count) == pytest.approx(max(clocks))


def test_1f1b_idles_for_pp_minus_1_microbatches():
    assert SCHEDULES["1f1b"](4, 2).seconds([1.0] * 4, 8) == 8 + 3
