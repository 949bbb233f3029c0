"""The reference model as `from_pretrained` loads it, so that a fault in our own loader shows."""

import copy
from typing import Any

import torch

from launcher.checkpoint.export_check import quiet_transformers
from launcher.checkpoint.published.folder import vocab_size_in
from launcher.checkpoint.published.quantised import quantisation_of
from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import tasks
from launcher.errors import RunError
from launcher.models import hub
from launcher.models.building import auto_class_of, experts_option
from launcher.models.scoring import scoring_each_token
from launcher.verification.trial import Trial


def load_published(trial: Trial) -> tuple[Any, set[str]] | None:
    """The model and the names of the tensors that were loaded. None where `from_pretrained` has no part."""
    model, blueprint = trial.config.model, trial.blueprint
    if not (model.path and model.pretrained) or model._target_:
        return None
    ours = PretrainedWeights(model.path, blueprint)
    trial.notes += ours.check()
    folder = hub.weights_folder(model.path, model.revision)
    stored, config = hub.stored_config(folder), copy.deepcopy(blueprint.hf_config)
    if quantisation := quantisation_of(stored):
        config.quantization_config = quantisation | {"dequantize": True}
    text_config = config.get_text_config()
    rows, saved_rows = getattr(text_config, "vocab_size", None), vocab_size_in(stored)
    grows = bool(rows and saved_rows and saved_rows < rows)
    if grows:
        text_config.vocab_size = saved_rows
    options = {"trust_remote_code": model.trust_remote_code, **experts_option(blueprint.model)}
    if blueprint.classifier:
        options["ignore_mismatched_sizes"] = True
    try:
        with quiet_transformers():
            loaded, report = auto_class_of(model, config).from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True, **options
            )
    except Exception as error:  # Some dequantisers of transformers need a GPU, or a library of their own.
        why = hub.first_line(error)
        if not quantisation:
            raise RunError(f"from_pretrained cannot load {model.path}, so there is no reference: {why}") from error
        trial.notes.append(f"the loader is not checked, since from_pretrained cannot dequantise here: {why}")
        return None
    if grows:
        _grow(loaded, rows)
    if model.task == tasks.REWARD:
        scoring_each_token(loaded)
    # A parameter that only our loader finds keeps the random values that it has here, and so fails the comparison.
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return loaded, set(loaded.state_dict()) - (absent & {*blueprint.buffers, *ours.new})


@torch.no_grad()
def _grow(model: Any, rows: Any) -> None:
    before = {name: len(tensor) for name, tensor in model.named_parameters() if tensor.ndim}
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, tensor in model.named_parameters():
        if name in before and len(tensor) > before[name]:
            tensor[before[name] :] = tensor[: before[name]].mean(dim=0)
