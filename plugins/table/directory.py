"""Any 64-bit ids in a fixed number of rows: which row an id has, when it gets one, and when it loses it.

An id may only have a row of the bucket that its hash picks. One rank holds a bucket, hears the whole global batch's
counts for it, and changes it only between steps. So every layout gives each id the same row.
"""

import torch
from torch import Tensor

from .cuts import ADMITTED, BUCKET_ROWS, FREE, WAITING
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

    def __init__(
        self, buffers: dict[str, Tensor], rows: range, capacity: int, settings: TableSettings, seed: int
    ) -> None:
        self._ids, self._status, self._last_seen = buffers["ids"], buffers["status"], buffers["last_seen"]
        self._shows, self._clicks, self._clock = buffers["shows"], buffers["clicks"], buffers["clock"]
        self._rows, self._capacity, self._settings, self._seed = rows, capacity, settings, seed % 2**63
        self.admitted = self._clock.new_zeros(())
        """How many rows are in use. It is kept up, since counting would read every row in every step."""
        self._steps = 0

    def reload(self) -> None:
        """The buffers have new values."""
        self.admitted, self._steps = (self._status == ADMITTED).sum(), int(self._clock)

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's local row, and whether it is admitted. The row of any other means nothing."""
        rows, is_known = self._search(ids)
        return rows, is_known & (self._status[rows] == ADMITTED)

    def count(self, ids: Tensor, shows: Tensor, clicks: Tensor) -> Tensor:
        """Take a step's counts of distinct, ascending ids, and admit. Returns how many new ones found no row."""
        self._steps += 1
        self._clock.fill_(self._steps)
        rows, is_known = self._search(ids)
        self._last_seen[rows[is_known]] = self._steps
        new = (~is_known & self._draw(ids, shows)).nonzero()[:, 0]
        new = new[shows[new].argsort(descending=True, stable=True)]
        rows[new], is_known[new] = self._place(ids[new])
        turned_away = (~is_known[new]).sum()

        kept = is_known.nonzero()[:, 0]
        rows = rows[kept]
        self._shows[rows] += shows[kept]
        self._clicks[rows] += clicks[kept]
        is_due = (self._status[rows] == WAITING) & (self._shows[rows] >= self._settings.admit_after)
        self._status[rows[is_due]] = ADMITTED
        self.admitted = self.admitted + is_due.sum()
        return turned_away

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

    def _bucket_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """[ids, BUCKET_ROWS] local rows, and which exist. The table's last bucket may be short."""
        starts = bucket_starts(ids, self._capacity) - self._rows.start
        rows = starts[:, None] + torch.arange(BUCKET_ROWS, device=ids.device)
        return rows.clamp(max=len(self._rows) - 1), rows < len(self._rows)

    def _search(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, _ = self._bucket_rows(ids)
        is_known, place = ((self._ids[rows] == ids[:, None]) & (self._status[rows] != FREE)).max(dim=1)
        return rows.gather(1, place[:, None])[:, 0], is_known

    def _draw(self, ids: Tensor, shows: Tensor) -> Tensor:
        """Whether any of an id's sightings in this step wins, each with `admit_probability`."""
        if self._settings.admit_probability == 1:
            return torch.ones_like(ids, dtype=torch.bool)
        chance = _shifted(mixed(mixed(ids ^ self._seed) + self._steps), 11).double() / 2**53
        return chance >= (1 - self._settings.admit_probability) ** shows.double()

    def _place(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Give new ids, in turn, a free row or else that of the waiting id that has been unseen for longest."""
        rows, exists = self._bucket_rows(ids)
        can_take = exists & (self._status[rows] != ADMITTED) & (self._last_seen[rows] < self._steps)
        # A free row was last seen at step 0.
        seen, choices = self._last_seen[rows].where(can_take, _NEVER).sort(dim=1, stable=True)
        buckets, order = rows[:, 0].sort(stable=True)
        ahead = torch.empty_like(order)
        ahead[order] = torch.arange(len(ids), device=ids.device) - torch.searchsorted(buckets, buckets)
        turn = ahead.clamp(max=BUCKET_ROWS - 1)[:, None]
        rows = rows.gather(1, choices.gather(1, turn))[:, 0]
        is_placed = (ahead < BUCKET_ROWS) & (seen.gather(1, turn)[:, 0] != _NEVER)
        taken = rows[is_placed]
        self._ids[taken], self._status[taken], self._last_seen[taken] = ids[is_placed], WAITING, self._steps
        self._shows[taken] = self._clicks[taken] = 0
        return rows, is_placed
