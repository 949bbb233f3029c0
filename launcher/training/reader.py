"""A rank's samples, read one step ahead."""

from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple

import numpy as np

from launcher.data import Dataset, Samples
from launcher.data.arrays import Ints
from launcher.training.dealing import Dealer


class Share(NamedTuple):
    """A rank's part of a global batch."""

    rows: Ints
    """The place of each sample in the batch."""
    samples: Samples


class Reader:
    def __init__(self, dataset: Dataset, rows: range, in_thread: bool, dealer: Dealer | None = None) -> None:
        """`rows` are this rank's in a global batch, unless a `dealer` gives it others.

        Without `in_thread`, `while_waiting` does the reading. The user's own rows need that, since they share the
        global random generators with dropout.
        """
        self._dataset, self._rows, self._in_thread, self._dealer = dataset, rows, in_thread, dealer
        self._place: int | None = None
        self._ahead: Future[Share] | None = None

    def take(self, place: int, next_place: int | None) -> Share:
        """Of the global batch that starts at `place`. That at `next_place` is read ahead."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.exception()  # Even if it is not wanted, since a dataset serves one call at a time.
        share = ahead.result() if ahead is not None and place == self._place else self.read(place)
        self._place = next_place
        if next_place is not None and self._in_thread:
            self._ahead = Future()
            # A daemon, so that a read that hangs does not keep a failed rank from ending.
            Thread(target=self._read_into, args=(self._ahead, next_place), name="reader", daemon=True).start()
        return share

    def while_waiting(self) -> None:
        """Call it when the host has handed the step to the device, and would only wait."""
        if self._place is not None and self._ahead is None:
            self._ahead = Future()
            self._read_into(self._ahead, self._place)

    def read(self, place: int) -> Share:
        """At once, and with nothing read ahead."""
        if self._dealer is None:
            return Share(np.array(self._rows), self._dataset.take(place + self._rows.start, len(self._rows)))
        rows = self._dealer.rows_at(place)
        return Share(rows, self._dataset.take_at(place + rows))

    def _read_into(self, future: Future[Share], place: int) -> None:
        """A fault belongs to the step that needs the samples, so that the one before it can still be saved."""
        try:
            future.set_result(self.read(place))
        except Exception as error:
            future.set_exception(error)
