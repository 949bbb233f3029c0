"""A mixture-of-experts router's balance loss, and how evenly it loads the experts.

The loss of one layer on one sequence is E x the sum over experts of (choices of the expert per token) x (its mean
probability), on the tokens that are not padding. The step's is the mean over layers and sequences. This is the Switch
Transformer's loss (https://arxiv.org/abs/2101.03961), taken by sequence so that no layout changes it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.comm.regions import all_reduce, local_chunk
from launcher.topology.axes import WEIGHT_AXES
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
        tokens = job.layout.tokens
        self._between_blocks = [groups[axis] for axis in tokens.between_blocks]
        self._sequence_groups = [*(groups[axis] for axis in tokens.axes), *self._between_blocks]
        # Of the ranks that route the same tokens, one reports.
        self._reports = not any(groups.at[axis] for axis in WEIGHT_AXES if axis not in tokens.between_blocks)

        # Each router's loss and counts add up as the gradient of its tally. That happens once a microbatch, also where
        # the forward pass is recomputed, and a compiled layer can do it.
        self._tallies = []
        for name in routers:
            experts = job.blueprint.trace.calls[name][0].output.shape[-1]
            tally = torch.zeros(1 + experts, dtype=torch.float64, device=groups.device, requires_grad=True)
            job.model.get_submodule(name).register_forward_hook(partial(self._attach, tally))
            self._tallies.append(tally)

    def take(self) -> dict[str, Tensor]:
        """This rank's terms of the step's loss, and of the tokens that each expert of each layer got."""
        rows = [tally.detach() if tally.grad is None or not self._reports else tally.grad for tally in self._tallies]
        for tally in self._tallies:
            tally.grad = None
        table = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"router_loss": table[:, 0].sum(), "expert_load": table[:, 1:]}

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
        loss = (
            experts * (counts * probabilities / tokens**2).sum() / (self._terms * self._task.objective.rows_per_example)
        )
        report = torch.cat([loss.detach()[None], local_counts.sum(dim=0)]).double()
        return logits, _AddLoss.apply(weights, loss, self._weight * self._task.loss_scale, tally, report), chosen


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
