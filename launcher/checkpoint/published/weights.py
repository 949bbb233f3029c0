"""The weights that a run starts from. Each rank reads only its own boxes of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from launcher.checkpoint.compare import largest_difference
from launcher.checkpoint.describe import parts_of, some
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.computed import values_of, with_more_rows
from launcher.checkpoint.published.folder import RANDOM_START, read_folder, vocab_size_in
from launcher.checkpoint.published.matching import Match, Target, is_computed, match_tensors
from launcher.checkpoint.published.presets import compare_preset
from launcher.checkpoint.published.quantised import PLAIN_WEIGHTS, quantisation_of
from launcher.checkpoint.published.tracing import gathered
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.config import tasks
from launcher.errors import Problem, RequestError
from launcher.models import hub
from launcher.models.adapter_names import is_adapter, plain_name
from launcher.models.blueprint import Blueprint
from launcher.models.scoring import SCORE, saved_as_classifier
from launcher.shards import Box

_SLAB_ELEMENTS = 1 << 22
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16")


def matched_tensor(name: str, target: Target, match: Match, saved: Mapping[str, LazyTensor]) -> LazyTensor:
    """The model's tensor that was found by this name."""
    shape, places = target.shapes[target.aliases.get(name, name)], match.places[name]
    if name in match.grown:
        return with_more_rows(saved[places[0].source], shape[0])
    return gathered(shape, places, saved)


def _new_head(blueprint: Blueprint, missing: list[str], stored_config: dict[str, Any]) -> list[str]:
    """Those of the `missing` tensors that a classifier makes anew, when it starts from another task or other labels."""
    if type(blueprint.model).__name__ in (stored_config.get("architectures") or ()):
        is_new = blueprint.task in tasks.CLASSIFIERS and _has_other_labels(blueprint, stored_config)
    else:
        is_new = blueprint.task != tasks.REWARD or not saved_as_classifier(stored_config)
    head = blueprint.classifier if is_new else []
    return [name for name in missing if name in head and not is_adapter(name)]


def take_new_head(blueprint: Blueprint, match: Match, target: Target, stored_config: dict[str, Any]) -> list[str]:
    """The tensors that a classifier makes anew. A saved head for other labels is taken out of `match.misfits`."""
    for name in _new_head(blueprint, list(match.misfits), stored_config):
        del match.misfits[name]
    return _new_head(blueprint, match.missing(target), stored_config)


def _has_other_labels(blueprint: Blueprint, stored_config: dict[str, Any]) -> bool:
    labels = stored_config.get("id2label")
    # transformers assumes two labels where config.json names none.
    return blueprint.hf_config.num_labels != (len(labels) if labels else 2)


