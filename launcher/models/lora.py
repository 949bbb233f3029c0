"""Training a part of a model: frozen parameters, and LoRA adapters that follow the cuts of the layers they adapt."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.config.schema.model import LoraConfig, ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Trace
from launcher.models.patterns import LINEAR, matching
from launcher.shards.model_plan import Cut, is_inside, parents

DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"
"""What follows an adapted module's name in the names of its two matrices."""


def plain_name(name: str) -> str:
    """A tensor's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def lora_alpha(lora: LoraConfig) -> float:
    return lora.alpha or 2 * lora.r


def lora_targets(model: nn.Module, lora: LoraConfig, parts: Parts, trace: Trace) -> list[str]:
    if not lora.r:
        if lora != LoraConfig():
            raise RequestError(Problem("model.lora.r", "is 0, which switches LoRA off", "give the adapters a rank"))
        return []
    if find_spec("peft") is None:
        raise RequestError(
            Problem("model.lora.r", "peft is not installed", "run: pip install 'parallel-launcher[lora]'")
        )
    linears = [name for name, module in model.named_modules() if isinstance(module, LINEAR) and name in trace.calls]
    usual = [name for name in linears if not parts.layers or set(parts.layers).intersection(parents(name))]
    allowed = [name for name in linears if name in usual or name == parts.head]
    key = "model.lora.target_modules"
    try:
        chosen = {name for pattern in lora.target_modules for name in matching(allowed, pattern, key)}
    except RequestError as error:
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in allowed))
        raise RequestError(Problem(key, error.problems[0].cause, f"name some of these layers: {names}")) from None
    if parts.head in chosen and _is_tied(model, f"{parts.head}.weight"):
        cause = f"{parts.head} shares its weight with the embedding, so its adapter could not be merged"
        raise RequestError(Problem(key, cause, f"train it in full, with model.trainable=[{parts.head}]"))
    if not (chosen := chosen or set(usual) - {parts.head}):
        raise RequestError(Problem(key, "the model's layers have no linear layer to adapt", "use model.freeze instead"))
    return [name for name in linears if name in chosen]


def _is_tied(model: nn.Module, name: str) -> bool:
    weight = model.get_parameter(name)
    return sum(one is weight for _, one in model.named_parameters(remove_duplicate=False)) > 1


def add_adapters(model: Any, lora: LoraConfig, targets: list[str]) -> None:
    """peft wraps each target, under its old name, and freezes the rest."""
    import peft

    in_by_out = isinstance(model.get_submodule(targets[0]), Conv1D)
    # Full names, since peft takes a short one, or a regular expression, to mean stacked experts too.
    options = {"lora_alpha": lora_alpha(lora), "lora_dropout": lora.dropout, "fan_in_fan_out": in_by_out}
    peft.inject_adapter_in_model(peft.LoraConfig(r=lora.r, target_modules=targets, **options), model)
    adapted = {name for name, module in model.named_modules() if hasattr(module, "lora_A")}
    if odd := adapted ^ set(targets):
        cause = f"peft does not adapt just the layers that were named: see {min(odd)}"
        raise RequestError(Problem("model.lora.target_modules", cause, "name other layers"))


def adapted_cuts(model: Any, cuts: dict[str, Cut], targets: list[str], rows: set[str]) -> dict[str, Cut]:
    """The matrix on the split side of a layer is split with it. The other is whole, with a summed gradient."""
    cuts = dict(cuts)
    for name in targets:
        weight = cuts.get(f"{name}.weight")
        for own in ("weight", "bias"):
            if f"{name}.{own}" in cuts:
                cuts[f"{name}.base_layer.{own}"] = cuts.pop(f"{name}.{own}")
        if weight:
            cuts[name + DOWN], cuts[name + UP] = Cut(in_block=True), Cut(in_block=True)
        if weight and "sections" in weight:
            cuts[name + (DOWN if name in rows else UP)] = Cut(dim=int(name in rows), sections=weight["sections"])
        if isinstance(model.get_submodule(name).base_layer, Conv1D):
            cuts.setdefault(name + UP, Cut())["in_by_out"] = True
    return cuts


def freeze(model: nn.Module, config: ModelConfig, idle: tuple[str, ...]) -> None:
    """Apply `freeze` and `trainable`. Tied parameters go together, by whichever name they are matched."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    in_use = {id(one) for name, one in parameters.items() if not any(is_inside(name, module) for module in idle)}
    for parameter in parameters.values():
        parameter.requires_grad &= id(parameter) in in_use
    names = dict.fromkeys(name for full in parameters for name in (*parents(plain_name(full)), plain_name(full)))
    for key, trained in (("freeze", False), ("trainable", True)):
        chosen = {name for pattern in getattr(config, key) for name in matching(names, pattern, f"model.{key}")}
        for name, parameter in parameters.items():
            if chosen.intersection((*parents(plain_name(name)), plain_name(name))):
                parameter.requires_grad = trained
    is_trained = [one.requires_grad for one in parameters.values() if id(one) in in_use]
    if config.trainable and not config.freeze and not config.lora.r and all(is_trained):
        raise RequestError(
            Problem("model.trainable", "nothing is frozen", "add model.freeze=['*'] to train only these")
        )
    if not any(is_trained):
        cause = f"every parameter {'that text reaches ' if idle else ''}is frozen"
        raise RequestError(Problem("model.freeze", cause, "name exceptions in model.trainable"))
