"""From the `model` section to a transformers config."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from launcher.config.schema.model import ModelConfig
from launcher.config.targets import blaming
from launcher.errors import Problem, RequestError, refuse

# Read by the models, though the default config of many lacks them.
_OPTIONAL_KEYS = {"head_dim", "rope_theta", "rope_scaling", "layer_types", "pad_token_id"}
_RANDOM_KEY = re.compile(r"^(?!summary_|classifier_).*(dropout|pdrop|layerdrop|drop_path|jitter)")
OWN_MODEL = "own_model"


class OwnModelConfig(transformers.PreTrainedConfig):
    """What checkpoints record of a `model._target_`."""

    model_type = OWN_MODEL


def load_architecture(model: ModelConfig) -> Any:
    """The preset's architecture or the one at `model.path`, with `model.config` on top."""
    if model._target_:
        return OwnModelConfig(target=model._target_, args=model.args)
    for key in ("args", "input_shape"):
        if getattr(model, key):
            raise RequestError(Problem(f"model.{key}", "is for a model of your own", "set model._target_ too"))
    stored = {} if model.type else _stored_config(model)
    config_class = _config_class(model, stored)
    values = _overridden(stored, model.config, config_class)
    try:
        config = config_class.from_dict(values)
    except Exception as error:
        cause, fix = " ".join(str(error).split()), f"give values that fit a {config_class.model_type} model"
        raise RequestError(Problem("model.config", cause, fix)) from error
    if model.trust_remote_code:
        config.name_or_path = model.path or ""
    for key in random_settings(config):
        if key.endswith("layerdrop"):
            cause = "each rank would skip other layers"
            raise RequestError(Problem(f"model.config.{key}", cause, f"set model.config.{key}=0.0"))
    return config


def random_settings(hf_config: Any) -> list[str]:
    """The keys under `model.config` that make the forward pass on text random."""

    def search(values: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in values.items():
            if isinstance(value, dict) and not re.search("vision|audio", key):
                yield from search(value, f"{prefix}{key}.")
            elif _RANDOM_KEY.search(str(key)) and isinstance(value, float) and value > 0:
                yield prefix + key

    return [] if hf_config.model_type == OWN_MODEL else list(search(hf_config.to_dict(), ""))


def _config_class(model: ModelConfig, stored: dict[str, Any]) -> Any:
    model_type, own_code = model.type or stored.get("model_type"), stored.get("auto_map") or {}
    has_code = "AutoConfig" in own_code and "AutoModelForCausalLM" in own_code
    if has_code and model.trust_remote_code:
        with blaming("model.path", "its code must work with the installed transformers"):
            return get_class_from_dynamic_module(own_code["AutoConfig"], model.path)
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.CONFIG_MAPPING[model_type]
    if has_code:
        cause = f"{model.path} comes with Python code of its own, which must run to build the model"
        raise RequestError(Problem("model.trust_remote_code", cause, "read that code, then set it to true"))
    cause = f"transformers {transformers.__version__} has no causal language model of type {model_type!r}"
    key = "model.type" if model.type else "model.path"
    raise RequestError(Problem(key, cause, "name a causal LM, or upgrade transformers"))


def _stored_config(model: ModelConfig) -> dict[str, Any]:
    if not model.path:
        raise RequestError(Problem("model.path", "model=hf needs a model", "set model.path to a hub id or a folder"))
    if Path(model.path).is_dir() and not Path(model.path, "config.json").is_file():
        fix = "name a folder written by save_pretrained or `launch export`"
        raise RequestError(Problem("model.path", f"{model.path} holds no config.json", fix))
    try:
        return transformers.PreTrainedConfig.get_config_dict(model.path)[0]
    except (OSError, ValueError) as error:
        raise RequestError(
            Problem(
                "model.path",
                f"cannot find the model {model.path!r}: {str(error).splitlines()[0]}",
                "name a folder or a hub id; for a gated model run `hf auth login`",
            )
        ) from error


def _overridden(stored: dict[str, Any], overrides: dict[str, Any], config_class: Any) -> dict[str, Any]:
    defaults = config_class().to_dict()
    known = {*stored, *defaults, *config_class.attribute_map, *_OPTIONAL_KEYS}
    refuse(_unknown_key(key, known, config_class.model_type) for key in overrides if key.split(".")[0] not in known)
    values = merged(stored, {config_class.attribute_map.get(key, key): value for key, value in overrides.items()})
    if "rope_theta" in overrides and isinstance(values.get("rope_parameters"), dict):
        values["rope_parameters"] = values["rope_parameters"] | {"rope_theta": values.pop("rope_theta")}
    layers = values.get("num_hidden_layers")
    if stored.get("layer_types") and "layer_types" not in overrides and isinstance(layers, int):
        values["layer_types"] = (stored["layer_types"] * layers)[:layers]
    return values


def merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`values` with `changes` on top, at any depth. A key with dots names a value further in."""
    values = dict(values)
    for path, value in changes.items():
        key, _, inner = str(path).partition(".")
        value = {inner: value} if inner else value
        values[key] = merged(values.get(key) or {}, value) if isinstance(value, dict) else value
    return values


def _unknown_key(key: str, known: set[str], model_type: str) -> Problem:
    nearest = get_close_matches(key, known, n=1)
    fix = f"did you mean model.config.{nearest[0]}?" if nearest else "use a key of the model's config.json"
    return Problem(f"model.config.{key}", f"a {model_type} config has no such key", fix)
