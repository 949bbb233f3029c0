"""The unsplit model, as its own code builds it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from launcher.compat.transformers import experts_implementation
from launcher.config.schema.model import ModelConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError
from launcher.models.analysis.trace import is_experts
from launcher.models.scoring import check_has_classifier, scoring_each_token


def auto_class(model_type: str | None) -> Any:
    """The auto class of transformers whose model of this type predicts text, or None. A causal LM goes first."""
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM if model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES else None


def auto_class_of(config: ModelConfig, hf_config: Any) -> Any:
    """The same for a model that may come with code of its own, or that `model.task` asks for."""
    if config.task:
        check_has_classifier(config, hf_config)
        return AutoModelForSequenceClassification
    if config.trust_remote_code and "AutoModelForCausalLM" in (getattr(hf_config, "auto_map", None) or {}):
        return AutoModelForCausalLM
    # The causal LM of this type finds none of its weights in the folder of the whole model.
    if hf_config.architectures == ["Emu3ForConditionalGeneration"]:
        return AutoModelForMultimodalLM
    return auto_class(hf_config.model_type) or AutoModelForCausalLM


def has_towers(hf_config: Any) -> bool:
    """Whether the model has parts for other inputs than text."""
    return hf_config.get_text_config() is not hf_config or auto_class(hf_config.model_type) is AutoModelForMultimodalLM


def code_revision(config: ModelConfig, auto_map: dict[str, Any]) -> dict[str, str]:
    """Holds a model's own code to the commit of its other files, unless that code lies in another repository."""
    is_its_own = "AutoModelForCausalLM" in auto_map and not any("--" in str(name) for name in auto_map.values())
    return {"code_revision": config.revision} if config.revision and config.trust_remote_code and is_its_own else {}


def build_model(config: ModelConfig, hf_config: Any) -> Any:
    """A model that is called as a causal LM is: `model(input_ids=..., use_cache=False).logits`."""
    if not config._target_:
        auto = auto_class_of(config, hf_config)
        if auto is AutoModelForMultimodalLM and hf_config.is_encoder_decoder:
            cause = f"{hf_config.model_type} is an encoder-decoder model, whose decoder does not run on text alone"
            raise RequestError(Problem("model.path", cause, "name a model that predicts text from the text before it"))
        options = code_revision(config, getattr(hf_config, "auto_map", None) or {})
        model = auto.from_config(hf_config, dtype=torch.float32, trust_remote_code=config.trust_remote_code, **options)
        return (scoring_each_token(model) if config.task else model).train()
    with blaming("model._target_", f"check {config._target_}, and the arguments for it in model.args"):
        model = find_target("model._target_", config._target_)(**config.args)
    if not isinstance(model, nn.Module):
        cause = f"{config._target_} gives a {type(model).__name__}"
        raise RequestError(
            Problem("model._target_", cause, "name a subclass of nn.Module, or a function that makes one")
        )
    return as_causal_lm(model, config)


def experts_option(model: nn.Module) -> dict[str, str]:
    """Makes `from_pretrained` run the experts as `model` does. The grouped matmul takes only some widths."""
    is_eager = any(experts_implementation(module) == "eager" for module in model.modules() if is_experts(module))
    return {"experts_implementation": "eager"} if is_eager else {}


def as_causal_lm(model: nn.Module, config: ModelConfig) -> Any:
    if not isinstance(model, PreTrainedModel):
        model.forward = partial(_like_a_causal_lm, model.forward)
    elif config.task:
        scoring_each_token(model)
    return model.float().train()


def _like_a_causal_lm(
    forward: Callable[..., Any], input_ids: Tensor, use_cache: bool = False, position_ids: Tensor | None = None
) -> Any:
    wanted = position_ids is not None and "position_ids" in inspect.signature(forward).parameters
    result = forward(input_ids, position_ids=position_ids) if wanted else forward(input_ids)
    logits = result[0] if isinstance(result, tuple | list) else getattr(result, "logits", result)
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns a {type(result).__name__}, not a tensor or a tuple that starts with one")
    return CausalLMOutput(logits=logits)
