"""From the `model` section to a transformers config."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError, refuse

# Read by the models, though the default config of many lacks them.
_OPTIONAL_KEYS = {"head_dim", "rope_theta", "rope_scaling", "layer_types", "pad_token_id"}


def load_architecture(model: ModelConfig) -> Any:
    """The preset's architecture or the one at `model.path`, with `model.config` on top."""
    stored = {} if model.type else _stored_config(model)
    model_type = model.type or stored.get("model_type")
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise RequestError(
            Problem(
                "model.type" if model.type else "model.path",
                f"transformers {transformers.__version__} has no causal language model of type {model_type!r}",
                "name a causal LM, or upgrade transformers",
            )
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    values = _overridden(stored, model.config, config_class)
    try:
        return config_class.from_dict(values)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise RequestError(Problem("model.config", cause, f"give values that fit a {model_type} model")) from error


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
    known = {*stored, *config_class().to_dict(), *config_class.attribute_map, *_OPTIONAL_KEYS}
    refuse(_unknown_key(key, known, config_class.model_type) for key in overrides if key not in known)
    values = dict(stored)
    for key, value in overrides.items():
        key = config_class.attribute_map.get(key, key)
        merge = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if merge else value
    if "rope_theta" in overrides and isinstance(values.get("rope_parameters"), dict):
        values["rope_parameters"] = values["rope_parameters"] | {"rope_theta": values.pop("rope_theta")}
    layers = values.get("num_hidden_layers")
    if stored.get("layer_types") and "layer_types" not in overrides and isinstance(layers, int):
        values["layer_types"] = (stored["layer_types"] * layers)[:layers]
    return values


def _unknown_key(key: str, known: set[str], model_type: str) -> Problem:
    nearest = get_close_matches(key, known, n=1)
    fix = f"did you mean model.config.{nearest[0]}?" if nearest else "use a key of the model's config.json"
    return Problem(f"model.config.{key}", f"a {model_type} config has no such key", fix)
