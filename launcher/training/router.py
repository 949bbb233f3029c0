"""A mixture-of-experts router's balance loss and z-loss, and how evenly it loads the experts.

The loss of one layer on one sequence is E x the sum over experts of (choices of the expert per token) x (its mean
probability), on the tokens that are not padding. The step's is the mean over layers and sequences. This is the Switch
Transformer's loss (https://arxiv.org/abs/2101.03961), taken by sequence so that no layout changes it.

The z-loss (https://arxiv.org/abs/2202.08906) is the square of the logsumexp of a token's logits. It is averaged over
each sequence's tokens, and then in the same way.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.comm.regions import all_reduce, local_chunk
from launcher.config import Config
from launcher.models.blueprint import Blueprint
from launcher.topology.axes import WEIGHT_AXES
from launcher.training.job import Job


def aux_weight(config: Config, blueprint: Blueprint) -> float:
    """The weight of the balance loss."""
    chosen = config.train.router_aux_weight
    return getattr(blueprint.hf_config.get_text_config(), "router_aux_loss_coef", 0.0) if chosen is None else chosen


class RouterLoss:
    def __init__(self, job: Job) -> None:
        self._task, groups, routers = job.task, job.groups, job.blueprint.parts.routers
        self._weight, self._z_weight = aux_weight(job.config, job.blueprint), job.config.train.router_z_weight
        self._terms = job.config.train.global_batch * len(routers)
        tokens = job.layout.tokens
        self._between_blocks = [groups[axis] for axis in tokens.between_blocks]
        self._sequence_groups = [*(groups[axis] for axis in tokens.axes), *self._between_blocks]
        # Of the ranks that route the same tokens, one reports.
        self._reports = not any(groups.at[axis] for axis in WEIGHT_AXES if axis not in tokens.between_blocks)

        # Each router's two losses and counts add up as the gradient of its tally. That happens once a microbatch, also
        # where the forward pass is recomputed, and a compiled layer can do it.
        self._tallies = []
        for name in routers:
            experts = job.blueprint.trace.calls[name][0].output.shape[-1]
            tally = torch.zeros(2 + experts, dtype=torch.float64, device=groups.device, requires_grad=True)
            job.model.get_submodule(name).register_forward_hook(partial(self._attach, tally))
            self._tallies.append(tally)

    def take(self) -> dict[str, Tensor]:
        """This rank's terms of the step's losses, and of the tokens that each expert of each layer got."""
        rows = [tally.detach() if tally.grad is None or not self._reports else tally.grad for tally in self._tallies]
        for tally in self._tallies:
            tally.grad = None
        table = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"router_loss": table[:, 0].sum(), "router_z_loss": table[:, 1].sum(), "expert_load": table[:, 2:]}

    def metrics(self, totals: dict[str, Tensor]) -> dict[str, float]:
        """From the sums over all ranks of what `take` gave."""
        names = ("router_loss", "router_z_loss") if self._z_weight else ("router_loss",)
        return {name: totals[name].item() for name in names} | load_metrics(totals["expert_load"])

    def _attach(self, tally: Tensor, router: nn.Module, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> Any:
        logits, weights, chosen = output
        if not torch.is_grad_enabled():
            return output
        mask = self._task.batch.token_mask.float()  # [rows, tokens]
        for group in self._between_blocks:
            mask = local_chunk(mask, group, dim=1)
        rows, experts = mask.shape[0], logits.shape[-1]
        # chosen: [rows * tokens, k], and counts: [rows, experts]
        choices = mask.repeat_interleave(chosen.shape[-1], dim=1)
        local_counts = counts = mask.new_zeros(rows, experts).scatter_add_(1, chosen.reshape(rows, -1), choices)
        for group in self._sequence_groups:
            counts = all_reduce(counts, group)
        tokens = (counts.sum(dim=1, keepdim=True) / chosen.shape[-1]).clamp(min=1)
        # [rows * tokens, experts] -> [rows, experts]
        probabilities = (logits.float().softmax(dim=-1).view(rows, -1, experts) * mask[..., None]).sum(dim=1)
        terms = self._terms * self._task.objective.rows_per_example
        loss = experts * (counts * probabilities / tokens**2).sum() / terms
        weighted, z_loss = self._weight * loss, torch.zeros_like(loss)
        if self._z_weight:
            squares = logits.float().logsumexp(dim=-1).square().view(rows, -1)
            z_loss = (squares * mask / tokens).sum() / terms
            weighted = weighted + self._z_weight * z_loss
        report = torch.cat([loss.detach()[None], z_loss.detach()[None], local_counts.sum(dim=0)]).double()
        return logits, _AddLoss.apply(weights, weighted, self._task.loss_scale, tally, report), chosen


def load_metrics(load: Tensor) -> dict[str, float]:
    """From the tokens that each expert of each layer got: the most and the fewest, over the layer's mean."""
    relative = load / load.mean(dim=1, keepdim=True).clamp(min=1e-9)
    return {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}


class _AddLoss(torch.autograd.Function):
    """Starts a loss's backward pass with that of `carrier`, so that the loss need not leave its pipeline stage."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, weight: Tensor, tally: Tensor, report: Tensor) -> Tensor:
        ctx.save_for_backward(weight, report)
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, report = ctx.saved_tensors
        return grad, weight.clone(), None, report.clone(), None
