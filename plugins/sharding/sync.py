"""When each unit is gathered, freed and reduced.

A pass goes through the units' starts and ends in the order of the model's trace, and a rank that skips a unit still
does what the others do there. No collective waits for a gradient to arrive. All ranks therefore keep one order, also
where their samples use different parameters.
"""

from collections import deque
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from launcher import Job
from launcher.compat.torch import is_view, tree_map_only
from launcher.toolkit import RunError
from launcher.toolkit.runtime import Deferred, GradientSync, collectives, map_input

from .buckets import Gradients
from .units import Edge, Unit, edges_of, make_units


class ShardedSync(GradientSync):
    def __init__(self, job: Job) -> None:
        self._zero_stage = job.config.parallel.sharding_stage
        self._stages, self._root = make_units(job)
        self._units = [self._root, *(unit for units in self._stages for unit in units)]
        held = {name: pair for unit in self._units for name, pair in unit.held.items()}
        self.held = [held[name] for name in job.parameter_names()]

        self._in_backward = self._is_last = self._deferring = False
        self._edges = [edges_of(units) for units in self._stages]
        self._ahead: deque[Edge] = deque()
        """The edges that the running pass has yet to come to."""
        self._early: dict[str, Tensor] = {}
        """Gradients whose layer's large ones are put off. Those are not to take up a whole bucket meanwhile."""
        self._reducing: list[tuple[Gradients, collectives.Wait, bool]] = []
        self._summing: list[collectives.Wait] = []

        self._previous: dict[Unit, Unit] = {}
        self._next: dict[Unit, Unit] = {}
        job.task.register_forward_pre_hook(lambda task, _: self._before_forward(task.stage))
        job.task.register_forward_hook(lambda *_: self._go_past(None))
        for units in self._stages:
            for earlier, later in pairwise(units):
                self._next[earlier], self._previous[later] = later, earlier
            for unit in units:
                self._hook(unit)
        bucket_of: dict[str, Gradients] = {}
        self.sum_of = lambda name: bucket_of[name].sum_of(name)
        for unit in self._units:
            for bucket in unit.gradients:
                for name in bucket.table.shards:
                    bucket_of[name] = bucket
                    job.tensor(name).register_post_accumulate_grad_hook(partial(self._take, unit, bucket, name))

    def before_backward(self, stage: int, last: bool, deferring: bool = False) -> None:
        self._in_backward, self._is_last, self._deferring = True, last, deferring
        self._ahead = deque(reversed(self._edges[stage]))

    def after_backward(self, stage: int) -> None:
        self._go_past(None)
        for unit in reversed(self._stages[stage]):
            if not unit.runs_once:
                self._leave_backward(unit)
        self._in_backward = self._deferring = False
        self._finish_reducing()

    def run_deferred(self, stage: int, last: bool, work: Deferred) -> None:
        # Layer by layer, so that from stage 2 on only one layer's gradient is ever whole.
        for unit in reversed(self._stages[stage]):
            if unit.layer in work:
                work.pop(unit.layer)()
            self._reduce(unit, last)
        self._finish_reducing()

    def finish(self) -> dict[str, Tensor]:
        self.release()
        self._reduce(self._root, last=True)
        self._finish_reducing()
        while self._summing:
            self._summing.pop(0)()
        buckets = [bucket for unit in self._units for bucket in unit.gradients]
        if late := [name for bucket in buckets for name in bucket.written]:
            raise RunError(
                f"the model uses {min(late)} outside its module, which sharding cannot follow; use parallel.dp"
            )
        return {name: grad for bucket in buckets for name, grad in bucket.take().items()}

    def clear(self) -> None:
        """`finish` has given the gradients away."""

    def release(self) -> None:
        # Frozen weights cannot go out of date, so only stage 3 gathers them more than once.
        for unit in self._units:
            unit.release(frozen_too=self._zero_stage == 3)

    def reload(self) -> None:
        for unit in self._units:
            unit.release()

    def _before_forward(self, stage: int) -> None:
        self._root.gather()
        self._ahead = deque(self._edges[stage])

    def _go_past(self, edge: Edge | None) -> None:
        """Do what is due up to `edge`, or with None up to the end of the pass."""
        while self._ahead and (edge is None or edge in self._ahead):
            unit, is_start = self._ahead.popleft()
            if self._in_backward and is_start:
                self._leave_backward(unit)
            elif self._in_backward:
                self._enter_backward(unit)
            elif is_start:
                self._enter_forward(unit)
            elif self._zero_stage == 3:
                unit.release()

    def _hook(self, unit: Unit) -> None:
        start, end = Edge(unit, is_start=True), Edge(unit, is_start=False)

        def at_start(*_: Any) -> None:
            if self._in_backward:  # A recomputed layer calls the units inside it again.
                unit.gather()
                return
            if not unit.runs_once:
                self._enter_forward(unit)
            elif start in self._ahead:
                self._go_past(start)
            else:
                cause = f"{unit.name} runs more often, or later, than it did on a trial sample"
                raise RunError(f"{cause}, which sharding cannot follow; use parallel.dp instead")

        def watch_input(hidden: Tensor) -> Tensor:
            if hidden.requires_grad and torch.is_grad_enabled():
                # Autograd runs the latest operation first, so it reaches this view after all of the unit's.
                hidden = hidden.view_as(hidden)
                hidden.register_hook(lambda _: self._go_past(start))
            return hidden

        def on_gradient(_: Tensor) -> None:
            self._go_past(end)
            if not unit.is_lookup:
                unit.gather()

        def watch_output(output: Tensor) -> Tensor:
            # It may be one of the weights or a view of one. A view also loses its hooks to a change in place.
            if is_view(output) or isinstance(output, nn.Parameter):
                output = output.clone()
            if output.requires_grad:
                output.register_hook(on_gradient)
            return output

        def at_end(module: nn.Module, args: Any, output: Any) -> Any:
            output = tree_map_only(Tensor, watch_output, output)
            if not self._in_backward:
                unit.release()
            return output

        if unit.runs_once and unit.layer is not None and unit.takes_a_tensor:
            map_input(unit.module, torch.compiler.disable(watch_input), first=True)
        unit.module.register_forward_pre_hook(torch.compiler.disable(at_start), prepend=True)
        if self._zero_stage == 3:
            unit.module.register_forward_hook(torch.compiler.disable(at_end))

    def _enter_forward(self, unit: Unit) -> None:
        """The next unit's gather starts before this one computes, so no wait for the device inside it delays that."""
        unit.gather()
        if unit in self._next:
            self._next[unit].prefetch()

    def _enter_backward(self, unit: Unit) -> None:
        if self._zero_stage == 3 and unit.backward_needs_weights:
            unit.gather()
            if (previous := self._previous.get(unit)) and previous.backward_needs_weights:
                previous.prefetch()

    def _leave_backward(self, unit: Unit) -> None:
        if self._zero_stage == 3 or self._is_last:
            unit.release(frozen_too=self._zero_stage == 3)
        if not self._deferring:
            self._reduce(unit, self._is_last)

    def _take(self, unit: Unit, bucket: Gradients, name: str, parameter: Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        if grad is None:
            return
        grad = grad.to_dense()
        if not self._deferring or self._zero_stage == 1 or unit is self._root or bucket.table.ranks == 1:
            bucket.add(name, grad)
        elif name in self._early:
            self._early[name].add_(grad)
        else:
            self._early[name] = grad.float()

    def _reduce(self, unit: Unit, last: bool) -> None:
        # One reduction travels while the next unit computes. More would only hold their buckets.
        self._finish_reducing()
        for bucket in unit.gradients:
            if last or (self._zero_stage > 1 and bucket.table.ranks > 1):
                for name in bucket.table.shards.keys() & self._early.keys():
                    bucket.add(name, self._early.pop(name))
                self._reducing.append((bucket, bucket.start_reducing(), last))

    def _finish_reducing(self) -> None:
        while self._reducing:
            bucket, wait, last = self._reducing.pop(0)
            wait()
            if last and (summing := bucket.start_summing_replicas()):
                self._summing.append(summing)
