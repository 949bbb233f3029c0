"""The model's tokenizer, named at once and loaded only if something must be tokenised."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.schema.model import ModelConfig
from launcher.data.arrays import Ints
from launcher.data.cache import identify
from launcher.errors import Problem, RequestError, first_line

_FILES = ["tokenizer*", "*.model", "*.tiktoken", "vocab*", "merges.txt", "*_tokens*.json"]
_FILES += ["chat_template*", "additional_chat_templates/*"]
_FIX = "set model.tokenizer to a hub id, a folder or `bytes`, or train on token ids with data=tokens"


class Tokenizer:
    """`bytes`, or the Hugging Face tokenizer at `model.tokenizer`, or else at `model.path`."""

    def __init__(self, model: ModelConfig) -> None:
        name = model.tokenizer or model.path
        if name is None:
            raise RequestError(Problem("model.tokenizer", f"the model {model.name} has no tokenizer", _FIX))
        self.name, self._trusted = name, model.trust_remote_code
        self._revision = model.revision if name == model.path else None
        self.is_bytes = model.tokenizer == "bytes"

    def identity(self) -> object:
        """Changes when the tokenizer's files do. Once they are on this machine, nothing is loaded or fetched."""
        if self.is_bytes:
            return "bytes"
        if not self._local_files():
            self.loaded  # noqa: B018 (downloads them)
        return identify(self._local_files()) or self.name

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        try:
            where = self._folder() or self.name
            tokenizer = AutoTokenizer.from_pretrained(where, revision=self._revision, trust_remote_code=self._trusted)
        except Exception as error:  # Each backend has errors of its own, and `tokenizers` raises a bare Exception.
            cause = f"no tokenizer could be loaded from {self.name}: {first_line(error)}"
            raise RequestError(Problem("model.tokenizer", cause, _FIX)) from error
        self._check_vocabulary(tokenizer)
        return tokenizer

    def _check_vocabulary(self, tokenizer: Any) -> None:
        # For a folder with a model alone, transformers makes up a tokenizer with an empty vocabulary.
        if not set(tokenizer.encode("a b", add_special_tokens=False)) - set(tokenizer.all_special_ids):
            raise RequestError(Problem("model.tokenizer", f"{self.name} has no tokenizer files", _FIX))

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        """The tokens of each text, with none added."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int64) for text in texts]
        encoded = self.loaded(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, np.int64) for ids in encoded["input_ids"]]

    @cached_property
    def document_marks(self) -> tuple[int | None, int | None]:
        """The token that opens a document, if the tokenizer adds one by itself, and the token that closes it."""
        if self.is_bytes:
            return None, None
        first = self.loaded.encode("a")[0]
        return first if first in self.loaded.all_special_ids else None, self.loaded.eos_token_id

    def _folder(self) -> Path | None:
        """Also that of a hub id whose tokenizer is in the cache, so that no rank asks the hub."""
        from launcher.models.hub import cached_folder

        return cached_folder(self.name, self._revision, ("tokenizer_config.json", "tokenizer.json"))

    def _local_files(self) -> list[Path]:
        folder = self._folder()
        return sorted({file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()}) if folder else []
