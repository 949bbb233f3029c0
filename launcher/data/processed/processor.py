"""The model's processor, named at once and loaded only when it is needed."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.config.schema.model import ModelConfig
from launcher.data.tokenizer import Tokenizer
from launcher.errors import Problem, RequestError, first_line
from launcher.models import hub
from launcher.models.processors import PROCESSOR_FILES, load_processor, parts_of

_FIX = "set model.tokenizer to a hub id or a folder that has the processor's files"
_ALONE = {"tokenizer": "AutoTokenizer", "image_processor": "AutoImageProcessor"}
_EXTRAS = {"image_processor": ("images", ["PIL"]), "feature_extractor": ("audio", ["soundfile", "soxr"])}


class Processor(Tokenizer):
    """That at `model.tokenizer`, or else at `model.path`, with those `parts` that a task uses."""

    def __init__(self, model: ModelConfig, settings: Mapping[str, Any], parts: tuple[str, ...]) -> None:
        if model.tokenizer == "bytes" or not (model.tokenizer or model.path):
            cause = f"these rows need the model's own {parts[-1].replace('_', ' ')}, and {model.name} has none"
            raise RequestError(Problem("model.tokenizer", cause, _FIX))
        super().__init__(model)
        self._settings, self._parts = dict(settings), parts
        extra, modules = _EXTRAS.get(parts[-1], ("", []))
        if missing := [module for module in modules if not find_spec(module)]:
            cause = f"reading {extra} needs {' and '.join(missing)}, which this Python lacks"
            raise RequestError(Problem("data", cause, f"pip install 'parallel-launcher[{extra}]'"))

    @cached_property
    def folder(self) -> Path:
        return hub.cached_folder(self.name, self._revision, ("tokenizer_config.json", *PROCESSOR_FILES)) or (
            hub.description_folder(self.name, self._revision)
        )

    def identity(self) -> object:
        return [super().identity() if "tokenizer" in self._parts else None, self.settings()]

    def settings(self) -> object:
        """All that decides what becomes of an image or a recording, wherever the files lie."""
        files = [file for name in PROCESSOR_FILES if (file := self.folder / name).is_file()]
        return [[hashlib.sha256(file.read_bytes()).hexdigest() for file in files], self._settings]

    def load(self) -> None:
        """Before several threads use it. A tokenizer's first call resets any truncation that its files ask for."""
        if "tokenizer" in self._parts:
            self.loaded("a")
        else:
            self.whole  # noqa: B018

    @cached_property
    def whole(self) -> Any:
        auto = _ALONE[self._parts[0]] if len(self._parts) == 1 else "AutoProcessor"
        try:
            whole = load_processor(self.folder, auto, self._settings, self._trusted)
        except RequestError:
            raise
        except Exception as error:  # Each backend has errors of its own.
            cause = f"no processor could be loaded from {self.name}: {first_line(error)}"
            fix = "install what it needs" if isinstance(error, ImportError) else _FIX
            fix = f"check data.processor, or {fix}" if self._settings else fix
            raise RequestError(Problem("model.tokenizer", cause, fix)) from error
        if missing := [part for part in self._parts if part not in parts_of(whole)]:
            raise RequestError(Problem("model.tokenizer", f"{self.name} has no {missing[0].replace('_', ' ')}", _FIX))
        return whole

    @cached_property
    def loaded(self) -> Any:
        """Its tokenizer, with the chat template that the processor would use."""
        tokenizer = parts_of(self.whole)["tokenizer"]
        self._check_vocabulary(tokenizer)
        tokenizer.chat_template = getattr(self.whole, "chat_template", None) or tokenizer.chat_template
        return tokenizer
