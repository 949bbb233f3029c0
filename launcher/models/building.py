"""The unsplit model, as its own code builds it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto import modeling_auto
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from launcher.compat.transformers import experts_implementation
from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.config.targets import blaming, find_target
from launcher.errors import Problem, RequestError
from launcher.models.analysis.trace import is_experts
from launcher.models.named_inputs import PAIR_INPUT
from launcher.models.scoring import check_has_classifier, scoring_each_token


def auto_class(model_type: str | None) -> Any:
    """The auto class of transformers whose model of this type predicts text, or None. A causal LM goes first."""
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM if model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES else None


def auto_class_of(config: ModelConfig, hf_config: Any) -> Any:
    """The same for a model that may come with code of its own, or that `model.task` asks for."""
    if config.task == tasks.REWARD:
        check_has_classifier(config, hf_config)
    if config.task not in (None, tasks.CAUSAL_LM):
        return _auto_class_for(config, hf_config)
    if config.trust_remote_code and "AutoModelForCausalLM" in (getattr(hf_config, "auto_map", None) or {}):
        return AutoModelForCausalLM
    # The causal LM of this type finds none of its weights in the folder of the whole model.
    if hf_config.architectures == ["Emu3ForConditionalGeneration"]:
        return AutoModelForMultimodalLM
    return auto_class(hf_config.model_type) or AutoModelForCausalLM


def tasks_of_type(model_type: str | None) -> list[str]:
    """The tasks for which transformers has a model of this type."""
    names = {task: f"MODEL_FOR_{task.upper()}_MAPPING_NAMES" for task in tasks.AUTO_CLASSES if task != tasks.REWARD}
    names |= {tasks.SEQ2SEQ: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"}
    names |= {tasks.SPEECH: "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"}
    return [task for task, name in names.items() if model_type in getattr(modeling_auto, name)]


def _auto_class_for(config: ModelConfig, hf_config: Any) -> Any:
    task, name = config.task, tasks.AUTO_CLASSES[str(config.task)]
    comes_with_it = config.trust_remote_code and name in (getattr(hf_config, "auto_map", None) or {})
    known = tasks_of_type(hf_config.model_type)
    if task != tasks.REWARD and task not in known and not comes_with_it:
        cause = f"transformers has no {hf_config.model_type} model for {task}"
        raise RequestError(Problem("model.task", cause, f"use one of: {', '.join(known)}"))
    if task == tasks.IMAGE_TEXT and hf_config.is_encoder_decoder:
        cause = f"{hf_config.model_type} reads images with an encoder-decoder, whose labels are not the row's tokens"
        raise RequestError(Problem("model.path", cause, "name an image-text model that is a decoder with a tower"))
    return getattr(transformers, name)


def has_towers(hf_config: Any) -> bool:
    """Whether the model has parts for other inputs than text."""
    return hf_config.get_text_config() is not hf_config or auto_class(hf_config.model_type) is AutoModelForMultimodalLM


def code_revision(config: ModelConfig, auto_map: dict[str, Any]) -> dict[str, str]:
    """Holds a model's own code to the commit of its other files, unless that code lies in another repository."""
    is_its_own = "AutoModelForCausalLM" in auto_map and not any("--" in str(name) for name in auto_map.values())
    return {"code_revision": config.revision} if config.revision and config.trust_remote_code and is_its_own else {}


def build_model(config: ModelConfig, hf_config: Any) -> Any:
    """A model that is called as those of transformers are: with named arguments, for a result that has `logits`."""
    if not config._target_:
        auto = auto_class_of(config, hf_config)
        if auto is AutoModelForMultimodalLM and hf_config.is_encoder_decoder:
            cause = f"{hf_config.model_type} is an encoder-decoder model, whose decoder does not run on text alone"
            raise RequestError(Problem("model.path", cause, "name a decoder, or give this one's model.task"))
        hears = hf_config.is_encoder_decoder and tasks.SPEECH in tasks_of_type(hf_config.model_type)
        if hears and config.task is None:
            cause = f"as a causal LM, a {hf_config.model_type} model would never hear any audio"
            raise RequestError(Problem("model.task", cause, f"set model.task={tasks.SPEECH}"))
        options = code_revision(config, getattr(hf_config, "auto_map", None) or {})
        model = auto.from_config(hf_config, dtype=torch.float32, trust_remote_code=config.trust_remote_code, **options)
        return (scoring_each_token(model) if config.task == tasks.REWARD else model).train()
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
        is_text = config.task in tasks.TEXT_ONLY and not config.input_shape
        model.forward = partial(_like_a_causal_lm if is_text else _with_named_inputs, model.forward)
    elif config.task == tasks.REWARD:
        scoring_each_token(model)
    return model.float().train()


def _like_a_causal_lm(
    forward: Callable[..., Any], input_ids: Tensor, use_cache: bool = False, position_ids: Tensor | None = None
) -> Any:
    wanted = position_ids is not None and "position_ids" in inspect.signature(forward).parameters
    return _with_logits(forward(input_ids, position_ids=position_ids) if wanted else forward(input_ids))


def _with_named_inputs(forward: Callable[..., Any], /, **inputs: Any) -> Any:
    return _with_logits(forward(inputs[PAIR_INPUT]) if inputs.keys() == {PAIR_INPUT} else forward(**inputs))


def _with_logits(result: Any) -> Any:
    if isinstance(result, Mapping):
        result = result.get("logits", result)
    logits = result[0] if isinstance(result, tuple | list) else getattr(result, "logits", result)
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns a {type(result).__name__}, not a tensor or a tuple that starts with one")
    return CausalLMOutput(logits=logits)
