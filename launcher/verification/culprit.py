"""After a failure: the first place, going forward and then backward, where the layout leaves the one process."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from launcher.models.blueprint import Blueprint
from launcher.verification.recording import Activations, comparable_modules

LOSS = "loss"


def first_departure(
    blueprint: Blueprint,
    seen: list[Activations],
    expected: dict[tuple[str, str], Tensor],
    failed: list[tuple[str, str]],
    tolerance: float,
) -> tuple[str, str]:
    """A module's name, or `LOSS`, and a sentence. `failed` holds the kind and name of each failed comparison."""
    modules = [name for name in comparable_modules(blueprint) if (name, "output") in expected]
    for name in modules:
        if (error := _error(seen, expected, name, "output")) > tolerance:
            return name, f"the output of {name} is off by {error:.1e}; every output before it agrees"
    if ("metric", "loss") in failed:
        return LOSS, "the hidden states agree and the loss does not: the head, or how tokens are weighted, is wrong"
    for later, name in pairwise([LOSS, *reversed(modules)]):
        if (error := _error(seen, expected, name, "gradient")) > tolerance:
            source = "the loss and the head" if later == LOSS else later
            return later, f"the gradient that reaches {name} from {source} is off by {error:.1e}; later ones agree"
    for module in reversed(list(blueprint.trace.calls)):
        for kind, name in failed:
            if name.rpartition(".")[0] == module:
                return module, f"the activations and their gradients agree, but not the {kind} of {name}"
    kind, name = failed[0]
    return name, f"the activations and their gradients agree, but not the {kind} {name}"


def _error(seen: list[Activations], expected: dict[tuple[str, str], Tensor], name: str, kind: str) -> float:
    """The worst relative error of any rank, over the tokens that are not padding."""
    if (name, kind) not in expected:
        return 0.0
    whole, worst = expected[name, kind].numpy(), 0.0
    size = float(np.sqrt(np.nansum(whole**2))) or 1.0
    for rank in seen:
        squares = 0.0
        for row, tokens, values in rank.get((name, kind), ()):
            inside = tokens < whole.shape[1]
            squares += float(np.nansum((values[inside] - whole[row, tokens[inside]]) ** 2))
        worst = max(worst, squares**0.5 / size)
    return worst
