"""Training a part of a model: frozen parameters, and LoRA adapters that follow the cuts of the layers they adapt."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from math import sqrt
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.compat.peft import peft_refuses
from launcher.config.schema.model import LoraConfig, ModelConfig
from launcher.errors import Problem, RequestError
from launcher.models.adapter_names import BASE_LAYER, OF_EMBEDDING, OF_LINEAR, STACKED, AdapterKind, plain_name
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Call, Trace
from launcher.models.dense_experts import was_dense
from launcher.models.experts import adapt_experts, projections_of
from launcher.models.patterns import LINEAR, matching
from launcher.models.starting_adapter import StartingAdapter
from launcher.shards.model_plan import Cut, is_inside, parents

Targets = dict[str, AdapterKind]
"""What has an adapter: linear layers, the embedding, and weights of stacked experts."""
_KEY = "model.lora.target_modules"


def lora_alpha(lora: LoraConfig) -> float:
    return lora.alpha or 2 * lora.r


def lora_scale(lora: LoraConfig) -> float:
    return lora_alpha(lora) / (sqrt(lora.r) if lora.rslora else lora.r)


def lora_targets(model: Any, lora: LoraConfig, parts: Parts, trace: Trace, start: StartingAdapter | None) -> Targets:
    if not lora.r:
        if lora != LoraConfig():
            raise RequestError(Problem("model.lora.r", "is 0, which switches LoRA off", "give the adapters a rank"))
        return {}
    if find_spec("peft") is None:
        raise RequestError(
            Problem("model.lora.r", "peft is not installed", "run: pip install 'parallel-launcher[lora]'")
        )
    linears = [name for name, module in model.named_modules() if _is_linear_map(module, trace.calls.get(name))]
    linears = [name for name in linears if not peft_refuses(model, name)]
    usual = [name for name in linears if not parts.layers or set(parts.layers).intersection(parents(name))]
    allowed = {name: OF_LINEAR for name in linears if name in usual or name == parts.head}
    for name in parts.experts:
        # peft takes the weights of dense experts to be [out, in], and could not load such an adapter.
        if not was_dense(experts := model.get_submodule(name)):
            allowed |= {f"{name}.{weight}": STACKED for weight in projections_of(experts)}
    if parts.embedding:
        allowed[parts.embedding] = OF_EMBEDDING

    chosen = {name for pattern in lora.target_modules for name in _matching_targets(allowed, pattern)}
    if start:
        chosen.update(start.targets(list(allowed)))
    elif not (chosen := chosen or set(usual) - {parts.head}):
        cause = "the model's layers have no linear layer to adapt"
        raise RequestError(Problem(_KEY, cause, "use model.freeze instead"))
    targets = {name: kind for name, kind in allowed.items() if name in chosen}
    if parts.embedding in targets and (objection := _why_not_the_embedding(model, parts, trace)):
        fix = f"train it in full, with model.trainable=[{parts.embedding}]"
        raise RequestError(Problem(_KEY, f"{parts.embedding} cannot have an adapter: {objection}", fix))
    if lora.dropout and STACKED in targets.values():
        cause = "adapters on stacked experts have no dropout, and peft would not load them with any"
        raise RequestError(Problem("model.lora.dropout", cause, "set it to 0"))
    return targets


def _is_linear_map(module: Any, calls: list[Call] | None) -> bool:
    """Some subclasses are more: a router that also returns its choice, or a projection of each group of heads."""
    if not isinstance(module, LINEAR) or not calls or not isinstance(result := calls[0].result, Tensor):
        return False
    return result.shape[-1] == (module.nf if isinstance(module, Conv1D) else module.out_features)


def _matching_targets(allowed: Targets, pattern: str) -> list[str]:
    """A pattern that matches linear layers stands for those alone: `down_proj` is a name in the experts too."""
    linears = [name for name, kind in allowed.items() if kind is OF_LINEAR]
    stacks = dict.fromkeys(name.rpartition(".")[0] for name, kind in allowed.items() if kind is STACKED)
    for names in filter(None, (linears, [*stacks, *allowed])):
        try:
            found = set(matching(names, pattern, _KEY))
        except RequestError:
            continue
        return [name for name in allowed if name in found or name.rpartition(".")[0] in found & stacks.keys()]
    ends = (".".join(name.split(".")[-2 if kind is STACKED else -1 :]) for name, kind in allowed.items())
    fix = f"name some of these layers: {', '.join(dict.fromkeys(ends))}"
    raise RequestError(Problem(_KEY, f"the pattern {pattern!r} matches nothing", fix))


def _why_not_the_embedding(model: Any, parts: Parts, trace: Trace) -> str | None:
    """An adapter is added to the module's result. Merged into the weight, it must compute the same."""
    embedding, graph = model.get_submodule(parts.embedding), trace.graph
    is_lookup = type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale")
    if not isinstance(embedding, nn.Embedding) or not is_lookup or embedding.max_norm:
        return "it is no plain lookup"
    if parts.embedding not in trace.calls:
        return "the model reads its weight without calling it"
    lookups, projections = trace.calls[parts.embedding or ""], trace.calls.get(parts.head or "?", [])
    own = set().union(
        *(graph.nodes(call.output) for call in lookups),
        *(graph.nodes(call.output, [call.input]) for call in projections),
    )
    if graph.exits(own) - {call.output.grad_fn for call in (*lookups, *projections)}:
        return "the model uses its weight elsewhere too"
    return None


