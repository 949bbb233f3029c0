"""The loss of outputs and targets: the task's usual one, or the user's own from `loss._target_`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.config.schema.model import LossConfig
from launcher.config.targets import blaming, find_target
from launcher.data import IGNORED, Samples
from launcher.errors import Problem, RequestError
from launcher.models.blueprint import Blueprint
from launcher.models.labels import MULTI_LABEL, REGRESSION, Labels

Loss = Callable[[Tensor, Tensor], Tensor]
"""From outputs and targets, with samples or tokens on dim 0, to the sum of their losses."""

_KEY = "loss._target_"


def make_loss(
    config: LossConfig, has_ignored: bool, device: torch.device | str = "cpu", labels: Labels | None = None
) -> Loss:
    """With `has_ignored`, some targets may be `IGNORED`, which the user's function is not to see."""
    if not config._target_:
        return _BY_PROBLEM.get(labels.problem if labels else "", _cross_entropy)
    target = find_target(_KEY, config._target_)
    with blaming(_KEY, f"check {config._target_}, and the arguments for it in loss.args"):
        function = target(**config.args) if isinstance(target, type) else partial(target, **config.args)
    if isinstance(function, nn.Module) and any(True for _ in function.to(device).parameters()):
        raise RequestError(
            Problem(_KEY, "the loss has parameters, which nothing would train", "move them to the model")
        )
    return partial(_summed, function, has_ignored)


def loss_problems(config: LossConfig, blueprint: Blueprint, samples: Samples) -> Iterator[Problem]:
    """Ranks and microbatches add their losses up, which is right only for a loss that is itself a sum."""
    by_token, shape = blueprint.labels is None or blueprint.labels.by_token, blueprint.trace.logits.shape
    loss = make_loss(config, has_ignored=False, labels=blueprint.labels)
    targets = torch.arange(4) % shape[-1] if by_token else torch.from_numpy(samples.labels)
    outputs = torch.rand(len(targets), *shape[2 if by_token else 1 :], generator=torch.Generator().manual_seed(0))
    given = f"outputs {list(outputs.shape)} and {targets.dtype} targets {list(targets.shape)}"
    with blaming(_KEY, f"name a loss that takes {given}"):
        whole, parts = loss(outputs, targets), sum(map(loss, outputs.split(1), targets.split(1)))
    if not torch.isclose(whole, torch.as_tensor(parts), rtol=1e-3, equal_nan=True):
        cause = f"it gives {whole:.4g} on {len(targets)} samples together, and {parts:.4g} on them one by one"
        yield Problem(_KEY, cause, "return a sum over samples, not a mean; for torch's losses: loss.args.reduction=sum")


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(outputs.float(), targets.float().view_as(outputs), reduction="sum")


def _binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    targets = targets.float().view_as(logits)
    return nn.functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum")


_BY_PROBLEM = {REGRESSION: _squared_error, MULTI_LABEL: _binary_cross_entropy}


def _summed(function: Any, has_ignored: bool, outputs: Tensor, targets: Tensor) -> Tensor:
    if has_ignored:
        outputs, targets = outputs[targets != IGNORED], targets[targets != IGNORED]
    return function(outputs.float(), targets).sum() if len(targets) else outputs.float().sum()
