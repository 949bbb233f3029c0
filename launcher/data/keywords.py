"""Rows that are a model's own keyword arguments, `labels` included: the data of every task but a plain causal LM."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.data.cache import digest
from launcher.data.dataset import Chat, SourceReport, Tokens
from launcher.data.user_rows import SeededRows
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import IGNORED, OF_IMAGES, PAIR_INPUT, NamedInputs
from launcher.models.tasks import described

_CHECKED_ROWS = 64
_NO_TOKENS = np.zeros(0, np.int64)
_IMAGE_TOKEN_KEY = re.compile("(image|video)_token_(id|index)")
_FIX = "return a dict of the model's keyword arguments for one sample, with `labels`"


class KeywordSource:
    """A `DataSource` with a sample for each row, or under `data.pack` for each run of rows that fits."""

    chat: Chat | None = None

    def __init__(self, rows: SeededRows, config: Config, task: str, lengths: Sequence[int] | None = None) -> None:
        """`lengths` are the rows' counts of tokens. Without them, packing reads every row."""
        self._rows, self._config, self.task, self._seq_len = rows, config, task, config.data.seq_len
        if config.data.pack and task != tasks.IMAGE_TEXT:
            cause = f"only rows that are read from left to right can share a sample, and the task is {task}"
            raise RequestError(Problem("data.pack", cause, "set data.pack=false"))
        if config.data.long_rows == "drop" and config.data._target_:
            cause = "needs every row's length beforehand, and data._target_ gives its rows one at a time"
            raise RequestError(Problem("data.long_rows", cause, "leave those rows out of the dataset"))
        self._image_tokens = [one for key, one in described(config.model).items() if _IMAGE_TOKEN_KEY.fullmatch(key)]
        self._target_shape: tuple[int, ...] | None = None
        self.digests: list[list[str]] = []
        """Of the arrays of the rows that were checked."""
        self._example: NamedInputs | None = None
        truncated = 0
        for index in rows.spread(_CHECKED_ROWS):
            row = self._whole(index, 0)
            self.digests.append(_digests(row))
            cut = self._cut(row)
            truncated += cut is not row
            self._example = min(self._example or cut, cut, key=_rank_as_example)
        if self.digests[0] != _digests(self._whole(0, 0)):
            raise rows.not_repeatable()
        self._starts = self._packed(lengths) if config.data.pack else None
        self.fingerprint = digest([task, len(rows), self.digests])
        count = f"of {len(self.digests)} rows checked, {truncated} truncated to data.seq_len={self._seq_len}"
        self.report = SourceReport(rows.name, f"{len(self):,} samples an epoch", [count] if truncated else [])

    def __len__(self) -> int:
        return len(self._rows) if self._starts is None else len(self._starts) - 1

    def example(self) -> NamedInputs:
        """A small row that has all kinds of input, to trace the model on."""
        assert self._example is not None
        if self.task != tasks.IMAGE_TEXT or self._example.has_images:
            return self._example
        every_row = (self.row(index, 0) for index in range(len(self._rows)))
        return next((row for row in every_row if row.has_images), self._example)

    def checked_rows(self) -> Iterator[NamedInputs]:
        return (self.row(index, 0) for index in self._rows.spread(_CHECKED_ROWS))

    def row(self, index: int, epoch: int) -> NamedInputs:
        return self._cut(self._whole(index, epoch))

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        indices = [sample] if self._starts is None else range(*self._starts[sample : sample + 2])
        rows = [self.row(index, epoch) for index in indices]
        if self.task != tasks.IMAGE_TEXT:
            return [Tokens(_NO_TOKENS, row["labels"], inputs=row) for row in rows]
        if sum(row.tokens for row in rows) > self._seq_len:
            cause = "it is packed with rows that have grown longer since they were counted"
            raise RequestError(Problem(rows[0].where, cause, "keep each row's length in all epochs, or do not pack"))
        return [Tokens(row["input_ids"], row["labels"], inputs=row) for row in rows]

    def _packed(self, lengths: Sequence[int] | None) -> list[int]:
        """The first row of each sample, and then the end. Rows keep their order."""
        if lengths is None:
            lengths = [self.row(index, 0).tokens for index in range(len(self._rows))]
        starts, room = [], 0
        for index, length in enumerate(lengths):
            if length > room:
                starts.append(index)
                room = self._seq_len
            room -= length
        return [*starts, len(lengths)]

    def _whole(self, index: int, epoch: int) -> NamedInputs:
        if self._config.model.input_shape:
            return self._pair(index, epoch)
        with self._rows.drawing(index, epoch, _FIX) as drawn:
            return named_row(drawn.where, drawn.value, self.task)

    def _pair(self, index: int, epoch: int) -> NamedInputs:
        fix = "return (input, target): floats of model.input_shape, and numbers of one shape in all rows"
        shape = self._config.model.input_shape
        with self._rows.drawing(index, epoch, fix) as row:
            given, target = map(np.asarray, row.value)
            self._target_shape = target.shape if self._target_shape is None else self._target_shape
            if list(given.shape) != shape:
                raise ValueError(f"the input is {list(given.shape)}, and model.input_shape {shape}")
            if target.shape != self._target_shape:
                raise ValueError(f"the target is {list(target.shape)}, and row 0's {list(self._target_shape)}")
            target = target.astype(np.float32 if target.dtype.kind == "f" else np.int64)
            return NamedInputs(row.where, {PAIR_INPUT: given.astype(np.float32), "labels": target})

    def _cut(self, row: NamedInputs) -> NamedInputs:
        """The same object if nothing is too long. A module of the user's own gets its rows as they are."""
        length = self._seq_len
        if self.task in tasks.ENCODER_DECODERS:
            names = [name for name in row if name == "labels" or name.startswith("decoder_")]
            names += ["input_ids", "attention_mask"] if row.tokens else []
            long = {name: row[name][:length] for name in names if name in row and len(row[name]) > length}
            return NamedInputs(row.where, row | long) if long else row
        if self.task == tasks.CUSTOM or row.tokens <= length:
            return row
        if row.has_images and (not self._image_tokens or np.isin(row["input_ids"][length:], self._image_tokens).any()):
            cause = f"has {row.tokens:,} tokens, and data.seq_len={length} would cut off some of its images' tokens"
            raise RequestError(Problem(row.where, cause, "raise data.seq_len, or make the images smaller"))
        cut = row.with_tokens(slice(length))
        if self.task == tasks.SEQUENCE_CLASSIFICATION:
            cut["labels"] = row["labels"]
        return cut


