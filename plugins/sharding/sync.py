"""When each unit is gathered, freed and reduced.

Every collective starts at a fixed place in a pass, never when a gradient happens to arrive. All ranks therefore keep
one order, also where their samples use different parameters.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from launcher.comm.collectives import Wait
from launcher.errors import RunError
from launcher.models.hooks import map_input
from launcher.training.engine import Deferred, GradientSync
from launcher.training.job import Job

from .buckets import Gradients
from .units import Unit, make_units


class ShardedSync(GradientSync):
    def __init__(self, job: Job) -> None:
        self._level = job.config.parallel.sharding_stage
        self._stages, self._root = make_units(job)
        self._units = [self._root, *(unit for units in self._stages for unit in units)]
        held = {name: pair for unit in self._units for name, pair in unit.held.items()}
        self.held = [held[name] for name in job.parameter_names()]

        self._in_backward = self._is_last = self._deferring = False
        self._unreduced: list[Unit] = []
        """The units that the running backward pass has yet to leave."""
        self._early: dict[str, Tensor] = {}
        """Gradients whose layer's large ones are put off. Those are not to take up a whole bucket meanwhile."""
        self._reducing: list[tuple[Gradients, Wait, bool]] = []
        self._summing: list[Wait] = []

        job.task.register_forward_pre_hook(lambda *_: self._root.gather())
        for units in self._stages:
            for index, unit in enumerate(units):
                self._hook(unit, units[max(0, index - 1) : index], units[index + 1 : index + 2])
        for unit in self._units:
            for bucket in unit.gradients:
                for name in bucket.table.shards:
                    job.tensor(name).register_post_accumulate_grad_hook(partial(self._take, unit, bucket, name))

    def before_backward(self, stage: int, last: bool, deferring: bool = False) -> None:
        self._in_backward, self._is_last, self._deferring = True, last, deferring
        self._unreduced = list(self._stages[stage])

    def after_backward(self, stage: int) -> None:
        for unit in self._unreduced[::-1]:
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
            unit.release(frozen_too=self._level == 3)

    def reload(self) -> None:
        for unit in self._units:
            unit.release()

    def _hook(self, unit: Unit, previous: list[Unit], following: list[Unit]) -> None:
        """The next unit's gather starts before this one computes, so no wait for the device inside it delays that."""

        def enter_forward(*_: Any) -> None:
            unit.gather()
            if not self._in_backward:  # A recomputed layer calls the units inside it again.
                for other in following:
                    other.prefetch()

        def enter_backward(_: Tensor) -> None:
            if unit.backward_needs_weights:
                unit.gather()
            for other in previous:
                if other.backward_needs_weights:
                    other.prefetch()

        def watch_input(hidden: Tensor) -> Tensor:
            if hidden.requires_grad and torch.is_grad_enabled():
                # Autograd runs the latest operation first, so it reaches this view after all of the unit's.
                hidden = hidden.view_as(hidden)
                hidden.register_hook(lambda _: self._leave_backward(unit))
            return hidden

        def watch_output(output: Tensor) -> Tensor:
            # A view may be one of the weights, and loses its hooks to a change in place.
            if output._base is not None:
                output = output.clone()
            if output.requires_grad:
                output.register_hook(enter_backward)
            return output

        def leave_forward(module: nn.Module, args: Any, output: Any) -> Any:
            output = tree_map_only(Tensor, watch_output, output)
            if not self._in_backward:
                unit.release()
            return output

        if unit.runs_once and unit.layer is not None:
            map_input(unit.module, torch.compiler.disable(watch_input), first=True)
        unit.module.register_forward_pre_hook(torch.compiler.disable(enter_forward), prepend=True)
        if self._level == 3:
            unit.module.register_forward_hook(torch.compiler.disable(leave_forward))

    def _leave_backward(self, unit: Unit) -> None:
        if unit not in self._unreduced:
            return
        self._unreduced.remove(unit)
        if self._level == 3 or self._is_last:
            unit.release(frozen_too=self._level == 3)
        if not self._deferring:
            self._reduce(unit, self._is_last)

    def _take(self, unit: Unit, bucket: Gradients, name: str, parameter: Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        if grad is None:
            return
        if not self._deferring or self._level == 1 or unit is self._root or bucket.table.ranks == 1:
            bucket.add(name, grad)
        elif name in self._early:
            self._early[name].add_(grad)
        else:
            self._early[name] = grad.float()

    def _reduce(self, unit: Unit, last: bool) -> None:
        # One reduction travels while the next unit computes. More would only hold their buckets.
        self._finish_reducing()
        for bucket in unit.gradients:
            if last or (self._level > 1 and bucket.table.ranks > 1):
                for name in bucket.table.shards.keys() & self._early.keys():
                    bucket.add(name, self._early.pop(name))
                self._reducing.append((bucket, bucket.start_reducing(), last))

    def _finish_reducing(self) -> None:
        while self._reducing:
            bucket, wait, last = self._reducing.pop(0)
            wait()
            if last and (summing := bucket.start_summing_replicas()):
                self._summing.append(summing)
