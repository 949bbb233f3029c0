"""From the `model` section to a transformers config."""

import copy
import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.config.targets import blaming
from launcher.errors import Problem, RequestError, refuse
from launcher.models import hub
from launcher.models.building import auto_class, code_revision, tasks_of_type
from launcher.models.rope import with_one_rope

# Read by the models, though the default config of many lacks them.
_TEXT_KEYS = {"head_dim", "rope_theta", "rope_scaling", "layer_types"}
_OPTIONAL_KEYS = {*_TEXT_KEYS, "pad_token_id", "num_labels"}
_RANDOM_KEY = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
_SLIP = 0.93  # How alike two keys are that differ by a letter or so.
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
    stored = {} if model.type else without_quantisation(_stored_config(model))
    config_class = _config_class(model, stored)
    values = _overridden(stored, model.config, config_class)
    try:
        config = config_class.from_dict(values)
    except Exception as error:
        cause, fix = " ".join(str(error).split()), f"give values that fit a {config_class.model_type} model"
        raise RequestError(Problem("model.config", cause, fix)) from error
    if model.task == tasks.REWARD:
        config.num_labels = 1
    if "id2label" in model.config and "label2id" not in model.config:
        config.label2id = {name: number for number, name in config.id2label.items()}
    if model.trust_remote_code:
        config.name_or_path = model.path or ""
    for key in random_settings(config, model.task):
        if key.endswith("layerdrop"):
            cause = "each rank would skip other layers"
            raise RequestError(Problem(f"model.config.{key}", cause, f"set model.config.{key}=0.0"))
    return config


def config_from(config_class: Any, values: dict[str, Any]) -> Any:
    """From what a config.json holds. JSON has no infinity, so transformers writes such a number as an object."""

    def as_float(entry: dict[str, Any]) -> Any:
        return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry

    return config_class.from_dict(json.loads(json.dumps(values), object_hook=as_float))


