"""Results that a recomputed layer takes from its first run.

torch's selective checkpointing watches operators as they are dispatched, so it must be traced together with a compiled
layer, and gives up at the first graph break. A tape is read inside our own operators, and works alike with or without
compilation.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from launcher.compat.torch import version_of

_running: "Tape | None" = None


class Tape:
    """Of one layer and one microbatch. Its first run records, and its second replays."""

    def __init__(self, selective: bool, compiled: bool) -> None:
        self.selective = selective
        """Whether it keeps costly results too, or only choices."""
        self.replaying = False
        self._compiled = compiled
        self._entries: deque[list[tuple[Tensor, int]]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        global _running
        outer, _running = _running, self
        try:
            yield
        finally:
            _running, self.replaying = outer, True

    def take(self, compute: Callable[[], Sequence[Tensor]], copy: bool) -> Sequence[Tensor]:
        if self.replaying:
            entry = self._entries.popleft()
            # The model may have changed a result in place since.
            if all(version_of(tensor) == version for tensor, version in entry):
                return [tensor for tensor, _ in entry]
            return compute()
        results = compute()
        # Compiled code reuses a result's memory, and leaves no sign of it.
        saved = [result.clone() if copy or self._compiled else result.detach() for result in results]
        self._entries.append([(tensor, version_of(tensor)) for tensor in saved])
        return results


def costly(compute: Callable[[], Sequence[Tensor]], copy: bool = False) -> Sequence[Tensor]:
    """`compute()`, which selective recomputation does not run again. With `copy`, not even after a change in place."""
    return _running.take(compute, copy) if _running and _running.selective else compute()


def choice(compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """`compute()`, which no recomputation runs again, since rounding might turn it another way."""
    return _running.take(compute, copy=True) if _running else compute()


def replaying_costly() -> bool:
    """Whether costly results now come from a tape."""
    return _running is not None and _running.selective and _running.replaying