def named_row(where: str, value: Any, task: str) -> NamedInputs:
    """From a dict of tensors, arrays, lists or numbers."""
    if not isinstance(value, Mapping):
        raise RequestError(Problem(where, f"is a {type(value).__name__}", _FIX))
    row = NamedInputs(where, {str(name): _as_array(one) for name, one in value.items() if one is not None})
    if task == tasks.IMAGE_TEXT:
        return _image_text_row(row)
    if not isinstance(row.get("labels"), np.ndarray):
        raise RequestError(Problem(where, f"has no numbers under `labels`; it has {', '.join(row)}", _FIX))
    if task in (tasks.TOKEN_CLASSIFICATION, tasks.MASKED_LM) and "input_ids" in row:
        _check_labels_by_token(row)
    return row


def _image_text_row(row: NamedInputs) -> NamedInputs:
    if not row.tokens or row["input_ids"].ndim != 1:
        found = f"its input_ids are {list(np.shape(row['input_ids']))}" if "input_ids" in row else "has no input_ids"
        raise RequestError(Problem(row.where, found, "give one row of tokens, with no batch dim"))
    for name, one in row.items():
        # A processor gives these with a batch dim, as it does the images.
        if np.shape(one)[:2] == (1, row.tokens) and (np.ndim(one) == 2 or not OF_IMAGES.search(name)):
            row[name] = one[0]
    if "labels" not in row:
        raise RequestError(Problem(row.where, "has no labels", f"give them unshifted, with {IGNORED} on the images"))
    _check_labels_by_token(row)
    mask = row.pop("attention_mask", None)
    return row if mask is None or mask.all() else row.with_tokens(np.flatnonzero(mask))


def _check_labels_by_token(row: NamedInputs) -> None:
    if np.shape(row["labels"]) != np.shape(row["input_ids"]):
        cause = f"its labels are {list(np.shape(row['labels']))}, and its input_ids {list(np.shape(row['input_ids']))}"
        raise RequestError(Problem(row.where, cause, f"give a label for each token, and {IGNORED} for none"))


def _as_array(value: Any) -> Any:
    """Numbers as the types that models take. Anything else stays as it is."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    if isinstance(value, str | bytes | Mapping):
        return value
    array = np.asarray(value)
    if array.dtype == np.float64 and isinstance(value, list | tuple) and array.max(initial=0) >= 2**63:
        # NumPy makes floats of whole numbers that no one type holds, which would merge 64-bit ids.
        exact = np.array(value, dtype=object)
        if all(isinstance(one, int | np.integer) for one in exact.flat):
            array = np.array([int(one) % 2**64 for one in exact.flat], np.uint64).reshape(array.shape)
    if array.dtype == np.uint64:
        return array.view(np.int64)
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind == "i":
        return array.astype(np.int64, copy=False)
    return array if array.dtype.kind in "bu" else value


def _rank_as_example(row: NamedInputs) -> tuple[bool, int, int]:
    """The least is the best to trace on: with images, then with the most inputs, then the smallest."""
    return not row.has_images, -len(row), sum(getattr(one, "size", 0) for one in row.values())


def _digests(row: NamedInputs) -> list[str]:
    if PAIR_INPUT in row and len(row) == 2:
        # The first release hashed (input, target) pairs this way, and its checkpoints must still resume.
        return [digest(one.tobytes().hex()) for one in row.values()]
    arrays = (one for one in row.values() if isinstance(one, np.ndarray))
    return [xxhash.xxh3_64_hexdigest(one.tobytes()) for one in arrays]
