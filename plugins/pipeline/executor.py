"""Running this rank's stages in the order of a schedule. Each microbatch may have a length of its own."""

from collections import deque
from collections.abc import Callable, Hashable
from itertools import zip_longest

import torch
from torch import Tensor

from launcher import Job
from launcher.toolkit.runtime import Batch, Deferred, GradientSync

from .deferred import DeferredWeights
from .headers import header_like, read_header, write_header
from .neighbours import Neighbours
from .order import Action, Kind, Message, Pass, Receive, Send, actions_of, made_by, needed_by, passes_of
from .schedules import Schedule
from .stages import cut_into_stages

_Run = Callable[[Pass, list[Tensor]], list[Tensor]]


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
        self._in_flight: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}
        """The inputs and the outputs of each stage and microbatch that waits for its backward pass."""
        self._headers: dict[Hashable, list[list[int]]] = {}
        """What each stage has sent for microbatches of each size. Its neighbour is told only once."""
        self._put_off: dict[int, deque[Deferred]] = {index: deque() for index in self._stages}
        self._unfinished: dict[int, int] = {}
        """Of each stage, the microbatches that have yet to add to its weights' gradients."""

    def run(self, batches: list[Batch], sync: GradientSync) -> None:
        self._unfinished = dict.fromkeys(self._stages, len(batches))
        self._follow(self._training, batches, lambda one, received: self._train(one, received, sync))

    def run_forward(self, batches: list[Batch]) -> None:
        self._follow(self._evaluating, batches, self._forward)

    def _follow(self, actions: list[Action], batches: list[Batch], run: _Run) -> None:
        neighbours = self._neighbours
        for action in actions:
            if isinstance(action, Send):
                self._send(action.message, batches[action.message.microbatch])
            elif isinstance(action, Receive):
                self._receive(action.message, batches[action.message.microbatch])
            else:
                self._job.task.batch = batches[action.microbatch]
                needed, made = needed_by(action, self._count), made_by(action, self._count)
                results = run(action, neighbours.take(needed) if needed else [])
                if made:
                    neighbours.put(made, [result.detach() for result in results])
                del results
        neighbours.finish()

    def _send(self, message: Message, batch: Batch) -> None:
        tensors, key = self._neighbours.take(message), _header_key(message, batch)
        if message.target > message.source:
            header = write_header(tensors)
            if key not in self._headers or batch.has_images:
                self._headers[key] = header
                self._neighbours.send(message, [torch.tensor(header, dtype=torch.int32)])
            elif header != self._headers[key]:
                raise RuntimeError(f"the shapes that stage {message.source} hands on depend on the values of its input")
        self._neighbours.send(message, tensors)

    def _receive(self, message: Message, batch: Batch) -> None:
        if message.target < message.source:
            _, outputs = self._in_flight[message.target, message.microbatch]
            self._neighbours.receive(message, _with_gradients(outputs))
            return
        if (key := _header_key(message, batch)) not in self._headers or batch.has_images:
            # The host waits here, once for each size of microbatch. What images become depends on more than a size.
            self._neighbours.receive(message, [header_like(len(self._stages[message.target].incoming))])
            self._headers[key] = self._neighbours.take(message)[0].tolist()
        self._neighbours.receive(message, read_header(self._headers[key]))

    def _train(self, one: Pass, received: list[Tensor], sync: GradientSync) -> list[Tensor]:
        local, results = list(self._stages).index(one.stage), []
        if one.kind is Kind.FORWARD:
            for tensor in _with_gradients(received):
                tensor.requires_grad_()
            results = self._forward(one, received)
            self._in_flight[one.stage, one.microbatch] = received, results
            return results
        if one.kind is not Kind.BACKWARD_WEIGHT:
            inputs, outputs = map(_with_gradients, self._in_flight.pop((one.stage, one.microbatch)))
            # The last stage's output is the loss, and an output of frozen weights has no use for its gradient.
            roots = [(output, grad) for output, grad in zip_longest(outputs, received) if output.requires_grad]
            deferring = self._deferred is not None
            sync.before_backward(local, not deferring and self._finishes(one.stage), deferring)
            if roots:
                torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
            sync.after_backward(local)
            results = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]
            if self._deferred is not None:
                self._put_off[one.stage].append(self._deferred.take())
        if self._deferred is not None and one.kind is not Kind.BACKWARD_INPUT:
            sync.run_deferred(local, self._finishes(one.stage), self._put_off[one.stage].popleft())
        return results

    def _forward(self, one: Pass, received: list[Tensor]) -> list[Tensor]:
        task, stage = self._job.task, self._stages[one.stage]
        task.compute, task.stage = stage.compute, list(self._stages).index(one.stage)
        return [task(*received)] if stage.is_last else task(*received)

    def _finishes(self, stage: int) -> bool:
        """Count a microbatch as finished, and say whether it was the step's last."""
        self._unfinished[stage] -= 1
        return self._unfinished[stage] == 0


def _header_key(message: Message, batch: Batch) -> Hashable:
    """All stages read the same rows, so each can tell whether a microbatch is of a size that it has met."""
    return message.source, batch.sizes, torch.is_grad_enabled()


def _with_gradients(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
