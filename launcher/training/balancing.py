"""Balancing the experts' load without a loss (https://arxiv.org/abs/2408.15664), and the checks around it."""

from collections.abc import Iterator

from torch import Tensor

from launcher.comm.device import to_device
from launcher.config import Config
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.models.dense_experts import was_dense
from launcher.training.job import Job
from launcher.training.router import aux_weight


class BiasBalancing:
    """With each update, an expert's bias rises if it got fewer tokens than its layer's mean, and falls if more."""

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        """Make it before the plugins cut the model, since the biases are found by running its blocks."""
        self._rate = config.train.router_bias_rate
        biases, routers = blueprint.router_biases if self._rate else {}, blueprint.parts.routers
        self._rows = {bias: routers.index(router) for router, bias in biases.items()}

    def update(self, job: Job, load: Tensor) -> None:
        """`load` is [routers, experts], on the host: the tokens of the global batch that each expert got."""
        for name, row in self._rows.items():
            if name not in job.shards:  # Its layer is on another rank.
                continue
            bias = job.tensor(name)
            counts = load[row, : len(bias)]
            # Whole numbers on both sides, so that rounding cannot move an expert that has just the mean.
            direction = (counts.sum() - len(counts) * counts).sign().float()
            bias.add_(to_device(direction.numpy(), bias.device), alpha=self._rate)


def balancing_problems(config: Config, blueprint: Blueprint) -> Iterator[Problem]:
    train, parts, family = config.train, blueprint.parts, blueprint.hf_config.model_type
    asked = {"train.router_z_weight": train.router_z_weight, "train.router_bias_rate": train.router_bias_rate}
    if not parts.routers or len(parts.routers) < len(parts.experts):
        cause = "the model has no router"
        if parts.experts or parts.routed:
            cause = f"the routers of {family} are no modules that return their logits and their choices"
        yield from (Problem(key, cause, "leave it out") for key, value in asked.items() if value)
    elif train.router_bias_rate and not blueprint.router_biases:
        cause = f"the routers of {family} have no buffer that shifts their choice of experts"
        yield Problem("train.router_bias_rate", cause, "leave it out, and balance with train.router_aux_weight")
    elif train.router_bias_rate and blueprint.adapted:
        cause = "it changes the routers' biases, which a LoRA adapter does not hold"
        yield Problem("train.router_bias_rate", cause, "leave it out, or train without model.lora")


def aux_loss_problems(config: Config, blueprint: Blueprint) -> Iterator[Problem]:
    weight, parts = config.train.router_aux_weight, blueprint.parts
    if weight and not parts.routers:
        yield Problem("train.router_aux_weight", "the model has no router", "leave it out")
    # A model that hands all tokens to all experts has no balance loss, unless it asks for its routers' logits.
    experts = [name for name in parts.experts if not was_dense(blueprint.model.get_submodule(name))]
    asks_for_logits = getattr(blueprint.hf_config.get_text_config(), "output_router_logits", False)
    unstacked = parts.routed or (not experts and asks_for_logits)
    lacks_routers = len(parts.routers) < len(experts) or (unstacked and not config.model._target_)
    if lacks_routers and weight != 0:
        cause = f"the balance loss of {blueprint.hf_config.model_type}'s routers cannot be computed"
        yield Problem("train.router_aux_weight", cause, "train without it: train.router_aux_weight=0")


def unbalanced_warning(config: Config, blueprint: Blueprint) -> str | None:
    """For a mixture of experts that starts from random weights, with nothing to keep its load even."""
    parts = blueprint.parts
    has_weights = (config.model.path and config.model.pretrained) or config.checkpoint.weights_only
    is_balanced = config.train.router_bias_rate or (parts.routers and aux_weight(config, blueprint))
    if has_weights or is_balanced or not (parts.experts or parts.routed):
        return None
    said = "The experts start from scratch with no load balancing, so a few of them may come to take all tokens."
    if not parts.routers:
        return said
    if blueprint.router_biases and not blueprint.adapted:
        return f"{said} This model is built for train.router_bias_rate=0.001."
    return f"{said} The usual remedy is train.router_aux_weight=0.01."