def add_adapters(model: Any, lora: LoraConfig, targets: Targets) -> None:
    """Freeze the model, and give each target an adapter. peft wraps each adapted module, under its old name."""
    model.requires_grad_(False)
    if modules := [name for name, kind in targets.items() if kind is not STACKED]:
        _wrap(model, lora, modules)
    weights: dict[str, list[str]] = defaultdict(list)
    for name in stacked_targets(targets):
        experts, _, weight = name.rpartition(".")
        weights[experts].append(weight)
    for experts, names in weights.items():
        adapt_experts(model.get_submodule(experts), names, lora.r, lora_scale(lora))


def stacked_targets(targets: Targets) -> list[str]:
    return [name for name, kind in targets.items() if kind is STACKED]


def _wrap(model: Any, lora: LoraConfig, modules: Sequence[str]) -> None:
    import peft

    # Full names, since peft takes a short one, or a regular expression, to mean stacked experts too.
    settings = peft.LoraConfig(
        r=lora.r,
        target_modules=list(modules),
        lora_alpha=lora_alpha(lora),
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        fan_in_fan_out=isinstance(model.get_submodule(modules[0]), Conv1D),
    )
    with warnings.catch_warnings():
        # It warns that adapters on tied weights are hard to merge. An export unties the weights first.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        peft.inject_adapter_in_model(settings, model)
    adapted = {name for name, module in model.named_modules() if hasattr(module, "lora_A")}
    if odd := adapted ^ set(modules):
        cause = f"peft does not adapt just the layers that were named: see {min(odd)}"
        raise RequestError(Problem(_KEY, cause, "name other layers"))


def adapted_cuts(model: Any, cuts: dict[str, Cut], targets: Targets) -> dict[str, Cut]:
    """The matrix on the split side of a weight is split with it. The other is whole, with a summed gradient."""
    cuts = dict(cuts)
    for name, kind in targets.items():
        weight, in_by_out = cuts.get(name + kind.weight), _is_in_by_out(model, name, kind)
        for own in ("weight", "bias"):
            if f"{name}.{own}" in cuts:
                cuts[f"{name}{BASE_LAYER}.{own}"] = cuts.pop(f"{name}.{own}")
        if weight:
            cuts[name + kind.down], cuts[name + kind.up] = Cut(in_block=True), Cut(in_block=True)
        if weight and "sections" in weight:
            # The matrices are [rank, in] and [out, rank], behind the experts' dim if there is one.
            first = 1 if kind is STACKED else 0
            if (weight["dim"] == first) == in_by_out:
                cuts[name + kind.down] = Cut(dim=first + 1, sections=weight["sections"])
            else:
                cuts[name + kind.up] = Cut(dim=first, sections=weight["sections"])
        if in_by_out:
            cuts.setdefault(name + kind.up, Cut())["in_by_out"] = True
    return cuts


def _is_in_by_out(model: Any, name: str, kind: AdapterKind) -> bool:
    if kind is STACKED:
        return model.get_submodule(name.rpartition(".")[0]).is_transposed
    return isinstance(model.get_submodule(name).base_layer, Conv1D | nn.Embedding)


def freeze(model: nn.Module, config: ModelConfig, idle: tuple[str, ...], has_adapters: bool) -> None:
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
    if config.trainable and not config.freeze and not has_adapters and all(is_trained):
        raise RequestError(
            Problem("model.trainable", "nothing is frozen", "add model.freeze=['*'] to train only these")
        )
    if not any(is_trained):
        cause = f"every parameter {'that text reaches ' if idle else ''}is frozen"
        raise RequestError(Problem("model.freeze", cause, "name exceptions in model.trainable"))
