"""Whether a run may continue from a checkpoint, and from which counters."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.describe import architecture_of, listed
from launcher.checkpoint.folders import CHECKPOINTS
from launcher.checkpoint.manifest import WEIGHT, Checkpoint, Key
from launcher.config.length import uncounted_key
from launcher.config.schema import Config
from launcher.errors import Problem

if TYPE_CHECKING:
    from launcher.models.blueprint import Blueprint

# They say how a model was stored or is run, not what it computes.
_INCIDENTAL = {"architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "output_router_logits"}
_WEIGHTS_ONLY = "or start a new run.dir from its weights with checkpoint.resume=PATH checkpoint.weights_only=true"
_Slots = dict[str, dict[str, tuple[int, ...]]]
"""For each trained parameter, the shape of each tensor that the optimizer keeps for it."""


def resume_problems(
    checkpoint: Checkpoint, config: Config, blueprint: Blueprint, fingerprint: str, slots: _Slots, weights_only: bool
) -> Iterator[Problem]:
    """Why the run cannot continue from the checkpoint. `fingerprint` is its data's, and `slots` its optimizer's."""
    changed = [] if weights_only else list(_architecture_problems(checkpoint, blueprint))
    yield from changed or _tensor_problems(checkpoint, blueprint)
    if checkpoint.metadata.fresh and (both := list(filter(blueprint.starts_from_adapter, checkpoint.weights))):
        cause = f"both the adapter and {checkpoint.path} have values for {listed(both, 3)}"
        yield Problem("model.lora.path", cause, "export the checkpoint, and name the export as model.path instead")
    if weights_only:
        return
    yield from _optimizer_problems(checkpoint, config, slots)
    yield from _data_problems(checkpoint, config, fingerprint)
    yield from _tuning_problems(checkpoint, blueprint)
    yield from _objective_problems(checkpoint, config)
    name = f"step_{checkpoint.step}"
    if config.run.dir and checkpoint.path.parent == Path(config.run.dir, CHECKPOINTS) and checkpoint.path.name != name:
        # A resume picks the highest number in a name, so a wrong name could hide the checkpoints saved later.
        yield Problem(str(checkpoint.path), f"it holds step {checkpoint.step}", f"rename it to {name}")
    if not uncounted_key(config) and checkpoint.step > config.train.steps:
        cause = f"{config.train.steps} is less than the {checkpoint.step} steps that {checkpoint.path} has done"
        yield Problem("train.steps", cause, f"raise it, {_WEIGHTS_ONLY}")


def counters_for(checkpoint: Checkpoint, config: Config, fingerprint: str) -> dict[str, Any]:
    """The counters to continue from. An import may know its step and not its place in the data."""
    counters = {"samples": checkpoint.step * config.train.global_batch} | checkpoint.metadata.counters
    if _data_changed(checkpoint, fingerprint):
        counters["samples"] = counters["tokens"] = 0
    if checkpoint.metadata.imported_from and not checkpoint.optimizer_slots:
        counters["optimizer_step"] = 0
    if config.optim._target_ != checkpoint.metadata.config.get("optim", {}).get("_target_"):
        counters.pop("optimizer_scalars", None)
    return counters


def _tensor_problems(checkpoint: Checkpoint, blueprint: Blueprint) -> Iterator[Problem]:
    stored, metadata = checkpoint.weights, checkpoint.metadata
    faults = []
    for name, shape in blueprint.shapes.items():
        if name not in stored and name not in metadata.fresh:
            faults.append(f"{name} is not in the checkpoint")
        elif name in stored and stored[name].shape != shape:
            faults.append(f"{name} is {list(stored[name].shape)} there and {list(shape)} here")
    for name in sorted(stored.keys() - blueprint.shapes.keys()):
        # Other systems store a tied weight under each of its names.
        twin = stored.get(blueprint.aliases.get(name, ""))
        if not twin or [part.blob.xxh3 for part in twin.parts] != [part.blob.xxh3 for part in stored[name].parts]:
            faults.append(f"{name} is not in the model")
    if faults:
        fix = "use the model that was saved"
        if metadata.imported_from:
            fix += ", or import again with model=... and --map"
        yield Problem("model", f"its tensors differ from those of {checkpoint.path}: {listed(faults, 5)}", fix)


def _architecture_problems(checkpoint: Checkpoint, blueprint: Blueprint) -> Iterator[Problem]:
    ignored = _INCIDENTAL | ({"pad_token_id", "initializer_range"} if checkpoint.metadata.imported_from else set())
    if changes := list(_changes(checkpoint.metadata.hf_config, architecture_of(blueprint), ignored)):
        fix = f"undo the change, {_WEIGHTS_ONLY}"
        yield Problem("model", f"it has changed since {checkpoint.path} was saved: {listed(changes)}", fix)


def _optimizer_problems(checkpoint: Checkpoint, config: Config, state: _Slots) -> Iterator[Problem]:
    needed = {slot for its_slots in state.values() for slot in its_slots}
    slots, saved = checkpoint.optimizer_slots, checkpoint.metadata.config.get("optim") or {}
    target, saved_target = config.optim._target_, saved.get("_target_")
    if target != saved_target and slots:  # Two optimizers may mean different things by one name.
        was = saved_target or saved.get("name", "an imported optimizer")
        cause = f"{checkpoint.path} holds the state of {was}, not of {target or config.optim.name}"
        yield Problem("optim._target_", cause, f"use the optimizer that was saved, {_WEIGHTS_ONLY}")
    elif slots != needed and (saved or slots):
        has, needs = (", ".join(sorted(names)) or "no state" for names in (slots, needed))
        cause = f"{checkpoint.path} holds {has}, and this {target or config.optim.name} keeps {needs}"
        yield Problem("optim", cause, f"use the optimizer that was saved, {_WEIGHTS_ONLY}")
    elif saved and slots and not target and saved["name"] != config.optim.name:
        cause = f"{checkpoint.path} holds the state of {saved['name']}, not of {config.optim.name}"
        yield Problem("optim", cause, f"use optim={saved['name']}, {_WEIGHTS_ONLY}")
    elif saved and (faults := list(_state_faults(checkpoint, state))):
        cause = f"the state in {checkpoint.path} does not fit this optimizer: {listed(faults, 3)}"
        yield Problem("optim", cause, f"use the settings that were saved, {_WEIGHTS_ONLY}")


def _state_faults(checkpoint: Checkpoint, state: _Slots) -> Iterator[str]:
    """Other checks report a parameter that is new, resized or no longer frozen, as a change of the model."""
    cuts = checkpoint.metadata.cuts.get("tensors", {})
    for name, slots in state.items():
        if name in cuts and not cuts[name].get("frozen"):
            weight = checkpoint.tensors.get(Key(WEIGHT, name))
            for slot, shape in slots.items():
                stored = checkpoint.tensors.get(key := Key(slot, name))
                if stored is None:
                    yield f"{key} is not in it"
                elif weight and stored.shape not in (shape, weight.shape):
                    yield f"{key} is {list(stored.shape)} there and {list(shape)} here"


def _tuning_problems(checkpoint: Checkpoint, blueprint: Blueprint) -> Iterator[Problem]:
    saved, cuts = checkpoint.metadata.config.get("model", {}), checkpoint.metadata.cuts.get("tensors", {})
    # Checkpoints of the first release do not say that they are without rsLoRA.
    lora = {"rslora": False} | saved["lora"] if "lora" in saved else {}
    changes = list(_changes(lora, vars(blueprint.lora), {"target_modules", "path"}, "model.lora."))
    if saved:
        turned = [name for name in cuts if bool(cuts[name].get("frozen")) != (name in blueprint.frozen)]
        changes += [f"{name} is {'now' if name in blueprint.frozen else 'no longer'} frozen" for name in turned]
    if changes:
        cause = f"what is trained has changed since {checkpoint.path} was saved: {listed(changes, 3)}"
        yield Problem("model", cause, f"undo the change, {_WEIGHTS_ONLY}")


def _objective_problems(checkpoint: Checkpoint, config: Config) -> Iterator[Problem]:
    # The first release trained language models only.
    saved = checkpoint.metadata.config.get("objective", {"name": "lm"})
    before, now = saved.get("_target_") or saved["name"], config.objective._target_ or config.objective.name
    if before != now and not checkpoint.metadata.imported_from:
        cause = f"{checkpoint.path} was trained with {before}, not with {now}"
        yield Problem("objective", cause, f"undo the change, {_WEIGHTS_ONLY}")


def _data_problems(checkpoint: Checkpoint, config: Config, fingerprint: str) -> Iterator[Problem]:
    if not _data_changed(checkpoint, fingerprint) or config.checkpoint.restart_data:
        return
    saved = checkpoint.metadata.config
    before = {f"data.{key}": value for key, value in saved["data"].items()} | {"train.seed": saved["train"]["seed"]}
    now = {f"data.{key}": value for key, value in vars(config.data).items()} | {"train.seed": config.train.seed}
    changes = list(_changes(before, now, set())) or ["the files or the tokenizer hold something else"]
    fix = "restore the data, or set checkpoint.restart_data=true to go on from the first sample of the new data"
    yield Problem("data", f"it has changed since {checkpoint.path} was saved: {listed(changes)}", fix)


def _data_changed(checkpoint: Checkpoint, fingerprint: str) -> bool:
    return checkpoint.metadata.data_fingerprint not in ("", fingerprint)


def _changes(before: dict[str, Any], now: dict[str, Any], ignored: set[str], prefix: str = "") -> Iterator[str]:
    """Only keys on both sides count, so that an upgrade which adds a key does not strand a run."""
    for key in sorted(key for key in before.keys() & now.keys() - ignored if not key.startswith("_")):
        if isinstance(before[key], dict) and isinstance(now[key], dict):
            yield from _changes(before[key], now[key], ignored, f"{prefix}{key}.")
        elif before[key] != now[key]:
            yield f"{prefix}{key} was {before[key]!r} and is {now[key]!r}"
