"""Any 64-bit ids in a fixed number of rows: which row an id has, when it gets one, and when it loses it.

An id may only have a row of the bucket that its hash picks. One rank holds a bucket, hears the whole global batch's
counts for it, and changes it only between steps. So every layout gives each id the same row.
"""

import torch
from torch import Tensor

from .cuts import ADMITTED, BUCKET_ROWS, BY_ROW, CLOCK, FREE, WAITING
from .settings import TableSettings

_NEVER = torch.iinfo(torch.int64).max


def mixed(values: Tensor) -> Tensor:
    """The finaliser of SplitMix64 (https://prng.di.unimi.it/splitmix64.c), on signed numbers that wrap round."""
    values = (values ^ _shifted(values, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    values = (values ^ _shifted(values, 27)) * (0x94D049BB133111EB - 2**64)
    return values ^ _shifted(values, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """To the right, with zeros coming in. torch's own shift copies the sign."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)


def bucket_starts(ids: Tensor, capacity: int) -> Tensor:
    """The first row of each id's bucket, in the unsplit table."""
    return _shifted(mixed(ids), 1) % capacity // BUCKET_ROWS * BUCKET_ROWS


class IdDirectory:
    """Of one rank's rows."""

    def __init__(self, rows: range, capacity: int, settings: TableSettings, seed: int, device: torch.device) -> None:
        self._rows, self._capacity, self._settings, self._seed = rows, capacity, settings, seed % 2**63
        shape = (-(-len(rows) // BUCKET_ROWS), BUCKET_ROWS)
        self._by_bucket = {
            key: torch.zeros(shape, dtype=getattr(torch, dtype), device=device) for key, dtype in BY_ROW.items()
        }
        # The table's last bucket may be short. No id can take the rows that fill it up.
        self._by_bucket["last_seen"].view(-1)[len(rows) :] = _NEVER
        self._clock = torch.zeros((), dtype=torch.int64, device=device)
        self.buffers = {key: one.view(-1)[: len(rows)] for key, one in self._by_bucket.items()} | {CLOCK: self._clock}
        self._ids, self._status, self._last_seen = (self.buffers[key] for key in ("ids", "status", "last_seen"))
        self._shows, self._clicks = self.buffers["shows"], self.buffers["clicks"]
        self.admitted = self.turned_away = torch.zeros_like(self._clock)
        """How many rows are in use, and how many of the last step's new ids found no row."""
        self._steps = 0

    def reload(self) -> None:
        """The buffers have new values."""
        self.admitted, self._steps = (self._status == ADMITTED).sum(), int(self._clock)

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's local row, and its status. The row of an id that is `FREE` means nothing."""
        buckets = self._buckets(ids)
        is_same = self._of_buckets("ids", buckets) == ids[:, None]
        status, place = self._of_buckets("status", buckets).where(is_same, FREE).max(dim=1)
        return buckets * BUCKET_ROWS + place, status

    def count(self, ids: Tensor, shows: Tensor, clicks: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step's counts of distinct, ascending ids, and admit. Returns what `find` gave during the step."""
        self._steps += 1
        self._clock.fill_(self._steps)
        found, status = self.find(ids)
        rows, is_known = found.clone(), status != FREE
        self._last_seen.index_fill_(0, rows[is_known], self._steps)
        new = (~is_known & self._draw(ids, shows)).nonzero()[:, 0]
        new = new[shows[new].argsort(descending=True, stable=True)]
        rows[new], is_known[new] = self._place(ids[new])
        self.turned_away = (~is_known[new]).sum()

        kept = is_known.nonzero()[:, 0]
        rows = rows[kept]
        self._shows.index_add_(0, rows, shows[kept])
        self._clicks.index_add_(0, rows, clicks[kept])
        due = rows[(status[kept] != ADMITTED) & (self._shows[rows] >= self._settings.admit_after)]
        self._status.index_fill_(0, due, ADMITTED)
        self.admitted = self.admitted + len(due)
        return found, status

    def evict(self) -> Tensor | None:
        """If it is time: let the counts decay, and free rows. Returns those that had been admitted."""
        settings = self._settings
        if not settings.sweeps or self._steps % settings.evict_every:
            return None
        self._shows *= settings.decay
        self._clicks *= settings.decay
        leaves = self._shows + (settings.click_weight - 1) * self._clicks < settings.min_score
        if settings.max_age is not None:
            leaves |= self._last_seen <= self._steps - settings.max_age
        freed = (leaves & (self._status == ADMITTED)).nonzero()[:, 0]
        for buffer in (self._ids, self._status, self._shows, self._clicks, self._last_seen):
            buffer.masked_fill_(leaves, 0)
        self.admitted = self.admitted - len(freed)
        return freed

    def _buckets(self, ids: Tensor) -> Tensor:
        return (bucket_starts(ids, self._capacity) - self._rows.start) // BUCKET_ROWS

    def _of_buckets(self, key: str, buckets: Tensor) -> Tensor:
        """[buckets, BUCKET_ROWS]"""
        return self._by_bucket[key].index_select(0, buckets)

    def _draw(self, ids: Tensor, shows: Tensor) -> Tensor:
        """Whether any of an id's sightings in this step wins, each with `admit_probability`. Padding has none."""
        if self._settings.admit_probability == 1:
            return shows > 0
        chance = _shifted(mixed(mixed(ids ^ self._seed) + self._steps), 11).double() / 2**53
        return chance >= (1 - self._settings.admit_probability) ** shows.double()

    def _place(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Give new ids, in turn, a free row or else that of the waiting id that has been unseen for longest."""
        buckets = self._buckets(ids)
        # A free row was last seen at step 0.
        is_admitted = self._of_buckets("status", buckets) == ADMITTED
        seen = self._of_buckets("last_seen", buckets).masked_fill_(is_admitted, _NEVER)
        seen, choices = seen.sort(dim=1, stable=True)
        # For each id, how many ids ahead of it want a row of the same bucket.
        in_order, order = buckets.sort(stable=True)
        ahead = torch.empty_like(order)
        ahead[order] = torch.arange(len(ids), device=ids.device) - torch.searchsorted(in_order, in_order)
        turn = ahead.clamp(max=BUCKET_ROWS - 1)[:, None]
        rows = buckets * BUCKET_ROWS + choices.gather(1, turn)[:, 0]
        is_placed = (ahead < BUCKET_ROWS) & (seen.gather(1, turn)[:, 0] < self._steps)
        placed = is_placed.nonzero()[:, 0]
        taken = rows[placed]
        self._ids.index_copy_(0, taken, ids[placed])
        self._status.index_fill_(0, taken, WAITING)
        self._last_seen.index_fill_(0, taken, self._steps)
        self._shows.index_fill_(0, taken, 0)
        self._clicks.index_fill_(0, taken, 0)
        return rows, is_placed
