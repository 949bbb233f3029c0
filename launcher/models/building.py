"""The unsplit model, as its own code builds it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from launcher.config.schema.model import ModelConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError


def build_model(config: ModelConfig, hf_config: Any) -> Any:
    """A model that is called as a causal LM is: `model(input_ids=..., use_cache=False).logits`."""
    if not config._target_:
        trust = config.trust_remote_code
        return AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32, trust_remote_code=trust).train()
    with blaming("model._target_", f"check {config._target_}, and the arguments for it in model.args"):
        model = find_target("model._target_", config._target_)(**config.args)
    if not isinstance(model, nn.Module):
        cause = f"{config._target_} gives a {type(model).__name__}"
        raise RequestError(
            Problem("model._target_", cause, "name a subclass of nn.Module, or a function that makes one")
        )
    return as_causal_lm(model)


def as_causal_lm(model: nn.Module) -> Any:
    if not isinstance(model, PreTrainedModel):
        model.forward = partial(_like_a_causal_lm, model.forward)
    return model.float().train()


def takes_positions(model: nn.Module) -> bool:
    forward = model.forward.args[0] if isinstance(model.forward, partial) else model.forward
    return "position_ids" in inspect.signature(forward).parameters


def _like_a_causal_lm(
    forward: Callable[..., Any], input_ids: Tensor, use_cache: bool = False, position_ids: Tensor | None = None
) -> Any:
    wanted = position_ids is not None and "position_ids" in inspect.signature(forward).parameters
    result = forward(input_ids, position_ids=position_ids) if wanted else forward(input_ids)
    logits = result[0] if isinstance(result, tuple | list) else getattr(result, "logits", result)
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns a {type(result).__name__}, not a tensor or a tuple that starts with one")
    return CausalLMOutput(logits=logits)
