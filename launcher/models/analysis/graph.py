"""Questions about the autograd graph of a trace."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

Stops = Iterable[Tensor | None]


class Graph:
    def __init__(self, result: Tensor, leaves: dict[str, Tensor]) -> None:
        self._names = {id(leaf): name for name, leaf in leaves.items()}
        self._users: dict[Any, list[Any]] = defaultdict(list, {result.grad_fn: [None]})
        for node in self.nodes(result):
            for parent, _ in node.next_functions:
                self._users[parent].append(node)

    def operations(self) -> list[str]:
        """The names of all operations, each with how often its result is used, in an order that is always the same."""
        return sorted(f"{node.name()} {len(users)}" for node, users in self._users.items() if node is not None)

    def nodes(self, tensor: Tensor, until: Stops = ()) -> set[Any]:
        """The operations that `tensor` depends on, other than through the tensors in `until`."""
        return self._walk(tensor, (), until)

    def edge(self, tensor: Tensor | None, wanted: Collection[Any], until: Stops = ()) -> set[Any]:
        """Those of the `wanted` operations that are met first on some way back from `tensor`."""
        return {node for node in self._walk(tensor, wanted, until) if node in wanted}

    def exits(self, nodes: set[Any]) -> set[Any]:
        """Those of `nodes` whose results are used elsewhere."""
        return {node for node in nodes if not nodes.issuperset(self._users[node])}

    def parameters(self, nodes: Iterable[Any]) -> set[str]:
        return {name for node in nodes if (name := self._names.get(id(getattr(node, "variable", None))))}

    def _walk(self, tensor: Tensor | None, last: Collection[Any], until: Stops) -> set[Any]:
        stops = {None} | {stop.grad_fn for stop in until if stop is not None}
        found: set[Any] = set()
        waiting: list[Any] = [] if tensor is None else [tensor.grad_fn]
        while waiting:
            if (node := waiting.pop()) not in found and node not in stops:
                found.add(node)
                waiting += [] if node in last else [parent for parent, _ in node.next_functions]
        return found
