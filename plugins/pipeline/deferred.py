"""Weight gradients that wait, so that zero-bubble schedules can send the input's gradient first.

torch's own split walks the graph a second time, in an order of its own. That repeats recomputed layers with their
collectives, and reads parameters that sharding has freed. Here the backward pass runs once, and each linear layer
leaves its one matmul for later.
"""

from collections.abc import Iterable
from functools import partial

from torch import nn

from launcher.toolkit.runtime import Deferred, Linear, Pending


class DeferredWeights:
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._pending: dict[nn.Module, Pending] = {}
        for layer in layers:
            self._pending[layer] = []
            for module in layer.modules():
                if linear := Linear.of(module):
                    linear.pending = self._pending[layer]

    def take(self) -> Deferred:
        """What the last backward pass left, last layer first."""
        work: Deferred = {}
        for layer, pending in reversed(self._pending.items()):
            if pending:
                work[layer] = partial(_accumulate, pending.copy())
                pending.clear()
        return work


def _accumulate(pending: Pending) -> None:
    while pending:
        weight, left, right = pending.pop()
        weight.backward(left @ right)
