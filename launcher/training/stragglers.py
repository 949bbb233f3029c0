"""Ranks that keep the others waiting, step after step."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median

log = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 6
_SLOWER = 1.25
# Less than this costs the run little, or is the noise of a very short step.
_SHARE_OF_STEP, _LEAST_SECONDS = 0.05, 0.02
_SHOWN = 8


class Stragglers:
    """A rank is held against its peers: those with as much work. Every rank is shown the same times."""

    def __init__(self, peers: Sequence[Hashable], names: Sequence[str], hosts: Sequence[str], warns: bool) -> None:
        """Each has an entry for each rank. Ranks with equal `peers` are compared."""
        self._groups: dict[Hashable, list[int]] = defaultdict(list)
        for rank, key in enumerate(peers):
            self._groups[key].append(rank)
        self._names, self._hosts, self._warns = names, hosts, warns
        self._suspects: dict[int, list[float]] = {}
        self._named: set[int] = set()

    @property
    def wants_next_step(self) -> bool:
        """Whether a rank has been slow in each step since the last measured one, so that the next is measured too."""
        return bool(self._suspects)

    def observe(self, busy_seconds: Sequence[float], tokens: Sequence[float]) -> None:
        """What each rank has spent on a step, without its waits for others, and the tokens that it had."""
        slow, margin = {}, max(_LEAST_SECONDS, _SHARE_OF_STEP * max(busy_seconds))
        for ranks in self._groups.values():
            usual = sorted(ranks, key=busy_seconds.__getitem__)[(len(ranks) - 1) // 2]
            for rank in ranks:
                # Longer rows are an excuse, and attention's time grows with their square.
                fair = busy_seconds[usual] * max(1.0, tokens[rank] / (tokens[usual] or 1)) ** 2
                if busy_seconds[rank] > max(_SLOWER * fair, fair + margin):
                    slow[rank] = busy_seconds[rank] - busy_seconds[usual]
        # Only those that were slow from the start stay suspects, so that noise cannot keep the measuring going.
        ranks = [rank for rank in self._suspects or slow if rank in slow and rank not in self._named]
        self._suspects = {rank: [*self._suspects.get(rank, ()), slow[rank]] for rank in ranks}
        if any(len(excess) >= _STEPS_IN_A_ROW for excess in self._suspects.values()):
            if self._warns:
                self._warn(max(busy_seconds))
            self._named.update(self._suspects)
            self._suspects = {}

    def _warn(self, step_seconds: float) -> None:
        by_host = defaultdict(list)
        for rank in self._suspects:
            by_host[self._hosts[rank]].append(rank)
        for host, ranks in list(by_host.items())[:_SHOWN]:
            excess = max(median(self._suspects[rank]) for rank in ranks)
            log.warning(
                "host %s is slow: %s took %.2f s longer than the ranks with the same work, of about %.2f s, in %d steps"
                " in a row. Check its GPUs' clocks, its CPUs and its disk, or leave the host out",
                host,
                ", ".join(self._names[rank] for rank in ranks),
                excess,
                step_seconds,
                _STEPS_IN_A_ROW,
            )
        if len(by_host) > _SHOWN:
            log.warning("these hosts are slow too: %s", ", ".join(list(by_host)[_SHOWN:]))
