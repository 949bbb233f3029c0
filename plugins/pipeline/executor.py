"""Running this rank's stages in the order of a schedule. Each microbatch may have a length of its own."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit.runtime import Batch, Deferred, GradientSync

from .deferred import DeferredWeights
from .neighbours import Neighbours
from .order import Action, Kind, Pass, Receive, Send, actions_of, made_by, needed_by, passes_of
from .schedules import Schedule
from .stages import cut_into_stages


class Pipeline:
    def __init__(self, job: Job, schedule: Schedule) -> None:
        ranks, rank = job.layout.stage_ranks, job.groups.at["pp"]
        self._job, self._count = job, len(ranks)
        self._stages = {stage.index: stage for stage in cut_into_stages(job)}
        passes = passes_of(schedule, job.layout.microbatches)
        self._training = actions_of(passes, ranks, rank)
        self._evaluating = actions_of([[one for one in row if one.kind is Kind.FORWARD] for row in passes], ranks, rank)
        self._neighbours = Neighbours(job.groups, ranks)
        self._deferred = None
        if schedule.defers_weights:
            self._deferred = DeferredWeights(layer for layers in job.stages for layer in layers)
        self._in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        """The input and the output of each stage and microbatch that waits for its backward pass."""
        self._put_off: dict[int, deque[Deferred]] = {index: deque() for index in self._stages}
        self._unfinished: dict[int, int] = {}
        """Of each stage, the microbatches that have yet to add to its weights' gradients."""

    def run(self, batches: list[Batch], sync: GradientSync) -> None:
        self._unfinished = dict.fromkeys(self._stages, len(batches))
        self._follow(self._training, batches, lambda one, received: self._train(one, received, sync))

    def run_forward(self, batches: list[Batch]) -> None:
        self._follow(self._evaluating, batches, self._forward)

    def _follow(
        self, actions: list[Action], batches: list[Batch], run: Callable[[Pass, Tensor | None], Tensor | None]
    ) -> None:
        neighbours = self._neighbours
        for action in actions:
            if isinstance(action, Send):
                neighbours.send(action.message)
            elif isinstance(action, Receive):
                neighbours.receive(action.message, self._activation(batches[action.message.microbatch]))
            else:
                self._job.task.batch = batches[action.microbatch]
                needed, made = needed_by(action, self._count), made_by(action, self._count)
                result = run(action, neighbours.take(needed) if needed else None)
                if made and result is not None:
                    neighbours.put(made, result.detach())
                del result
        neighbours.finish()

    def _train(self, one: Pass, received: Tensor | None, sync: GradientSync) -> Tensor | None:
        local, result = list(self._stages).index(one.stage), None
        if one.kind is Kind.FORWARD:
            result = self._forward(one, None if received is None else received.requires_grad_())
            self._in_flight[one.stage, one.microbatch] = received, result
            return result
        if one.kind is not Kind.BACKWARD_WEIGHT:
            hidden, output = self._in_flight.pop((one.stage, one.microbatch))
            deferring = self._deferred is not None
            sync.before_backward(local, not deferring and self._finishes(one.stage), deferring)
            output.backward(received)
            sync.after_backward(local)
            if hidden is not None:
                result = torch.zeros_like(hidden) if hidden.grad is None else hidden.grad
            if self._deferred is not None:
                self._put_off[one.stage].append(self._deferred.take())
        if self._deferred is not None and one.kind is not Kind.BACKWARD_INPUT:
            sync.run_deferred(local, self._finishes(one.stage), self._put_off[one.stage].popleft())
        return result

    def _forward(self, one: Pass, received: Tensor | None) -> Tensor:
        task, stage = self._job.task, self._stages[one.stage]
        task.compute = stage.compute
        output = task() if received is None else task(received)
        expected = self._activation(task.batch)
        if not stage.is_last and (output.shape, output.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(f"stage {stage.index} made {output.dtype} {output.shape}, not {expected}")
        return output

    def _finishes(self, stage: int) -> bool:
        """Count a microbatch as finished, and say whether it was the step's last."""
        self._unfinished[stage] -= 1
        return self._unfinished[stage] == 0

    def _activation(self, batch: Batch) -> Tensor:
        """The shape of what passes between stages. All stages read the same rows, so none need be told."""
        shape = self._job.layout.activation_shape(len(batch.input_ids), batch.length)
        return torch.empty(shape, dtype=self._job.dtype, device="meta")
