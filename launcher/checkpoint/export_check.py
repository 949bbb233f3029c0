"""Load an export with `from_pretrained`, and compare its logits with those of the checkpoint's model."""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor

from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.computed import values_of
from launcher.compat.transformers_files import no_init_weights
from launcher.config import tasks
from launcher.errors import RunError, first_line
from launcher.hardware import host_memory
from launcher.models.blueprint import Blueprint
from launcher.models.building import auto_class_of, build_model, experts_option

_TOKENS = 16
_TOLERANCE = 1e-4
# One model in fp32 at a time, and room for the files that are being read into it.
_BYTES_A_PARAMETER = 10


def check_export(folder: Path, blueprint: Blueprint, weights: Mapping[str, LazyTensor], most_memory: int | None) -> str:
    """Says what was done. `weights` are the model's own, rounded as they were exported."""
    needed = _BYTES_A_PARAMETER * sum(tensor.numel for tensor in weights.values())
    room = min(psutil.virtual_memory().available, host_memory())
    if needed > min(room, most_memory or room):
        limit = "--max-memory allows" if needed <= room else "this machine has free"
        return f"Not checked: loading the export takes about {needed / 2**30:.1f} GiB, which is more than {limit}"
    scores = blueprint.task == tasks.REWARD
    if blueprint.inputs and blueprint.labels:
        inputs = blueprint.inputs.of(blueprint.inputs.example)
    else:
        ids = torch.randint(blueprint.vocab_size, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": ids, "use_cache": False}
    with quiet_transformers():
        try:
            expected = _logits(_checkpoint_model(blueprint, weights), **inputs)
        except Exception as error:  # The model's own code may raise anything.
            return f"Not checked: the checkpoint's model does not run on a made-up row here: {first_line(error)}"
        gc.collect()
        try:
            auto = auto_class_of(blueprint.config, blueprint.hf_config)
            options = experts_option(blueprint.model)
            loaded = auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False, **options)
            found = _pooled_scores(loaded, ids, expected) if scores else _logits(loaded, **inputs)
        except Exception as error:
            raise _failed(f"from_pretrained cannot load or run it: {first_line(error)}") from error
    what = "scores" if scores else "logits"
    if found.shape != expected.shape:
        raise _failed(f"it gives {found.shape[-1]} logits a token, and the checkpoint {expected.shape[-1]}")
    # Some models rule a token out with a logit of minus infinity.
    difference = torch.where(found == expected, 0.0, found - expected).abs().max().item()
    if not difference <= _TOLERANCE * expected[expected.abs() < 1e30].abs().max().item():
        raise _failed(f"its {what} differ from the checkpoint's by up to {difference:.3g}")
    return f"Checked: from_pretrained loads it, and its {what} differ from the checkpoint's by {difference:.1g}"


def _checkpoint_model(blueprint: Blueprint, weights: Mapping[str, LazyTensor]) -> Any:
    with no_init_weights():
        model = build_model(blueprint.config, copy.deepcopy(blueprint.hf_config))
    model.tie_weights()
    for name, tensor in model.state_dict().items():
        tensor.copy_(values_of(weights[blueprint.aliases.get(name, name)]))
    return model


@torch.no_grad()
def _logits(model: Any, **inputs: Any) -> Tensor:
    return model.eval()(**inputs).logits


@torch.no_grad()
def _pooled_scores(model: Any, ids: Tensor, expected: Tensor) -> Tensor:
    """The score of each token of the one row `ids`, by the classifier's own pooling of the row cut off after it."""
    pad = model.eval().config.get_text_config().pad_token_id
    if pad is None:
        starts = (ids[:, :end] for end in range(1, _TOKENS + 1))
        return torch.stack([_logits(model, input_ids=start, use_cache=False) for start in starts], dim=1)
    is_kept = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).tril()
    scores = model(input_ids=torch.where(is_kept, ids, pad), attention_mask=is_kept.long(), use_cache=False).logits
    # No row ends with the pad token.
    return torch.where(ids[..., None] == pad, expected, scores[None])


def _failed(cause: str) -> RunError:
    return RunError(f"the export failed its check, and was not written: {cause}. --no-check writes it all the same")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without the progress bar of transformers, or its report on the tensors that it passes over."""
    logging = transformers.logging
    verbosity, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bar:
            logging.enable_progress_bar()
