"""A model's own processor, with the settings of `data.processor`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.config.keys import choose_from
from launcher.errors import Problem, refuse

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PARTS = ("tokenizer", "image_processor", "feature_extractor")


def load_processor(folder: Path, auto: str, settings: Mapping[str, Any], trusted: bool) -> Any:
    """`auto` is the name of an auto class of transformers."""
    import transformers

    from launcher.compat.transformers_processors import without_videos

    with without_videos() as stand_ins, _without_advice():
        options = copy.deepcopy(dict(settings)) | (stand_ins if auto == "AutoProcessor" else {})
        processor = getattr(transformers, auto).from_pretrained(folder, trust_remote_code=trusted, **options)
    refuse(_setting_problems(processor, settings))
    return processor


def parts_of(processor: Any) -> dict[str, Any]:
    """By their names in a processor that has several parts. That one is itself among them, as `processor`."""
    from transformers import ImageProcessingMixin, PreTrainedTokenizerBase, ProcessorMixin

    if isinstance(processor, ProcessorMixin):
        parts = {name: part for name in _PARTS if (part := getattr(processor, name, None)) is not None}
        return parts | {"processor": processor}
    if isinstance(processor, PreTrainedTokenizerBase):
        return {"tokenizer": processor}
    return {"image_processor" if isinstance(processor, ImageProcessingMixin) else "feature_extractor": processor}


def settings_of(part: Any) -> set[str]:
    declared = getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
    properties = [name for name, value in vars(type(part)).items() if isinstance(value, property) and value.fset]
    return {name for name in (*vars(part), *declared, *properties) if not name.startswith("_")}


def _setting_problems(processor: Any, settings: Mapping[str, Any]) -> Iterator[Problem]:
    """transformers passes over a setting that it does not know."""
    known = {name for part in parts_of(processor).values() for name in settings_of(part)} - set(_PARTS)
    fixed = getattr(processor, "images_kwargs", None) or {}
    for name, value in settings.items():
        key, kind = f"data.processor.{name}", type(processor).__name__
        if name == "chat_template":
            yield Problem(key, "is not set here", "name its file with data.chat_template")
        elif name not in known:
            yield Problem(key, f"a {kind} has no such setting", choose_from(str(name), sorted(known)))
        elif fixed.get(name, value) != value:
            yield Problem(key, f"a {kind} uses {fixed[name]}, whatever its files say", "leave it out")


@contextmanager
def _without_advice() -> Iterator[None]:
    """Every rank would advise installing torchvision."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
