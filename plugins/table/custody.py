"""Which modules can be tables, and what is saved with each."""

from collections.abc import Iterator

import torch
from torch import nn

from launcher import Config, Problem
from launcher.toolkit import Custody, RequestError
from launcher.toolkit.runtime import matching

from .cuts import BY_ROW, CLOCK, STYLE, slot_shapes
from .settings import KEY, given_settings, read_settings

_LOOKUPS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


def take_tables(model: nn.Module, tables: list[str], config: Config) -> dict[str, Custody]:
    settings = read_settings(config)
    if not tables and given_settings(config):
        fix = f"name the embeddings, as in model.plan.styles.NAME={STYLE}"
        raise RequestError(Problem(KEY, f"no module has the style {STYLE}", fix))
    faults = [(name, *fault) for name in tables for fault in _faults(model, name)]
    if faults:
        raise RequestError(*(Problem("model.plan.styles", f"{name} {cause}", fix) for name, cause, fix in faults))
    any_ids = {name for pattern in settings.any_ids for name in matching(tables, pattern, f"{KEY}.any_ids")}
    custody = {}
    for name in tables:
        shape, buffers = tuple(model.get_parameter(f"{name}.weight").shape), {}
        if name in any_ids:
            # One number stretched over the rows, since no rank ever holds a whole table.
            zeros = {key: torch.zeros((), dtype=getattr(torch, dtype)) for key, dtype in BY_ROW.items()}
            buffers = {f"{name}.{key}": zero.expand(shape[0]) for key, zero in zeros.items()}
            buffers[f"{name}.{CLOCK}"] = torch.zeros((), dtype=torch.int64)
        custody[f"{name}.weight"] = Custody(slot_shapes(settings.optimizer, shape), buffers)
    return custody


def _faults(model: nn.Module, name: str) -> Iterator[tuple[str, str]]:
    """Each cause with its fix."""
    module = model.get_submodule(name)
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        fix = "name an nn.Embedding or an nn.EmbeddingBag; a pattern that ends in `.*` names all of a list"
        yield f"is a {type(module).__name__}, which cannot be a table", fix
        return
    if type(module).forward not in _LOOKUPS or "forward" in vars(module) or list(module.state_dict()) != ["weight"]:
        yield "is more than a lookup", "do the rest in a module around a plain nn.Embedding or nn.EmbeddingBag"
    if module.max_norm is not None:
        yield "has max_norm, which would change its rows in the order of the microbatches", "leave it out"
    if module.scale_grad_by_freq:
        yield "has scale_grad_by_freq, which counts in each microbatch and so depends on the layout", "leave it out"
    names = [other for other, one in model.named_parameters(remove_duplicate=False) if one is module.weight]
    if len(names) > 1:
        yield f"has a weight with two names, {names[0]} and {names[1]}", "untie them, or keep the module under one name"
