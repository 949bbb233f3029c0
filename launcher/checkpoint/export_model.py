"""The tensors and the config of an export, worked out from a checkpoint and the folder that its run started from."""

import json
import tempfile
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint import export_config, export_tensors
from launcher.checkpoint.casting import cast_weights
from launcher.checkpoint.describe import config_values, listed, parts_of, some
from launcher.checkpoint.dtypes import TORCH_NAME, is_float
from launcher.checkpoint.export_lora import broken_ties, merged_weights, untied, without_tie
from launcher.checkpoint.export_source import NAME_IT, BaseModelFolder
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.origin import origin_of
from launcher.checkpoint.published.folder import PretrainedFolder, vocab_size_in
from launcher.checkpoint.published.matching import Match, Target, is_computed, match_tensors
from launcher.checkpoint.published.presets import is_beside_the_logits, is_chosen
from launcher.checkpoint.published.weights import take_new_head
from launcher.checkpoint.stream import Stream
from launcher.compat.transformers_files import get_model_conversion_mapping
from launcher.config import tasks
from launcher.config.schema.model import ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.adapter_names import is_adapter, plain_name
from launcher.models.architecture import OWN_MODEL, load_architecture, without_quantisation
from launcher.models.blueprint import Blueprint
from launcher.models.building import build_model


class ExportedModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        base: BaseModelFolder | None,
        dtype: str | None,
        scratch: Path,
        stream: Stream,
        warn: Warn,
    ) -> None:
        self._checkpoint, self._base, self._warn = checkpoint, base, warn
        metadata = checkpoint.metadata
        known = {field.name for field in fields(ModelConfig)}
        self._run = ModelConfig(**{key: one for key, one in metadata.config.get("model", {}).items() if key in known})
        self._is_own = metadata.hf_config.get("model_type") == OWN_MODEL
        self._has_code = bool(self._run.trust_remote_code and metadata.hf_config.get("auto_map"))
        self.notes: list[str] = []

        weights = {plain_name(name): one for name, one in checkpoint.weights.items() if not is_adapter(name)}
        self.blueprint = None if self._is_own or self._has_code else _blueprint(checkpoint, weights)
        """None for a model whose code an export does not run."""
        self._target = self._target_for(weights)
        saved = base.saved if base else None
        match = self._match(saved) if saved else None
        self.as_in_source: set[str] | None = None
        """The tensors that the run left as the source has them. None if there is no source to compare with."""
        if saved and match:
            originals = export_tensors.as_they_went_in(
                weights, self._untrained(), self._target, match, saved.tensors, stream
            )
            weights |= originals
            self.as_in_source = originals.keys() - {self._target.aliases.get(name, name) for name in match.grown}
        if ties := broken_ties(checkpoint):
            weights |= {alias: weights[name] for alias, name in ties.items()}
            self._untie(weights, ties)
            match = match_tensors(self._target, saved.shapes, vocab_size_in(saved.config)) if saved and match else None
        weights = merged_weights(checkpoint, weights, scratch, stream)
        self.weights = cast_weights(weights, dtype, self.blueprint.plan.cuts() if self.blueprint else metadata.cuts)
        """By their names in the model."""

        self.tensors = self.weights
        """By their names in the files."""
        self.config: dict[str, Any] | None = None
        if self._is_own:
            return
        if saved and match:
            self.tensors, values = self._like_source(saved, match, dtype)
        elif self.blueprint:
            self.tensors, values = export_tensors.as_save_pretrained(self.weights, self.blueprint), self._own_config()
        else:
            values = self._pointing_to_code()
        if ties:
            values = without_tie(values) | {"tie_word_embeddings": False}
        self.config = export_config.with_dtype(without_quantisation(values), TORCH_NAME[dtype or self._widest()])
        if self.blueprint:
            self.config = export_config.for_transformers_4(self.config, type(self.blueprint.hf_config), warn)

    def _untie(self, weights: export_tensors.Tensors, ties: dict[str, str]) -> None:
        """From here on, the model is one with a weight of its own under each of the tied names."""
        self._checkpoint = untied(self._checkpoint)
        self.blueprint = _blueprint(self._checkpoint, weights) if self.blueprint else None
        self._target = self._target_for(weights)
        self.notes += [f"An adapter sets {alias} apart from {name}, so they are untied" for alias, name in ties.items()]

    def _target_for(self, weights: export_tensors.Tensors) -> Target:
        if self.blueprint:
            return Target.of(self.blueprint)
        metadata = self._checkpoint.metadata
        aliases = {plain_name(alias): plain_name(name) for alias, name in metadata.aliases.items()}
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        return Target(shapes, aliases, vocab_size=vocab_size_in(metadata.hf_config))

    def _match(self, saved: PretrainedFolder) -> Match | None:
        """None if the folder is not one that this model can have been loaded from."""
        assert self._base
        match = match_tensors(self._target, saved.shapes, vocab_size_in(saved.config))
        buffers = self._names_with("buffer")
        new = take_new_head(self.blueprint, match, self._target, saved.config) if self.blueprint else []
        missing = [name for name in match.missing(self._target) if name not in buffers]
        faults = [*match.misfits.values(), *(f"{name} is missing" for name in missing if name not in new)]
        if not faults:
            return match
        cause = f"{self._base.origin.path} does not hold this model's tensors: {some(faults)}"
        if self._base.is_named:
            raise RequestError(Problem("--source", cause, "name the model that the run started from"))
        self._warn(f"{cause}. So the export holds only what the checkpoint does; {NAME_IT}")
        return None

    def _names_with(self, mark: str) -> set[str]:
        cuts = self._checkpoint.metadata.cuts.get("tensors", {})
        return {plain_name(name) for name, cut in cuts.items() if cut.get(mark) and not is_adapter(name)}

    def _untrained(self) -> set[str]:
        return self._names_with("frozen") | self._names_with("buffer")

    def _widest(self) -> str:
        """The type that loads the export without rounding what was trained."""
        if any(map(is_adapter, self._checkpoint.weights)):
            return "F32"
        untrained = self._untrained()
        floats = {name: tensor for name, tensor in self.weights.items() if is_float(tensor.dtype)}
        return floats[max(floats, key=lambda name: (name not in untrained, floats[name].numel))].dtype

    def _like_source(
        self, saved: PretrainedFolder, match: Match, dtype: str | None
    ) -> tuple[export_tensors.Tensors, dict[str, Any]]:
        assert self._base
        tensors = export_tensors.as_in_source(self.weights, self._target, match, saved.tensors)
        tensors |= {name: self.weights[name] for name in match.missing(self._target)}
        values, dropped = self._config_and_dropped(saved, match)
        kept = [name for name in match.unused if name not in dropped]
        if parts := parts_of([name for name in kept if not is_computed(name)]):
            if self._base.has_changed():
                cause = f"it holds other weights than when the run began, and the export needs from it: {parts}"
                raise RequestError(Problem(self._base.origin.path, cause, f"{NAME_IT}, which may be this same folder"))
            self.notes.append(f"Carried over from {saved.folder}, untrained: {parts}")
        elif self._base.has_changed():
            cause = f"{saved.folder} holds other weights than when the run began"
            self._warn(f"{cause}, and the export has its files as they are now, and frozen weights as held; {NAME_IT}")
        if dropped:
            self.notes.append(f"Left out, since the run's config has no place for them: {parts_of(sorted(dropped))}")
        self.notes += [f"The export is not quantised: {note}" for note in saved.notes]
        return tensors | export_tensors.carried(saved, kept, dtype), values

    def _config_and_dropped(self, saved: PretrainedFolder, match: Match) -> tuple[dict[str, Any], Collection[str]]:
        """Dropped are the tensors that only the source's own config has a place for, such as later layers."""
        if self.blueprint is None:
            # Without the config's class the run's changes cannot be merged into the source's file.
            return (self._pointing_to_code(), match.unused) if self._run.config else (saved.config, ())
        if saved.config.get("model_type") != self.blueprint.hf_config.model_type:
            return self._own_config(), match.unused
        source = ModelConfig(path=str(saved.folder), task=None if self._run.task == tasks.REWARD else self._run.task)
        before = load_architecture(source)
        with torch.device("meta"):
            model = build_model(source, before)

        def counts(key: str) -> bool:
            """A preset's token ids and training settings must not replace the folder's, unless the user set them."""
            return not self._run.type or is_chosen(self._run, key) or not is_beside_the_logits(key, before)

        stored = without_quantisation(saved.config)
        values = export_config.with_changes(stored, before, config_values(self.blueprint.hf_config), counts)
        if self.blueprint.classifier:
            own = config_values(self.blueprint.hf_config)
            values |= {key: own[key] for key in ("id2label", "label2id")}
            values.pop("num_labels", None)
        if self.blueprint.task not in (tasks.CAUSAL_LM, tasks.IMAGE_TEXT):
            values["architectures"] = [type(self.blueprint.model).__name__]
        if values == stored or not match.unused:
            return values, ()
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        whole = Target(shapes, {}, model.base_model_prefix, get_model_conversion_mapping(model), model.config)
        return values, set(match.unused) - set(match_tensors(whole, saved.shapes).unused)

    def _own_config(self) -> dict[str, Any]:
        assert self.blueprint
        values = json.loads(self.blueprint.hf_config.to_json_string())
        return values | {"architectures": [type(self.blueprint.model).__name__]}

    def _pointing_to_code(self) -> dict[str, Any]:
        """An export runs no code that came with a model. It copies that code, or else refers to the hub's."""
        values = self._checkpoint.metadata.hf_config
        origin = origin_of(self._checkpoint.metadata)
        if self._base or not origin or Path(origin.path).is_absolute():
            return values
        classes = values["auto_map"]
        return values | {"auto_map": {k: n if "--" in n else f"{origin.path}--{n}" for k, n in classes.items()}}


def _blueprint(checkpoint: Checkpoint, weights: export_tensors.Tensors) -> Blueprint:
    task = checkpoint.metadata.config.get("model", {}).get("task")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(checkpoint.metadata.hf_config), encoding="utf-8")
        blueprint = Blueprint(ModelConfig(path=scratch, task=task))
    stored = {name: tensor.shape for name, tensor in weights.items()}
    if odd := sorted({name for name, _ in stored.items() ^ blueprint.shapes.items()}):
        cause = f"the installed transformers builds this model with other tensors: {listed(odd)}"
        raise RequestError(Problem(str(checkpoint.path), cause, "use the version that saved it, or --format dcp"))
    return blueprint