def without_quantisation(values: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model with plain weights, which is what is trained and exported."""
    return {
        key: without_quantisation(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in ("quantization_config", "compression_config")
    }


def random_settings(hf_config: Any, task: str | None = None) -> list[str]:
    """The keys under `model.config` that make the forward pass of this task random."""
    unused = "vision|audio|^summary_|^classifier_" if task in tasks.TEXT_ONLY else "audio|^summary_"

    def search(values: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in values.items():
            if re.search(unused, str(key)):
                continue
            if isinstance(value, dict):
                yield from search(value, f"{prefix}{key}.")
            elif _RANDOM_KEY.search(str(key)) and isinstance(value, float) and value > 0:
                yield prefix + key

    return [] if hf_config.model_type == OWN_MODEL else list(search(hf_config.to_dict(), ""))


def _config_class(model: ModelConfig, stored: dict[str, Any]) -> Any:
    model_type, own_code = model.type or stored.get("model_type"), stored.get("auto_map") or {}
    has_code = "AutoConfig" in own_code and "AutoModelForCausalLM" in own_code
    if has_code and model.trust_remote_code:
        with blaming("model.path", "its code must work with the installed transformers"):
            return get_class_from_dynamic_module(own_code["AutoConfig"], model.path, **code_revision(model, own_code))
    known = tasks_of_type(model_type)
    if auto_class(model_type) or (known and model.task not in (None, tasks.CAUSAL_LM)):
        return transformers.CONFIG_MAPPING[model_type]
    if known and not has_code:
        raise RequestError(Problem("model.task", f"{model_type} is no causal LM", f"use one of: {', '.join(known)}"))
    if has_code:
        cause = f"{model.path} comes with Python code of its own, which must run to build the model"
        raise RequestError(Problem("model.trust_remote_code", cause, "read that code, then set it to true"))
    cause = f"transformers {transformers.__version__} has no model to train of type {model_type!r}"
    key = "model.type" if model.type else "model.path"
    raise RequestError(Problem(key, cause, "name another model, or upgrade transformers"))


def _stored_config(model: ModelConfig) -> dict[str, Any]:
    if not model.path:
        raise RequestError(Problem("model.path", "model=hf needs a model", "set model.path to a hub id or a folder"))
    folder = hub.description_folder(model.path, model.revision)
    if not hub.stored_config(folder):
        fix = "name a folder written by save_pretrained or `launch export`"
        raise RequestError(Problem("model.path", f"{model.path} holds no config.json", fix))
    return transformers.PreTrainedConfig.get_config_dict(folder)[0]


def _overridden(stored: dict[str, Any], overrides: dict[str, Any], config_class: Any) -> dict[str, Any]:
    defaults = config_class().to_dict()
    known = {*stored, *defaults, *config_class.attribute_map, *_OPTIONAL_KEYS}
    # Qwen2-VL's published config has the text model's keys at the top.
    has_text_config = "text_config" in (stored or config_class.sub_configs)
    if "vocab_size" in overrides and has_text_config:
        # A composite model takes the size of its embeddings from the text model's config.
        overrides = {"text_config.vocab_size": overrides["vocab_size"]} | overrides
        if "vocab_size" not in known:
            del overrides["vocab_size"]
    if has_text_config:
        # Nothing would read these at the top.
        inner = _TEXT_KEYS - {*stored, *defaults}
        overrides = {f"text_config.{key}" if key.split(".")[0] in inner else key: one for key, one in overrides.items()}
    refuse(_unknown_key(key, known, config_class.model_type) for key in overrides if key.split(".")[0] not in known)
    changes = {config_class.attribute_map.get(key, key): value for key, value in overrides.items()}
    values = merged(_without_other_spellings(stored, changes, config_class), changes)
    nested = merged({}, changes)
    values = with_one_rope(values, stored, nested, "model.config")
    if text_changes := nested.get("text_config"):
        text = values["text_config"], stored.get("text_config") or {}, text_changes
        values["text_config"] = with_one_rope(*text, "model.config.text_config")
    refuse(_unknown_inner_keys(stored, nested, config_class))
    layers = values.get("num_hidden_layers")
    if stored.get("layer_types") and "layer_types" not in overrides and isinstance(layers, int):
        values["layer_types"] = (stored["layer_types"] * layers)[:layers]
    return values


def _without_other_spellings(stored: dict[str, Any], changes: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """A config that transformers 4 can read too holds some values twice, and the old name would win over a change."""
    stale = {alias for alias, key in config_class.attribute_map.items() if key in changes and alias != key}
    if "id2label" in changes or changes.get("num_labels") not in (None, len(stored.get("id2label") or ())):
        stale |= {"id2label", "label2id", "num_labels", "problem_type"}
    return {key: value for key, value in stored.items() if key not in stale}


def merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`values` with `changes` on top, at any depth. A key with dots names a value further in."""
    values = dict(values)
    for path, value in changes.items():
        key, _, inner = str(path).partition(".")
        value = {inner: value} if inner else value
        values[key] = merged(values.get(key) or {}, value) if isinstance(value, dict) else value
    return values


def _unknown_inner_keys(stored: dict[str, Any], changes: dict[str, Any], config_class: Any) -> Iterator[Problem]:
    """In the parts of a config. With no stored part to say which keys it has, only what looks like a slip counts."""
    parts = [name for name in config_class.sub_configs if isinstance(changes.get(name), dict)]
    if not parts:
        return
    blanks = {name: {key: one for key, one in changes[name].items() if key == "model_type"} for name in parts}
    try:
        whole = config_class.from_dict(copy.deepcopy(stored) or blanks)
    except Exception:  # The changes may be what makes it valid.
        return
    for name in parts:
        part = getattr(whole, name)
        if isinstance(part, transformers.PreTrainedConfig):
            known = {*(stored.get(name) or ()), *part.to_dict(), *part.attribute_map, *_OPTIONAL_KEYS}
            unknown = [key for key in changes[name] if key not in known and not hasattr(part, key)]
            if not stored.get(name):
                unknown = [key for key in unknown if get_close_matches(key, known, cutoff=_SLIP)]
            yield from (_unknown_key(key, known, part.model_type, f"model.config.{name}") for key in unknown)


def _unknown_key(key: str, known: set[str], model_type: str, section: str = "model.config") -> Problem:
    nearest = get_close_matches(key, known, n=1)
    fix = f"did you mean {section}.{nearest[0]}?" if nearest else "use a key of the model's config.json"
    return Problem(f"{section}.{key}", f"a {model_type} config has no such key", fix)
