"""Making a model's own code draw the numbers of the unsplit tensors, whatever part of them it is given."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.attention.dropout import AttentionDropout, DroppingWeights
from launcher.compat.torch import outside_modes
from launcher.errors import RunError
from launcher.models.analysis.draws import DrawSite
from launcher.models.attention import Attend, wrap_attention
from launcher.models.initialisation import derive_seed
from launcher.randomness.keys import BatchKeys, counting_keys, kept_elements, keys_of, uniform_elements
from launcher.randomness.operations import OPERATIONS, Chance, dropout, is_one_number
from launcher.shards.model_plan import ParallelBlock, is_inside

log = logging.getLogger(__name__)

CurrentKeys = Callable[[], BatchKeys | None]
"""Those of the rows that are running. None outside a training step, where torch's own operations run."""


class ExactDraws:
    """Make it before anything else changes the model, and call `finish` when all else has."""

    def __init__(self, model: nn.Module, sites: Sequence[DrawSite], keys: CurrentKeys, device: torch.device) -> None:
        self._model, self._keys = model, keys
        modules = dict(model.named_modules())
        by_owner: dict[str, list[_KeyedSite]] = defaultdict(list)
        self._sites: list[_KeyedSite] = []
        for site in sites:
            if site.module not in modules:  # A plan runs only some of the layers.
                continue
            if site.dims:
                self._sites.append(_KeyedSite(site, len(by_owner[site.owner]), device))
                by_owner[site.owner].append(self._sites[-1])
            else:
                self._sites.append(_KeyedSite(site, "attention", device))
                wrap_attention(modules[site.module], _attend_with_own_function)
        self._watched: list[str] = []
        """The modules in whose code each operation is looked at."""
        for owner, owned in by_owner.items():
            self._take_over(modules, owner, _InOrder(owned, keys))

    def _take_over(self, modules: dict[str, Any], owner: str, chance: "_InOrder") -> None:
        for name in dict.fromkeys(one.site.module for one in chance.sites):
            module: Any = modules[name]
            is_plain = type(module) is nn.Dropout
            if is_plain and "forward" not in vars(module):
                module.forward = _Forwards(module, chance).as_dropout
            else:
                module.forward = _Forwards(module, chance).watching
                if not all(one.site.compiles for one in chance.sites if one.site.module == name):
                    module.forward = torch.compiler.disable(module.forward)
                self._watched.append(name)
        modules[owner].forward = _Forwards(modules[owner], chance).from_the_first_draw

    def guard_idle_dropout(self, must_be_exact: bool) -> None:
        """A dropout module that the trial rows did not reach has no place, and other rows may reach it."""
        attentions = [one.site.module for one in self._sites if not one.dims]
        for name, module in self._model.named_modules():
            is_idle = type(module) is nn.Dropout and module.p and "forward" not in vars(module)
            if is_idle and not any(is_inside(name, attention) for attention in attentions):
                module.forward = _IdleDropout(name, module, self._keys, must_be_exact).forward

    def keep(self, block: ParallelBlock, spans: Sequence[range], width: int) -> None:
        """Of the `width` inputs of the block's row that this rank has had so far, it now has only `spans`."""
        for one in self._sites:
            if one.site.block == block and one.site.split_dim is not None:
                each = width // len(one.share)  # A head is several inputs.
                one.share = torch.cat([one.share[span.start // each : span.stop // each] for span in spans])

    def draws_in(self, module: str) -> bool:
        return any(is_inside(one.site.module, module) for one in self._sites)

    def finish(self, layers: Sequence[str]) -> None:
        modules = dict(self._model.named_modules())
        for one in self._sites:
            if not one.site.dims and one.site.module in modules:
                wrap_attention(modules[one.site.module], partial(_attend_with_keys, one, self._keys))
        for layer in layers:
            if any(name != layer and (not name or is_inside(layer, name)) for name in self._watched):
                modules[layer].forward = partial(_unwatched, modules[layer].forward)


class _KeyedSite:
    """Its keys are tensors, so that layers which differ only in them share their compiled code."""

    def __init__(self, site: DrawSite, number: int | str, device: torch.device) -> None:
        self.site, self.dims, self.split_dim = site, site.dims, site.split_dim
        self._is_flat = site.in_flat_block and site.dims[0] == "rows x tokens"
        self.key = keys_of(0, device, seed=derive_seed(site.owner, number))
        self.share = keys_of(np.arange(site.split_size), device)
        """The keys of this rank's part along `split_dim`."""

    def draw(self, make: Callable[..., Tensor], keys: BatchKeys, shape: Sequence[int], *options: Any) -> Tensor:
        """`make` gives the rows on dim 0, and the other dims in their order."""
        if len(shape) != len(self.dims):
            raise self.unexpected(shape)
        rows, rows_at = keys.rows.shape[0], 0
        sizes: list[int] = []
        indices: list[Tensor | None] = []
        for dim, (kind, size) in enumerate(zip(self.dims, shape, strict=True)):
            if kind in ("rows", "rows x tokens"):
                rows_at, size = dim, size // rows
                if size * rows != shape[dim] or (kind == "rows" and size != 1):
                    raise self.unexpected(shape)
            if kind != "rows":
                sizes.append(size)
                indices.append(self._keys_along(dim, size, keys, shape))
        drawn = make(keys.rows, self.key, indices, sizes, *options)
        if self._is_flat and keys.runs > 1 and sizes[0] == keys.tokens[-2].shape[0]:
            # Such a block gathers all rows of one rank's run, and then all rows of the next one's.
            drawn = drawn.unflatten(1, (keys.runs, -1)).transpose(0, 1)
        return drawn.movedim(0, rows_at).reshape(shape)

    def _keys_along(self, dim: int, size: int, keys: BatchKeys, shape: Sequence[int]) -> Tensor | None:
        if dim == self.split_dim:
            parts: Sequence[Tensor] = (self.share,)
        elif self.dims[dim] != "fixed" and keys.tokens:
            # Each axis that splits the tokens leaves fewer, so their number tells which they are.
            parts = keys.tokens
        else:
            return None
        for part in parts:
            if part.shape[0] == size:
                return part
        raise self.unexpected(shape)

    def unexpected(self, shape: Sequence[int]) -> RunError:
        return RunError(
            f"{self.site.module or 'the model'} draws random numbers of shape {list(shape)}, which it did not on trial "
            "rows, so their place in the unsplit tensor is not known. Set train.dropout=fast."
        )


class _InOrder(Chance):
    """The draws of one owner."""

    def __init__(self, sites: list[_KeyedSite], keys: CurrentKeys) -> None:
        self.sites, self.keys, self.drawn = sites, keys, 0

    def kept(self, shape: Sequence[int], rate: float, of: Tensor) -> Tensor:
        return self._next(kept_elements, shape, rate)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self._next(uniform_elements, shape)

    def _next(self, make: Callable[..., Tensor], shape: Sequence[int], *options: Any) -> Tensor:
        keys = self.keys()
        assert keys is not None
        if self.drawn == len(self.sites):
            raise self.sites[-1].unexpected(shape)
        self.drawn += 1
        return self.sites[self.drawn - 1].draw(make, keys, shape, *options)


class _Redirecting(TorchFunctionMode):
    def __init__(self, chance: Chance) -> None:
        super().__init__()
        self._chance = chance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in OPERATIONS and not is_one_number(func, args):
            return OPERATIONS[func](self._chance, *args, **kwargs)
        return func(*args, **kwargs)


class _Forwards:
    """What may take the place of a module's `forward`. Compiled code is shared between methods, but not partials."""

    def __init__(self, module: Any, chance: _InOrder) -> None:
        self._module, self._forward, self._chance = module, module.forward, chance

    def from_the_first_draw(self, /, *args: Any, **kwargs: Any) -> Any:
        self._chance.drawn = 0
        return self._forward(*args, **kwargs)

    def as_dropout(self, input: Tensor) -> Tensor:
        if self._chance.keys() is None:
            return self._forward(input)
        return dropout(self._chance, input, self._module.p, self._module.training, self._module.inplace)

    def watching(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._chance.keys() is None:
            return self._forward(*args, **kwargs)
        with _Redirecting(self._chance):
            return self._forward(*args, **kwargs)


class _IdleDropout:
    def __init__(self, name: str, module: nn.Dropout, keys: CurrentKeys, must_be_exact: bool) -> None:
        self._name, self._module, self._forward, self._keys = name, module, module.forward, keys
        self._must_be_exact, self._has_warned = must_be_exact, False

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if self._module.training and self._keys() is not None and not self._has_warned:
            said = f"{self._name} did not run on the trial rows, so its masks depend on the layout."
            if self._must_be_exact:
                raise RunError(f"{said} Set train.dropout=fast.")
            log.warning("%s", said)
            self._has_warned = True
        return self._forward(input)


def _unwatched(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A layer runs alike when it is recomputed, and pays nothing for the draws of the modules around it."""
    with outside_modes(_Redirecting):
        return forward(*args, **kwargs)


# Compiled code would take the blocks as constants.
@torch.compiler.disable
def _attend_with_keys(
    site: _KeyedSite,
    current: CurrentKeys,
    inner: Attend,
    module: Any,
    query: Tensor,
    key: Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    """Ahead of all that a plugin does to attention."""
    if options.get("dropout") and (keys := current()) is not None:
        if query.shape[:2] != (len(keys.rows), len(site.share)):
            raise site.unexpected((*query.shape[:3], key.shape[2]))
        queries, others = (
            keys.tokens[0] if keys.tokens else counting_keys(one.shape[2], one.device) for one in (query, key)
        )
        options["dropout"] = AttentionDropout(options["dropout"], site.key, keys.rows, site.share, queries, others)
    with outside_modes(_Redirecting):
        return inner(module, query, key, *rest, **options)


def _attend_with_own_function(own: Attend, *args: Any, **options: Any) -> Any:
    if not isinstance(given := options.get("dropout"), AttentionDropout):
        return own(*args, **options)
    with DroppingWeights(given):
        return own(*args, **options | {"dropout": given.rate})
