"""Activations and their gradients on their way between stages.

Each pair of neighbours has a group of its own. On one group NCCL would make every send wait for all earlier ones.
"""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit.runtime import Groups, collectives

from .order import Message

Exchange = Callable[[], list[Tensor]]


class Neighbours:
    def __init__(self, groups: Groups, ranks: Sequence[int]) -> None:
        """`ranks` has the pp index of each stage."""
        self._ranks, self._device = ranks, groups.device
        self._links = _links(groups, wraps=abs(ranks[-1] - ranks[0]) > 1 and len(ranks) > groups.degrees.pp)
        self._here: dict[Message, list[Tensor]] = {}
        self._travelling: dict[int, deque[tuple[Message | None, Exchange]]] = {peer: deque() for peer in self._links}
        """Each exchange with the message that it brings, if any."""

    def put(self, message: Message, tensors: list[Tensor]) -> None:
        self._here[message] = tensors

    def take(self, message: Message) -> list[Tensor]:
        """What was started earlier with the same neighbour ends first, so waiting for that too costs nothing."""
        while message not in self._here:
            self._finish_oldest(self._ranks[message.source])
        return self._here.pop(message)

    def send(self, message: Message, tensors: Sequence[Tensor]) -> None:
        peer = self._ranks[message.target]
        exchange = collectives.start_pair_exchange(tensors, [], self._links[peer], self._device)
        self._travelling[peer].append((None, exchange))

    def receive(self, message: Message, like: Sequence[Tensor]) -> None:
        peer = self._ranks[message.source]
        exchange = collectives.start_pair_exchange([], like, self._links[peer], self._device)
        self._travelling[peer].append((message, exchange))

    def finish(self) -> None:
        for peer, travelling in self._travelling.items():
            while travelling:
                self._finish_oldest(peer)

    def _finish_oldest(self, peer: int) -> None:
        message, exchange = self._travelling[peer].popleft()
        received = exchange()
        if message:
            self._here[message] = received


def _links(groups: Groups, wraps: bool) -> dict[int, ProcessGroup]:
    """The group with each neighbour, by its pp index. If the pipeline `wraps`, the last rank sends to the first."""
    pp, me = groups.degrees.pp, groups.at["pp"]
    if pp == 2:
        return {1 - me: groups["pp"]}
    members = groups.topology.group_of("pp", groups.rank)
    # In a round, a rank is in one pair at most.
    rounds = [[(index, index + 1) for index in range(start, pp - 1, 2)] for start in (0, 1)]
    if wraps:
        rounds.append([(0, pp - 1)])
    links: dict[int, ProcessGroup] = {}
    for pairs in rounds:
        mine = next((pair for pair in pairs if me in pair), (me,))
        group = groups.subgroup([members[index] for index in mine], "pp")
        links |= {index: group for index in mine if index != me}
    return links
