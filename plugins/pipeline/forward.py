"""Forward passes alone, for evaluation. One order serves every schedule, and any number of microbatches."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from launcher.comm.collectives import start_exchange
from launcher.training.batch import Batch
from launcher.training.job import Job

from .stages import Stage


def run_forward(job: Job, stages: list[Stage], ranks: Sequence[int], activation: Tensor, batches: list[Batch]) -> None:
    """At tick t, stage s runs microbatch t - s. `ranks` has each stage's rank, and `activation` is what they pass on.

    A tick's sends and receives start together, so that two ranks never wait for each other.
    """
    task, device, me = job.task, job.groups.device, job.groups.at["pp"]
    mine = {stage.index: stage for stage in stages}
    inputs: dict[int, Tensor] = {}
    for tick in range(len(batches) + len(ranks) - 1):
        busy = [index for index in range(len(ranks)) if 0 <= tick - index < len(batches)]
        outgoing: dict[int, list[Tensor]] = defaultdict(list)
        expected: dict[int, list[int]] = defaultdict(list)
        for index in busy:
            receiver = ranks[index + 1] if index + 1 < len(ranks) else None
            if index in mine:
                task.batch, task.compute = batches[tick - index], mine[index].compute
                output = task(inputs[index]) if index else task()
                if receiver is not None:
                    outgoing[receiver].append(output)
            if receiver == me:
                expected[ranks[index]].append(index + 1)
        inputs = dict(zip(expected.pop(me, ()), outgoing.pop(me, ()), strict=True))
        blank = torch.empty((), dtype=activation.dtype, device=device)
        like = {peer: blank.expand(len(indices), *activation.shape) for peer, indices in expected.items()}
        sent = {peer: torch.stack(outputs) for peer, outputs in outgoing.items()}
        for peer, received in start_exchange(sent, like, job.groups["pp"], device)().items():
            inputs |= zip(expected[peer], received, strict=True)
