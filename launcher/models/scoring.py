"""A sequence classifier with one label, made to look like a language model with one output a token."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError

SCORE = "score"
"""The head of every decoder-only classifier of transformers."""
_FIX = "name a decoder-only model that AutoModelForSequenceClassification builds, such as a Llama, Qwen or GPT-2"


def is_classifier(class_name: str) -> bool:
    return class_name.endswith("ForSequenceClassification")


def saved_as_classifier(stored_config: dict[str, Any]) -> bool:
    return any(map(is_classifier, stored_config.get("architectures") or ()))


def check_has_classifier(config: ModelConfig, hf_config: Any) -> None:
    if config.trust_remote_code and getattr(hf_config, "auto_map", None):
        cause = f"a classifier is built by transformers' own code, not by that which comes with {config.path}"
        raise RequestError(Problem("model.trust_remote_code", cause, "set it to false"))
    if hf_config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        cause = f"transformers has no sequence classifier of type {hf_config.model_type!r}"
        raise RequestError(Problem("model.task", cause, _FIX))


def scoring_each_token(model: Any) -> Any:
    """The model's own forward keeps only the score of the last token that is no padding. The objective picks that."""
    if not is_classifier(type(model).__name__):
        cause = f"the model is a {type(model).__name__}, which is no sequence classifier"
        raise RequestError(Problem("model.task", cause, "make it with AutoModelForSequenceClassification"))
    if not isinstance(getattr(model, SCORE, None), nn.Linear) or model.config.is_encoder_decoder:
        cause = f"{type(model).__name__} is no decoder that scores a row's last token with one linear layer"
        raise RequestError(Problem("model.task", cause, _FIX))
    if not isinstance(model.forward, partial):
        model.forward = partial(_score_each_token, model.forward)
    return model


def _score_each_token(
    own_forward: Any, input_ids: Tensor, use_cache: bool = False, position_ids: Tensor | None = None, **inputs: Any
) -> Any:
    model = own_forward.__self__
    if position_ids is not None and "position_ids" in inspect.signature(own_forward).parameters:
        inputs["position_ids"] = position_ids
    hidden = model.base_model(input_ids=input_ids, use_cache=use_cache, **inputs).last_hidden_state
    return CausalLMOutput(logits=model.score(hidden))  # [rows, tokens, 1]
