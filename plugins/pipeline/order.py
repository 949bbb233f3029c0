"""What each rank of a pipeline does, in order: its passes, and the sends and receives between them.

NCCL runs a group's sends and receives in the order in which they were started, and each needs its partner. So all ranks
start theirs in one order, that of the times at which an even pipeline would send them.
"""

from collections.abc import Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.distributed import pipelining

from .schedules import Schedule


class Kind(Enum):
    FORWARD = "forward"
    FULL_BACKWARD = "both gradients"
    BACKWARD_INPUT = "the input's gradient"
    BACKWARD_WEIGHT = "the weights' gradients"


class Pass(NamedTuple):
    kind: Kind
    stage: int
    microbatch: int


class Message(NamedTuple):
    """An activation for the next stage, or its gradient for the previous one."""

    source: int
    target: int
    microbatch: int


class Send(NamedTuple):
    message: Message


class Receive(NamedTuple):
    message: Message


Action = Pass | Send | Receive


def passes_of(schedule: Schedule, microbatches: int) -> list[list[Pass]]:
    """Each rank's passes."""
    if schedule.torch_class:
        return _from_torch(schedule, getattr(pipelining, schedule.torch_class), microbatches)
    rows = []
    for rank in range(schedule.pp):
        ahead = schedule.ahead(rank, microbatches)
        row = []
        for number in range(microbatches + ahead):
            if number < microbatches:
                row.append(Pass(Kind.FORWARD, rank, number))
            if number >= ahead:
                row.append(Pass(Kind.FULL_BACKWARD, rank, number - ahead))
        rows.append(row)
    return rows


def needed_by(one: Pass, stages: int) -> Message | None:
    source = one.stage - 1 if one.kind is Kind.FORWARD else one.stage + 1
    if one.kind is Kind.BACKWARD_WEIGHT or not 0 <= source < stages:
        return None
    return Message(source, one.stage, one.microbatch)


def made_by(one: Pass, stages: int) -> Message | None:
    target = one.stage + 1 if one.kind is Kind.FORWARD else one.stage - 1
    if one.kind is Kind.BACKWARD_WEIGHT or not 0 <= target < stages:
        return None
    return Message(one.stage, target, one.microbatch)


def actions_of(passes: Sequence[Sequence[Pass]], ranks: Sequence[int], rank: int) -> list[Action]:
    """A rank's passes with its sends and receives. `ranks` has the rank of each stage."""
    ends, sent_at = _timed(passes, len(ranks))
    # A message leaves as its pass ends, and so comes before the passes that end later.
    timeline: list[tuple[Any, Action]] = [((ends[one], -1), one) for one in passes[rank]]
    for message, time in sent_at.items():
        source, target = ranks[message.source], ranks[message.target]
        if source != target and rank in (source, target):
            timeline.append(((time, source), Send(message) if rank == source else Receive(message)))
    actions: list[Action] = []
    for (time, _), action in sorted(timeline, key=lambda entry: entry[0]):
        if isinstance(action, Receive) and actions and isinstance(actions[-1], Pass) and ends[actions[-1]] == time:
            # Ahead of a pass that ends at the same time, so that the message need not wait for that pass to end.
            actions.insert(len(actions) - 1, action)
        else:
            actions.append(action)
    return actions


def _timed(passes: Sequence[Sequence[Pass]], stages: int) -> tuple[dict[Pass, int], dict[Message, int]]:
    """When each pass ends, and when each message is ready, if a full backward pass takes as long as two others."""
    ends: dict[Pass, int] = {}
    sent_at: dict[Message, int] = {}
    clocks, done = [0] * len(passes), [0] * len(passes)
    while len(ends) < sum(map(len, passes)):
        before = len(ends)
        for rank, row in enumerate(passes):
            while done[rank] < len(row):
                one = row[done[rank]]
                if needed := needed_by(one, stages):
                    if needed not in sent_at:
                        break
                    clocks[rank] = max(clocks[rank], sent_at[needed])
                ends[one] = clocks[rank] = clocks[rank] + (2 if one.kind is Kind.FULL_BACKWARD else 1)
                if made := made_by(one, stages):
                    sent_at[made] = clocks[rank]
                done[rank] += 1
        if len(ends) == before:
            raise RuntimeError("the pipeline schedule waits for a pass that it never runs")
    return ends, sent_at


def _from_torch(schedule: Schedule, torch_class: Any, microbatches: int) -> list[list[Pass]]:
    """torch works out the order for all ranks as a schedule is made, and reads no more than this of its stages."""
    ranks = schedule.stage_ranks()
    common = {"group_size": schedule.pp, "group_rank": 0, "num_stages": len(ranks), "group": None, "submod": None}
    stages: Any = [SimpleNamespace(stage_index=index, **common) for index, rank in enumerate(ranks) if rank == 0]
    order: Any = torch_class(stages, microbatches).pipeline_order
    return [
        [
            Pass(Kind[one.computation_type.name], one.stage_index, one.microbatch_index)
            for action in order[rank]
            if action is not None
            for one in action.sub_actions or [action]
        ]
        for rank in range(schedule.pp)
    ]
