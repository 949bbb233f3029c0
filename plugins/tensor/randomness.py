"""Fast dropout's masks, which differ between mp ranks where their activations do, and agree everywhere else."""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.toolkit.runtime import Groups


def own_randomness(start: nn.Module, end: nn.Module, groups: Groups) -> None:
    """From the call of `start` until `end` returns, draw from a stream of this rank's own."""
    device = groups.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    shared_state: list[Tensor] = []

    # The seed comes from the shared stream, so that recomputing a layer draws the same masks again.
    @torch.compiler.disable
    def enter(*_: Any) -> None:
        seed = int(torch.randint(2**62, ()))
        shared_state[:] = [generator.get_state()]
        generator.manual_seed(seed + groups.at["mp"])

    @torch.compiler.disable
    def leave(*_: Any) -> None:
        generator.set_state(shared_state[0])

    start.register_forward_pre_hook(enter)
    end.register_forward_hook(leave)
