"""Between a script's batches, named as a tokenizer names them, and `Samples`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.config import Config
from launcher.data import IGNORED, Dataset, Samples, open_dataset
from launcher.errors import Problem, RequestError
from launcher.models.named_inputs import PAIR_INPUT, NamedInputs
from launcher.training.rank_model import RankModel

KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


class OwnData:
    """Stands in for the dataset where the config names none. The default text is opened only if it is asked for."""

    fingerprint = ""
    knows_lengths = False

    def __init__(self, config: Config, vocab_size: int) -> None:
        self._config, self._vocab_size = config, vocab_size

    @cached_property
    def _default(self) -> Dataset:
        return open_dataset(self._config, self._vocab_size)

    def take(self, start: int, count: int) -> Samples:
        return self._default.take(start, count)


def as_tensors(samples: Samples) -> dict[str, Tensor]:
    if samples.inputs:
        inputs = np.stack([row[0][PAIR_INPUT] for row in samples.inputs])
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(samples.labels)}
    mask = (np.arange(samples.input_ids.shape[1]) < samples.lengths[:, None]).astype(np.int64)
    arrays = zip(KEYS, (samples.input_ids, samples.labels, mask, samples.positions), strict=True)
    named = {key: array for key, array in arrays if array is not None} | samples.columns
    return {key: torch.from_numpy(array) for key, array in named.items()}


def as_samples(
    batch: Mapping[str, Any], model: RankModel, rows: int, columns: Sequence[str], may_be_short: bool
) -> Samples:
    """The batch of `rows` rows, padded as a dataset pads its samples. `columns` are those that the objective reads."""
    data, vocab = model.config.data, model.blueprint.vocab_size
    if shape := model.config.model.input_shape:
        return _pairs(batch, [rows, *shape])
    arrays = _arrays(batch, columns)
    ids = arrays["input_ids"]
    if len(ids) > rows or (len(ids) < rows and not may_be_short):
        cause = f"it has {len(ids)} rows, and this rank's slice of train.global_batch has {rows}"
        raise _wrong(cause, "make train.global_batch rows, and pass run.my_slice(batch)")
    if ids.shape[1] > data.seq_len:
        raise _wrong(f"it has {ids.shape[1]} tokens a row", f"cut them, or raise data.seq_len from {data.seq_len}")
    real = arrays.get("attention_mask", np.ones_like(ids)) != 0
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise _wrong("its attention_mask has padding ahead of a token", "pad on the right")
    ids, labels = np.where(real, ids, 0), np.where(real, arrays.get("labels", ids), IGNORED)
    for name, values in (("input_ids", ids), ("labels", labels[labels != IGNORED])):
        if (outside := values[(values < 0) | (values >= vocab)]).size:
            raise _wrong(f"its {name} hold {outside[0]}", f"use tokens from 0 to {vocab - 1}")

    def padded(array: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(array, ((0, rows - len(array)), (0, data.seq_len - array.shape[1])), constant_values=fill)

    real, labels, counting = padded(real, False), padded(labels, IGNORED), np.arange(data.seq_len)
    lengths = real.sum(axis=1)
    positions = padded(arrays["position_ids"], 0) if "position_ids" in arrays else counting
    positions = np.where(real, positions, counting - lengths[:, None])
    if positions[:, 0].any() or ((positions[:, 1:] != 0) & (np.diff(positions) != 1)).any():
        raise _wrong("its position_ids do not count up from 0 in each document", "correct them, or leave them out")
    if data.pack:
        labels[positions == 0] = IGNORED
    elif (real & (positions != counting)).any():
        raise _wrong("its position_ids restart within a row", "set data.pack=true")
    extra = {}
    for name in columns:
        values = _column(batch, name, ids.shape)
        extra[name] = padded(values, 0) if values.ndim == 2 else np.pad(values, (0, rows - len(values)))
    return Samples(padded(ids, 0), labels, lengths, positions if data.pack else None, extra)


def twice_over(pairs: Samples) -> Samples:
    """Two rows or more, on which a loss that is a mean differs from a sum."""
    return replace(pairs, labels=np.concatenate([pairs.labels, pairs.labels]))


def _pairs(batch: Mapping[str, Any], shape: list[int]) -> Samples:
    if not isinstance(batch, Mapping) or batch.keys() != {"inputs", "targets"}:
        raise _wrong("the model does not read tokens", "pass a dict of inputs and targets")
    inputs, targets = (torch.as_tensor(batch[key]).detach().cpu() for key in ("inputs", "targets"))
    if list(inputs.shape) != shape or list(targets.shape[:1]) != shape[:1]:
        cause = f"its inputs are {list(inputs.shape)} and its targets {list(targets.shape)}, and this rank runs {shape}"
        raise _wrong(cause, "make train.global_batch rows of model.input_shape, and pass run.my_slice(batch)")
    targets = targets.float() if targets.is_floating_point() else targets.long()
    pairs = zip(inputs.float(), targets, strict=True)
    rows = [NamedInputs("the script's batch", {PAIR_INPUT: one.numpy(), "labels": its.numpy()}) for one, its in pairs]
    return Samples.of_inputs(rows, len(rows))


def _column(batch: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in batch:
        raise _wrong(f"it has no {name}, which the objective reads", "add it")
    values = torch.as_tensor(batch[name]).detach().float().cpu().numpy()
    if values.shape not in (shape, shape[:1]):
        raise _wrong(f"its {name} has the shape {list(values.shape)}", f"make that {list(shape[:1])} or {list(shape)}")
    return values


def _arrays(batch: Mapping[str, Any], columns: Sequence[str]) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch or batch.keys() - {*KEYS, *columns}:
        found = f"has {', '.join(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        fix = f"pass a dict of input_ids and, if you need them, {', '.join(KEYS[1:])} and the objective's columns"
        raise _wrong(f"it {found}", fix)
    tensors = {key: torch.as_tensor(batch[key]).cpu() for key in KEYS if key in batch}
    for key, tensor in tensors.items():
        fractional = tensor.is_floating_point() and key != "attention_mask"
        if tensor.ndim != 2 or tensor.shape != tensors["input_ids"].shape or fractional:
            cause = f"its {key} is {tensor.dtype} of shape {list(tensor.shape)}"
            raise _wrong(cause, "give each as whole numbers, in one shape [rows, tokens]")
    return {key: tensor.long().numpy() for key, tensor in tensors.items()}


def _wrong(cause: str, fix: str) -> RequestError:
    return RequestError(Problem("the script's batch", cause, fix))
