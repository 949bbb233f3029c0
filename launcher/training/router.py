"""A mixture-of-experts router's balance loss, and how evenly it loads the experts.

The loss of one layer on one sequence is E x the sum over experts of (choices of the expert per token) x (its mean
probability), on the tokens that are not padding. The step's is the mean over layers and sequences.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.comm.collectives import all_reduce
from launcher.comm.differentiable import own_part
from launcher.training.job import Job


class RouterLoss:
    def __init__(self, job: Job) -> None:
        self._task, groups, routers = job.task, job.groups, job.blueprint.parts.routers
        chosen = job.config.train.router_aux_weight
        self._weight = (
            getattr(job.blueprint.hf_config.get_text_config(), "router_aux_loss_coef", 0.0)
            if chosen is None
            else chosen
        )
        self._terms = job.config.train.global_batch * len(routers)
        self._mp = groups["mp"] if groups.degrees.mp > 1 and job.config.parallel.sequence_parallel else None
        self._sequence_groups = [groups[axis] for axis in ("sep", "cp") if getattr(groups.degrees, axis) > 1]
        self._sequence_groups += [self._mp] if self._mp else []
        self._reports = self._mp is not None or groups.at["mp"] == 0

        experts = max(job.blueprint.trace.calls[name][0].output.shape[-1] for name in routers)
        self._task.totals["router_loss"] = torch.zeros_like(self._task.totals["loss"])
        self._task.totals["expert_load"] = self._task.totals["loss"].new_zeros(len(routers), experts)
        for index, name in enumerate(routers):
            job.model.get_submodule(name).register_forward_hook(torch.compiler.disable(partial(self._attach, index)))

    def _attach(self, index: int, router: nn.Module, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> Any:
        logits, weights, chosen = output
        if not torch.is_grad_enabled():
            return output
        real = self._task.batch.real
        real = (own_part(real, self._mp, dim=1) if self._mp else real).float()
        rows, experts = len(real), logits.shape[-1]
        choices = real.repeat_interleave(chosen.shape[-1], dim=1)
        local_counts = counts = real.new_zeros(rows, experts).scatter_add_(1, chosen.reshape(rows, -1), choices)
        for group in self._sequence_groups:
            counts = all_reduce(counts, group)
        tokens = (counts.sum(dim=1, keepdim=True) / chosen.shape[-1]).clamp(min=1)
        probabilities = (logits.float().softmax(dim=-1).view(rows, -1, experts) * real[..., None]).sum(dim=1)
        loss = experts * (counts * probabilities / tokens**2).sum() / self._terms
        report = partial(self._report, index, loss.detach(), local_counts)
        return logits, _AddLoss.apply(weights, loss, self._weight * self._task.loss_scale, report), chosen

    def _report(self, index: int, loss: Tensor, counts: Tensor) -> None:
        if self._reports:
            self._task.totals["router_loss"] += loss
            self._task.totals["expert_load"][index, : counts.shape[1]] += counts.sum(dim=0)


def load_metrics(load: Tensor) -> dict[str, float]:
    """From the tokens that each expert of each layer got: the most and the fewest, over the layer's mean."""
    relative = load / load.mean(dim=1, keepdim=True).clamp(min=1e-9)
    return {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}


class _AddLoss(torch.autograd.Function):
    """Starts a loss's backward pass with that of `carrier`, so that the loss need not leave its pipeline stage."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, weight: float, report: Any) -> Tensor:
        ctx.weight, ctx.report = weight, report
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The backward pass runs once, also where the forward pass is recomputed.
        ctx.report()
        return grad, grad.new_full((), ctx.weight, dtype=torch.float32), None, None
