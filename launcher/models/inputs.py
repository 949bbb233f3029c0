"""Rows of a model's keyword arguments, joined into the arguments of one call."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.config import tasks
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import IGNORED, MADE_UP, PAIR_INPUT, NamedInputs, stacked

_TOKENS, _TARGET_TOKENS = 7, 5
_GIVE_EXAMPLE = "give parallelize one of the rows as its example"
_SAME_SHAPE = "give all rows the same shape there, or add an attention_mask; or use train.micro_batch=1"


class ModelInputs:
    """For every task whose rows are more than tokens."""

    def __init__(self, model: Any, task: str, example: NamedInputs | None) -> None:
        self.task, self._config = task, getattr(model, "config", None)
        self._is_own = isinstance(model.forward, partial)
        taken = inspect.signature(model.forward.args[0] if self._is_own else model.forward).parameters.values()
        self._names = {one.name for one in taken} | {PAIR_INPUT}
        self._takes_any = (self._is_own or task == tasks.IMAGE_TEXT) and any(p.kind is p.VAR_KEYWORD for p in taken)
        self._shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        self.example = example or self._made_up(model)
        """The row that the model is traced on."""
        self.most_tokens = _learned_positions(model) if not self._is_own else None
        """None unless the model looks its positions up in a table."""
        self.words: int | None = None
        self.classes: int | None = None
        """What ids and labels must stay below. The blueprint sets both once it has traced the model."""

    def unused(self, row: NamedInputs) -> list[str]:
        """The names in the row that the model is not given."""
        return [name for name in row if name != "labels" and not self._takes(name, row)]

    def check(self, row: NamedInputs) -> None:
        """Raises for what the model would fail on, which on a GPU would take the process down with no row named."""
        for fault in self._faults(row):
            raise RequestError(Problem(row.where, *fault))

    def check_all(self, rows: Sequence[NamedInputs]) -> None:
        """A microbatch may have thousands of small rows. Where no value can be wrong, one of each form is checked."""
        if self.task == tasks.CUSTOM and not self.classes and not any("input_ids" in row for row in rows):
            forms = [(*row, *[getattr(one, "ndim", None) for one in row.values()]) for row in rows]
            rows = [rows[forms.index(form)] for form in dict.fromkeys(forms)]
        for row in rows:
            self.check(row)

    def join(self, rows: Sequence[NamedInputs]) -> dict[str, Any]:
        """Arrays with a row for each, padded to the longest. `labels` are among them."""
        names = [name for name in rows[0] if name not in ("attention_mask", *self.unused(rows[0]))]
        joined = {name: self._stacked(name, [row[name] for row in rows]) for name in names}
        if (mask := self._mask(rows)) is not None:
            joined["attention_mask"] = mask
        elif not any("mask" in name or "length" in name for name in names):
            self._refuse_padding(rows, names)
        if self.task in tasks.ENCODER_DECODERS and "decoder_input_ids" not in joined:
            joined["decoder_input_ids"] = self._decoder_input(joined["labels"])
        return joined

    def join_with_images(self, rows: Sequence[Sequence[NamedInputs]], length: int, masked: bool) -> dict[str, Any]:
        """Each row holds some documents, and is padded to `length`. Images follow each other on dim 0."""
        joined: dict[str, Any] = {}
        for name, like in self.example.items():
            if name == "labels" or not self._takes(name, self.example):
                continue
            if self.example.is_by_token(name):
                empty = np.zeros((0, *like.shape[1:]), like.dtype)
                lines = [np.concatenate([one.by_token(name, like) for one in row] or [empty]) for row in rows]
                joined[name] = stacked(lines, 0, length)
            elif images := [one[name] for row in rows for one in row if name in one]:
                is_alike = len({some.shape[1:] for some in images}) == 1
                joined[name] = np.concatenate(images) if is_alike else stacked([*chain.from_iterable(images)], 0)
        if masked:
            lengths = np.array([sum(one.tokens for one in row) for row in rows])
            # A row that saw nothing would be NaN in some kernels.
            joined["attention_mask"] = (np.arange(length) < lengths.clip(min=1)[:, None]).astype(np.int64)
        return joined

    def arguments(self, joined: Mapping[str, Any], to_tensor: Callable[[np.ndarray], Tensor]) -> dict[str, Any]:
        """Without the labels, since the loss is taken outside the model."""
        given = {name: to_tensor(one) if isinstance(one, np.ndarray) else one for name, one in joined.items()}
        given.pop("labels", None)
        keeps_cache = self.task in (tasks.IMAGE_TEXT, *tasks.ENCODER_DECODERS) or "use_cache" in self._names
        return given | ({"use_cache": False} if keeps_cache and not self._is_own else {})

    def of(self, *rows: NamedInputs, masked: bool = False) -> dict[str, Any]:
        """The arguments for these rows, on the host."""
        if self.task != tasks.IMAGE_TEXT:
            return self.arguments(self.join(rows), torch.tensor)
        length = max(row.tokens for row in rows)
        return self.arguments(self.join_with_images([[row] for row in rows], length, masked), torch.tensor)

    def _takes(self, name: str, row: NamedInputs) -> bool:
        is_input = self._is_own or (isinstance(row[name], np.ndarray) and row[name].ndim > 0)
        return is_input and (name in self._names or self._takes_any)

    def _stacked(self, name: str, values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return values
        return stacked(values, IGNORED if name == "labels" else self._pad if name.endswith("input_ids") else 0)

    @property
    def _pad(self) -> int:
        config: Any = self._config
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        return getattr(text, "pad_token_id", None) or 0

    def _mask(self, rows: Sequence[NamedInputs]) -> np.ndarray | None:
        is_given = any("attention_mask" in row for row in rows)
        if "attention_mask" not in self._names and not (self._takes_any and is_given):
            return None
        if not is_given and not rows[0].tokens:
            return None
        masks = [row.get("attention_mask", np.ones(row.tokens, np.int64)) for row in rows]
        mask = stacked(masks, 0)
        # Without a mask, attention takes its fastest kernel, and the host need not wait to learn that it may.
        return None if mask.all() and not self._is_own else mask

    def _refuse_padding(self, rows: Sequence[NamedInputs], names: list[str]) -> None:
        for name in names:
            if name == "labels" or name.startswith("decoder_") or not isinstance(rows[0][name], np.ndarray):
                continue
            for row in rows:
                if row[name].shape != rows[0][name].shape:
                    cause = f"its {name} is {list(row[name].shape)}, and {rows[0].where}'s {list(rows[0][name].shape)}"
                    raise RequestError(Problem(row.where, f"{cause}, and the model would see the padding", _SAME_SHAPE))

    def _decoder_input(self, labels: np.ndarray) -> np.ndarray:
        if self._shift:
            return self._shift(labels=torch.tensor(labels)).numpy()
        start = np.full((len(labels), 1), self._config.decoder_start_token_id)  # type: ignore[union-attr]
        return np.concatenate([start, np.where(labels == IGNORED, self._pad, labels)[:, :-1]], axis=1)

    def _differences(self, row: NamedInputs) -> Iterator[str]:
        example = self.example
        for name in row.keys() - example.keys() - {"attention_mask"}:
            if self._takes(name, row):
                yield f"has {name}, unlike {example.where}"
        for name, like in example.items():
            if name != "labels" and not self._takes(name, example):
                continue
            if name in row and np.ndim(row[name]) != np.ndim(like):
                yield f"its {name} has {np.ndim(row[name])} dims, and that of {example.where} {np.ndim(like)}"
            if name not in row and self.task != tasks.IMAGE_TEXT and name != "attention_mask":
                yield f"has no {name}, unlike {example.where}"

    def _faults(self, row: NamedInputs) -> Iterator[tuple[str, str]]:
        """Each cause with its fix. A made-up example stands for any rows that run through the same modules."""
        example = self.example
        if not example.is_made_up or (self.task == tasks.IMAGE_TEXT and row.has_images):
            fix = _GIVE_EXAMPLE if example.is_made_up else "give all rows the same names, with the same number of dims"
            yield from ((cause, fix) for cause in self._differences(row))
        if self.words and "input_ids" in row:
            # An image's token may lie past the embedding, since the model replaces it.
            ids = row["input_ids"][row["input_ids"] != getattr(self._config, "image_token_id", None)]
            if (outside := ids[(ids < 0) | (ids >= self.words)]).size:
                cause = f"token id {outside[0]} is outside the model's vocabulary of {self.words}"
                yield cause, "use the model's own tokenizer"
        longest = max(row.tokens, len(row["labels"]) if self.task in tasks.ENCODER_DECODERS else 0)
        if self.most_tokens and longest > self.most_tokens:
            cause = f"its {longest} tokens are more than the model's {self.most_tokens} learned positions"
            yield cause, f"use data.seq_len={self.most_tokens} or less"
        labels = row["labels"][row["labels"] != IGNORED]
        if self.classes and labels.dtype.kind == "f":
            yield (
                f"its labels are fractions, and those of {example.where} whole numbers",
                _GIVE_EXAMPLE if example.is_made_up else "give all in one type",
            )
        if self.classes and (outside := labels[(labels < 0) | (labels >= self.classes)]).size:
            fix = f"number them from 0, with {IGNORED} for none"
            if self.task in tasks.CLASSIFIERS and not self._is_own and outside[0] > 0:
                fix += ", and set model.config.num_labels to their count"
            yield f"it has the label {outside[0]}, and the model has {self.classes} outputs", fix

    def _made_up(self, model: Any) -> NamedInputs:
        """For commands that are given no data, from the sizes in the model's config."""
        config: Any = self._config
        if self._is_own or self.task == tasks.CUSTOM:
            cause = "a module that takes named tensors is traced on a row of its data, and there is none"
            raise RequestError(
                Problem("data._target_", cause, f"name a dataset of its keyword arguments, or {_GIVE_EXAMPLE}")
            )
        row: dict[str, Any] = {"input_ids": np.full(_TOKENS, 3)}
        if self.task == tasks.IMAGE_CLASSIFICATION:
            size = np.broadcast_to(getattr(config, "image_size", None) or 224, 2)
            row = {"pixel_values": np.ones((getattr(config, "num_channels", 3), *size), np.float32)}
        elif self.task == tasks.SPEECH:
            frames = 2 * getattr(config, "max_source_positions", 1500)
            row = {model.main_input_name: np.ones((getattr(config, "num_mel_bins", 80), frames), np.float32)}
        elif isinstance(last := getattr(config, "eos_token_id", None), int) and self.task in tasks.CLASSIFIERS:
            row["input_ids"][-1] = last  # Some classifiers read their result there.
        count = _TARGET_TOKENS if self.task in tasks.ENCODER_DECODERS else _TOKENS
        row["labels"] = np.zeros(count if self.task in (*tasks.LABEL_A_TOKEN, tasks.IMAGE_TEXT) else (), np.int64)
        return NamedInputs(MADE_UP, row)


def _learned_positions(model: Any) -> int | None:
    config = model.config.get_text_config()
    count = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    for name, table in model.named_modules():
        if count and "pos" in name and isinstance(table, nn.Embedding) and 0 <= table.num_embeddings - count <= 2:
            # RoBERTa's first position is the one after its pad token's.
            return min(count, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    return None
