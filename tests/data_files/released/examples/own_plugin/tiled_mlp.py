"""A strategy of your own: each MLP runs on one tile of the tokens at a time, and again in the backward pass.

Its wide activations then never exist for the whole sequence. From this folder:

pip install .
launch plugins.tiled_mlp.tiles=4 parallel.mp=2
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import launcher


class TiledMlp(launcher.Plugin):
    order = 5  # Ahead of the built-in plugins, so that their collectives stay outside the tiles.

    @property
    def tiles(self) -> int:
        return self.config.plugins["tiled_mlp"].get("tiles", 2)

    def wanted(self) -> bool:
        return self.config.plugins.get("tiled_mlp") is not None

    def check(self, blueprint: launcher.Blueprint) -> Iterator[launcher.Problem]:
        if not isinstance(self.tiles, int) or self.tiles < 1:
            yield launcher.Problem("plugins.tiled_mlp.tiles", f"cannot be {self.tiles!r}", "use 1 or more")
        layers = [blueprint.model.get_submodule(name) for name in blueprint.parts.layers]
        if blueprint.parts.experts or not all(hasattr(layer, "mlp") for layer in layers):
            yield launcher.Problem("plugins.tiled_mlp", "it needs a dense `mlp` in each layer", "leave it out")

    def apply(self, job: launcher.Job) -> None:
        for layer in job.layers:
            layer.mlp.forward = partial(tiled, layer.mlp.forward, self.tiles)


def tiled(forward: Callable[[torch.Tensor], torch.Tensor], tiles: int, hidden: torch.Tensor) -> torch.Tensor:
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in hidden.chunk(tiles, dim=1)], dim=1)
