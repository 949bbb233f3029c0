"""What a checkpoint was made for, from its config.json. Importing this needs no torch."""

import re
from typing import Any

from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.models import hub

_CLASS_NAMES = {
    tasks.SEQUENCE_CLASSIFICATION: "ForSequenceClassification",
    tasks.TOKEN_CLASSIFICATION: "ForTokenClassification",
    tasks.IMAGE_CLASSIFICATION: "ForImageClassification",
    tasks.MASKED_LM: "ForMaskedLM",
}
_OF_SOUND = re.compile("num_mel_bins|input_feat_per_channel|sampling_rate")
_OF_IMAGES = re.compile("vision|visual|vq_config|image_token")


def described(model: ModelConfig) -> dict[str, Any]:
    """The values of the model's config, as far as its files and the request give them."""
    has_file = model.path and not model.type and not model._target_
    return (
        hub.stored_config(hub.description_folder(str(model.path), model.revision)) if has_file else {}
    ) | model.config


def saved_task(values: dict[str, Any]) -> str:
    """The task of the class in a config's `architectures`."""
    names = " ".join(values.get("architectures") or ())
    for task, ending in _CLASS_NAMES.items():
        if ending in names:
            return task
    if values.get("is_encoder_decoder") and not any(map(_OF_IMAGES.search, values)):
        return tasks.SPEECH if any(map(_OF_SOUND.search, values)) else tasks.SEQ2SEQ
    return tasks.IMAGE_TEXT if any(map(_OF_IMAGES.search, values)) else tasks.CAUSAL_LM


def is_also_causal(task: str, values: dict[str, Any]) -> bool:
    """Whether a checkpoint of this task holds a decoder that can be trained on plain text."""
    if task in (tasks.CAUSAL_LM, tasks.IMAGE_TEXT) or values.get("is_decoder") or values.get("causal"):
        return True
    if task in (tasks.MASKED_LM, tasks.IMAGE_CLASSIFICATION, tasks.SPEECH):
        return False
    from transformers.models.auto import modeling_auto

    model_type = values.get("model_type")
    is_encoder = task != tasks.SEQ2SEQ and model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder
