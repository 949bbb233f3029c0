"""The closed forms against the order of the schedules."""

import pytest

from launcher.config.schema.parallel import ParallelConfig
from launcher.models.layout import stage_ranks
from launcher.planning.pipeline import in_flight, pipeline_seconds
from launcher.plugins.pipeline.order import passes_of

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


def actions(parallel, count):
    """Each rank's (kind, stage, microbatch), in order."""
    return [[(kind.name, stage, number) for kind, stage, number in row] for row in passes_of(parallel, count)]


@pytest.mark.parametrize(("schedule", "pp", "count"), CASES)
def test_microbatches_in_flight(schedule, pp, count):
    parallel = ParallelConfig(pp=pp, schedule=schedule)
    for rank, row in enumerate(actions(parallel, count)):
        held = most = 0
        for kind, _, _ in row:
            held += {"FORWARD": 1, "BACKWARD_WEIGHT": 0}.get(kind, -1)
            most = max(most, held)
        assert in_flight(parallel, rank, count)[0] == most


@pytest.mark.parametrize(("schedule", "pp", "count"), CASES)
def test_the_length_of_a_step(schedule, pp, count):
    parallel = ParallelConfig(pp=pp, schedule=schedule)
    rows, clocks, done = actions(parallel, count), [0] * pp, {}
    stages = len(stage_ranks(parallel))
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
    assert pipeline_seconds(parallel, [3 * stages / pp] * pp, count) == pytest.approx(max(clocks))


def test_1f1b_idles_for_pp_minus_1_microbatches():
    assert pipeline_seconds(ParallelConfig(pp=4), [1.0] * 4, 8) == 8 + 3