class PretrainedWeights:
    """The weights at `path`, checked against the model's tensors."""

    def __init__(self, path: str, blueprint: Blueprint) -> None:
        self._path, self._blueprint, self._target = path, blueprint, Target.of(blueprint)
        self._saved = saved = read_folder(hub.weights_folder(path, blueprint.config.revision))
        self._match = match_tensors(self._target, saved.shapes, vocab_size_in(saved.config))
        self.new = take_new_head(blueprint, self._match, self._target, saved.config)
        """The parameters that keep their initial values."""
        self._refuse_unscaled()
        self._refuse_misfits()
        self._refuse_half_tables()
        self._notes = [*saved.notes, *compare_preset(blueprint.config, blueprint.hf_config, saved.config)]

    def __contains__(self, name: str) -> bool:
        is_there = bool(self._match.names_of(plain_name(name), self._target))
        return is_there and not self._blueprint.starts_from_adapter(name)

    def read_into(self, name: str, box: Box, target: Tensor) -> None:
        """Fill `target` with `box` of the model's tensor `name`."""
        tensor = self._tensor(self._match.names_of(plain_name(name), self._target)[0])
        for slab in slabs(box, _SLAB_ELEMENTS):
            target[slab.within(box).slices].copy_(values_of(tensor, slab))

    def check(self) -> list[str]:
        """The checks that read values, for before launch. Returns a note on each thing that is not loaded as it is."""
        stream = Stream()
        stream.verify(self._saved.blobs())
        for name in set(self._target.aliases.values()):
            first, *copies = self._match.names_of(name, self._target) or [name]
            for copy in copies:
                if largest_difference(self._tensor(first), self._tensor(copy), stream):
                    cause = f"the model ties {copy} to {first}, and at {self._path} the two differ"
                    fix = "set model.config.tie_word_embeddings=false, as from_pretrained would"
                    raise RequestError(Problem("model.config", cause, fix))
        return [*self._notes, *self._describe()]

    def _tensor(self, name: str) -> LazyTensor:
        return matched_tensor(name, self._target, self._match, self._saved.tensors)

    def _refuse_unscaled(self) -> None:
        """A weight of 8 bits or fewer means nothing without its scale."""
        buffers = {plain_name(name) for name in self._blueprint.buffers}
        with_leftovers = {name.rpartition(".")[0] for name in self._match.unused if "scale" in name}
        is_quantised = bool(quantisation_of(self._saved.config))
        for name, places in self._match.places.items():
            if name in buffers:
                continue
            for source in {place.source for place in places}:
                dtype = self._saved.tensors[source].dtype
                was_only_cast = "F8" in dtype and not is_quantised and source.rpartition(".")[0] not in with_leftovers
                if dtype not in _PLAIN_TYPES and not was_only_cast:
                    why = "its scale is not there" if is_quantised else "no quantization_config says how to read it"
                    cause = f"the weights at {self._path} are quantised: {source} is {dtype}, and {why}"
                    raise RequestError(Problem("model.path", cause, PLAIN_WEIGHTS))

    def _refuse_half_tables(self) -> None:
        """What a plugin saves beside a weight, such as the id of each row, says what that weight means."""
        modules = {name.rpartition(".")[0] for name in self._blueprint.apart}
        missing = [name for name in self._match.missing(self._target) if name in self._blueprint.buffers]
        for names, where in ((self._match.unused, "only there"), (missing, "not there")):
            if odd := [name for name in names if name.rpartition(".")[0] in modules]:
                cause = f"the rows saved at {self._path} mean something else here, since {some(odd)}: {where}"
                raise RequestError(Problem("model.path", cause, "use the plugins' settings of the run that saved them"))

    def _refuse_misfits(self) -> None:
        optional = {*map(plain_name, self._blueprint.buffers), *self.new}
        missing = [name for name in self._match.missing(self._target) if name not in optional and not is_adapter(name)]
        faults = [*self._match.misfits.values(), *(f"{name} is missing" for name in missing)]
        if not faults:
            return
        model = self._blueprint.config
        key, fix = "model.path", "name a folder with all the weights of the model that its config.json describes"
        if model.task == tasks.REWARD and list(self._match.misfits) == [f"{SCORE}.weight"]:
            fix = "name a classifier with one label, or the language model that it was made from"
        elif model.type:
            fix = f"use model=hf model.path={self._path}, which takes the architecture from there"
        elif model.config or model._target_:
            key = "model.args" if model._target_ else "model.config"
            fix = f"undo the changes to {key}"
        cause = f"the weights at {self._path} do not fit the model: {some(faults)}"
        raise RequestError(Problem(key, cause, f"{fix}, {RANDOM_START}"))

    def _renamed_classes(self) -> list[str]:
        """A saved head with as many outputs is loaded whatever they meant, as `from_pretrained` does."""
        blueprint, stored = self._blueprint, self._saved.config.get("id2label") or {}
        if blueprint.task not in tasks.CLASSIFIERS:
            return []
        loaded = [name for name in blueprint.classifier if name in self._match.places]
        if not any(self._target.shapes[name][:1] == (len(stored),) for name in loaded):
            return []
        names = {str(number): str(name) for number, name in blueprint.hf_config.id2label.items()}
        before = {number: name for number, name in stored.items() if name != f"LABEL_{number}" and number in names}
        return [f"{names[number]} from {name}" for number, name in before.items() if names[number] != name]

    def _describe(self) -> Iterator[str]:
        match, target = self._match, self._target
        if unused := [name for name in match.unused if not is_computed(name)]:
            yield f"not loaded from {self._path}, since the model has no place for them: {parts_of(unused)}"
        if self.new:
            yield f"{some(self.new)}: new, and drawn from train.seed, since {self._path} is no classifier like it"
        if renamed := self._renamed_classes():
            kept = f"the head of {self._path} is kept, and each class starts from what was learnt for another"
            yield f"{kept}: {some(renamed)}. 'model.config.id2label={{0:A,1:B}}' sets their order"
        if set(self.new) & set(map(plain_name, self._blueprint.frozen)):
            head = ",".join(dict.fromkeys(name.rpartition(".")[0] for name in self.new))
            yield f"the new head stays random while it is frozen: add model.trainable=[{head}]"
        if missing := [name for name in match.missing(target) if not is_adapter(name) and name not in self.new]:
            yield f"{self._path} lacks these buffers, so they have their initial values: {some(missing)}"
        if grown := sorted({target.aliases.get(name, name) for name in match.grown}):
            sizes = f"from {vocab_size_in(self._saved.config)} to {target.vocab_size} rows"
            yield f"{some(grown)}: grown {sizes}, and each new row is the mean of the old ones"
            if frozen := [name for name in grown if name in map(plain_name, self._blueprint.frozen)]:
                yield f"new tokens are not learnt while these are frozen: add model.trainable=[{','.join(frozen)}]"
