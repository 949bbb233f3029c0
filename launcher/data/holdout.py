"""`data.validation_fraction`: a source's samples in two parts, each in the order of the files."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction

import xxhash

from launcher.data.cache import digest
from launcher.data.dataset import DataSource, SourceReport, Tokens
from launcher.errors import Problem, RequestError
from launcher.tables import plural


class SourcePart:
    """A `DataSource` with the samples of another that are held out, or with the others.

    The samples are cut into equal stretches, and one of each is held out. A hash picks it, so that rows which take
    turns are all represented. No seed has a say, so that all points of a sweep are judged on the same samples.
    """

    def __init__(self, whole: DataSource, fraction: float, is_held_out: bool) -> None:
        self.whole, self.is_held_out, self.chat = whole, is_held_out, whole.chat
        self._total = len(whole)
        self._stretches = math.ceil(Fraction(str(fraction)) * self._total)
        name, samples = whole.report.name, plural(self._total, "sample")
        if self._stretches >= self._total:
            cause = f"{fraction} of the {samples} of {name} leaves none to train on"
            fix = "lower it" if self._total > 1 else "give more data, or use data.validation_path in its place"
            raise RequestError(Problem("data.validation_fraction", cause, fix))
        self.fingerprint = digest([whole.fingerprint, self._stretches, is_held_out])
        if is_held_out:
            self.report = SourceReport(name, f"{len(self):,} of its {samples}")
        else:
            sizes = f"{whole.report.sizes}, of which {self._stretches:,} held out and {len(self):,} trained on"
            self.report = whole.report._replace(sizes=sizes)

    def __len__(self) -> int:
        return self._stretches if self.is_held_out else self._total - self._stretches

    def documents(self, sample: int, epoch: int) -> list[Tokens]:
        return self.whole.documents(self._in_whole(sample), epoch)

    def length(self, sample: int) -> int:
        return self.whole.length(self._in_whole(sample))  # type: ignore[attr-defined]

    def decode_together(self, places: list[tuple[int, int]]) -> None:
        if hasattr(self.whole, "decode_together"):
            self.whole.decode_together([(self._in_whole(sample), epoch) for sample, epoch in places])

    def _in_whole(self, sample: int) -> int:
        return self._held_out(sample) if self.is_held_out else self._trained(sample)

    def _held_out(self, stretch: int) -> int:
        start, stop = (edge * self._total // self._stretches for edge in (stretch, stretch + 1))
        return start + xxhash.xxh3_64_intdigest(str(stretch).encode()) % (stop - start)

    def _trained(self, sample: int) -> int:
        def trained_ahead_of(stretch: int) -> int:
            return self._held_out(stretch) - stretch

        return sample + bisect_right(range(self._stretches), sample, key=trained_ahead_of)


def trained_parts(sources: list[DataSource], fraction: float) -> list[DataSource]:
    return [SourcePart(source, fraction, is_held_out=False) for source in sources] if fraction else sources


def held_out_parts(trained: Sequence[DataSource], fraction: float) -> list[DataSource]:
    """What `trained_parts` left out."""
    wholes = [part.whole for part in trained if isinstance(part, SourcePart)]
    fixed = [whole.for_validation() if hasattr(whole, "for_validation") else whole for whole in wholes]
    return [SourcePart(whole, fraction, is_held_out=True) for whole in fixed]
