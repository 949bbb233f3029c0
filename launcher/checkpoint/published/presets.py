"""Compare a preset's architecture with the config.json beside the weights that it is given."""

import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from omegaconf import OmegaConf

from launcher.checkpoint.describe import config_values
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.architecture import config_from, without_quantisation

HOW_IT_IS_STORED = {"architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "_name_or_path"}
# Neither these nor the ones above change what the weights compute from given tokens.
_BESIDE_THE_LOGITS = re.compile(
    r"_token_id$|dropout|pdrop|jitter|^summary_|^output_|^router_(aux|z)_loss|"
    r"^(use_cache|initializer_range|id2label|label2id|problem_type|return_dict|pretraining_tp|is_llama_config)$"
)


def differences(ours: dict[str, Any], theirs: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key that both configs have with different values."""
    for key in sorted(ours.keys() & theirs.keys() - HOW_IT_IS_STORED):
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict) and "model_type" in ours[key]:
            yield from differences(ours[key], theirs[key], f"{prefix}{key}.")
        elif ours[key] != theirs[key]:
            yield prefix + key, ours[key], theirs[key]


def is_chosen(model: ModelConfig, key: str) -> bool:
    """Whether the value under this key is the user's own, and not that of a preset which comes with the package."""
    file = files("launcher.conf") / "model" / f"{model.name}.yaml"
    preset: Any = OmegaConf.to_container(OmegaConf.create(file.read_text())) if file.is_file() else {}
    shipped = preset.get("model", preset).get("config", {})
    own = {name.split(".")[0] for name, value in model.config.items() if shipped.get(name, ...) != value}
    if own & {"rope_theta", "rope_scaling"}:
        own.add("rope_parameters")
    return key.split(".")[0] in own


def compare_preset(model: ModelConfig, hf_config: Any, stored: dict[str, Any]) -> list[str]:
    """Refuse weights that were trained for another architecture. Returns notes on the lesser differences."""
    if not model.type or not stored:
        return []
    fix = f"use model=hf model.path={model.path}, which takes the architecture from there"
    try:
        theirs = config_from(type(hf_config), without_quantisation(stored) | {"model_type": hf_config.model_type})
    except Exception as error:  # Configs validate themselves with errors of many kinds.
        cause = f"the config.json at {model.path} is not that of a {model.type} model: {' '.join(str(error).split())}"
        raise RequestError(Problem("model.path", cause, fix)) from error
    faults: list[str] = []
    notes: list[str] = []
    if stored.get("model_type", model.type) not in (model.type, hf_config.model_type):
        faults.append(f"model_type is {hf_config.model_type!r} here and {stored['model_type']!r} there")
    aliases = {key: alias for alias, key in hf_config.attribute_map.items()}
    for key, here, there in differences(config_values(hf_config), config_values(theirs)):
        if _BESIDE_THE_LOGITS.search(key.rpartition(".")[2]):
            continue
        is_deliberate = is_chosen(model, key) or is_chosen(model, aliases.get(key, key))
        said = f"{key} is {here!r} here and {there!r} there"
        if is_deliberate or _is_only_a_limit(key, hf_config):
            notes.append(said)
        else:
            faults.append(said)
    if faults:
        cause = f"the preset {model.name} is not the model at {model.path}: {'; '.join(faults)}"
        raise RequestError(Problem("model.path", cause, fix))
    return [f"the model's config differs from the one at {model.path}: {'; '.join(notes)}"] if notes else []


def is_beside_the_logits(key: str, hf_config: Any) -> bool:
    return bool(_BESIDE_THE_LOGITS.search(key.rpartition(".")[2])) or _is_only_a_limit(key, hf_config)


def _is_only_a_limit(key: str, hf_config: Any) -> bool:
    """Rotary positions of these kinds do not depend on the longest length."""
    rope = getattr(hf_config, "rope_parameters", None) or {}
    return key == "max_position_embeddings" and rope.get("rope_type") in ("default", "llama3", "linear")
