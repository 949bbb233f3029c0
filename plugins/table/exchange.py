"""Sending ids to the ranks that hold their rows, and bringing the answers back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.toolkit import RunError
from launcher.toolkit.runtime import Groups, collectives

from .cuts import holder_index


class IdRoute(NamedTuple):
    """The way of some ids to their holders."""

    group: ProcessGroup
    order: Tensor
    """Sorts them by their holders' ranks."""
    sent: list[int]
    received: list[int]

    def there(self, values: Tensor) -> Tensor:
        """[this rank's ids, ...] -> [the ids that it holds, from one rank after another, ...]"""
        if self.group.size() == 1:
            return values
        return collectives.all_to_all(values.index_select(0, self.order), self.group, self.sent, self.received)

    def back(self, values: Tensor) -> Tensor:
        if self.group.size() == 1:
            return values
        answers = collectives.all_to_all(values, self.group, self.received, self.sent)
        return torch.empty_like(answers).index_copy_(0, self.order, answers)


class TableHolders:
    """The ranks of this pipeline stage. All ranks make one together."""

    def __init__(self, groups: Groups, tables: list[str]) -> None:
        self._tables, topology = tables, groups.topology
        places = {rank: topology.coordinates(rank) for rank in range(topology.world)}
        ranks = [rank for rank, at in places.items() if at["pp"] == groups.at["pp"]]
        self._group = groups.world if len(ranks) == topology.world else groups.subgroup(ranks, "world")
        # parallel.order may number the ranks otherwise than the runs of rows are numbered.
        indices = torch.tensor([holder_index(groups.degrees, places[rank]) for rank in ranks])
        self._rank_of_holder = indices.argsort().to(groups.device)

    def route(self, table: str, holders: Tensor, is_lookup: bool) -> IdRoute:
        """`holders` has the index of each id's run of rows. This waits for the device."""
        size = self._group.size()
        if size == 1:
            return IdRoute(self._group, holders, [], [])
        ranks, order = self._rank_of_holder[holders].sort(stable=True)
        counts = torch.searchsorted(ranks, torch.arange(size + 1, device=ranks.device)).diff()
        # Each count says what it is for, so that ranks which are out of step stop before they mix up their rows.
        purpose = 2 * self._tables.index(table) + int(is_lookup)
        headers = collectives.all_to_all(torch.stack([counts, torch.full_like(counts, purpose)], dim=1), self._group)
        sent, received, purposes = torch.cat([counts[None], headers.T]).tolist()
        if others := set(purposes) - {purpose}:
            ours, theirs = self._in_words(purpose), self._in_words(min(others))
            raise RunError(
                f"one rank {ours} while another {theirs}. The model must look up the same tables in the same order "
                "for all samples: where it has nothing to look up, let it call the table with no ids."
            )
        return IdRoute(self._group, order, sent, received)

    def _in_words(self, purpose: int) -> str:
        table, is_lookup = divmod(purpose, 2)
        return f"looks up {self._tables[table]}" if is_lookup else "has ended its step"
