"""One source of processed rows: checked once into the cache, and decoded again for each step."""

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from launcher.data.cache import cache_root, cached, digest
from launcher.data.dataset import Chat
from launcher.data.processed.attachments import with_data
from launcher.data.processed.encoder import TaskEncoder
from launcher.data.processed.records import Records, RowRecord, write_records
from launcher.data.processed.row_files import RowFiles
from launcher.data.rows import Row
from launcher.data.user_rows import SeededRows
from launcher.errors import Problem, RequestError, collect, refuse

_MOST_CHECKING_THREADS = 16
# Checking stops at this many bad files, so that one start names several and a wrong folder does not fill the screen.
_MOST_PROBLEMS = 10


class ProcessedRows(SeededRows):
    """Samples by index, each as the model's keyword arguments. One depends on its row, the seed and the epoch alone."""

    def __init__(self, encoder: TaskEncoder, files: RowFiles, key: str) -> None:
        self.encoder, self._files, self._key = encoder, files, key
        self._seed: int | None = encoder.config.train.seed
        """None for validation rows."""
        self._decoded: dict[tuple[int, int], Row] = {}
        self.records = self._open()
        super().__init__(files.name, self.records, encoder.config.train.seed)
        facts = self.records.facts
        self.chat = Chat(**facts["chat"]) if facts["chat"] else None
        self.notes = [*files.notes(set(self.records.paths())), *facts["notes"]]
        if key != "data.validation_path":
            self.notes += facts["training_notes"]
        if not len(self):
            cause = "; ".join([f"{files.name} has no rows to train on", *facts["notes"]])
            raise RequestError(Problem(key, cause, "raise data.seq_len" if facts["dropped"] else "name other data"))

    @property
    def fingerprint(self) -> str:
        return digest([self.records.facts["fingerprint"], self.encoder.drawing()])

    def for_validation(self) -> Self:
        """Without augmentation, and with the same masks under every seed."""
        fixed = copy.copy(self)
        fixed._seed, fixed._decoded = None, {}  # noqa: SLF001
        return fixed

    def spread(self, most: int) -> list[int]:
        """Every row was checked on its way into the cache, so only a few are decoded at each start."""
        return sorted({0, *self.records.facts["extremes"].values(), len(self) - 1})

    @contextmanager
    def drawing(self, index: int, epoch: int, fix: str) -> Iterator[Row]:
        yield self._decoded.pop((index, epoch)) if (index, epoch) in self._decoded else self._decode(index, epoch)

    def decode_together(self, places: Sequence[tuple[int, int]]) -> None:
        """For each index and epoch. Decoders and resizing let go of the GIL, so threads work side by side."""
        workers = min(self.encoder.config.data.workers, len(places))
        if workers > 1 and self.encoder.attached:
            self.encoder.processor.load()
            with ThreadPoolExecutor(workers, "decoder") as pool:
                self._decoded = dict(zip(places, pool.map(lambda place: self._decode(*place), places), strict=True))

    def _decode(self, index: int, epoch: int) -> Row:
        # Unlike NumPy's newer generators, this one gives the same numbers in every version.
        random = np.random.RandomState(int(digest([self._seed, epoch, index])[:8], 16))
        record = self.records.read(index)
        try:
            return Row(record.where, self.encoder.item(record, random, is_training=self._seed is not None))
        except (ValueError, TypeError, KeyError) as error:
            raise record.error(f"the processor fails on it: {error}", "check the row, and data.processor") from error

    def _open(self) -> Records:
        root = cache_root(self.encoder.config.data.cache_dir)
        self._identity = self._files.identity()
        key = [self._identity, self.encoder.identity()]
        records = Records(*cached(root, key, self._write))
        # Which files the rows name is known only once they have been read.
        if (stamps := records.stamps_now()) != records.facts["stamps"]:
            return Records(*cached(root, [key, stamps], self._write))
        return records

    def _write(self, folder: Path) -> dict[str, Any]:
        encoder, dropped = self.encoder, 0

        def noted(records: Iterable[RowRecord]) -> Iterator[RowRecord]:
            nonlocal dropped
            for record in records:
                for what, advice in record.notes:
                    encoder.findings.add(what, record.where, advice)
                if record.is_dropped:
                    dropped += 1
                yield record

        encoder.processor.load()
        with closing(self._files.rows(encoder.header(), encoder.findings)) as rows:
            records = encoder.records(rows)
            facts = write_records(folder, noted(self._measured(records) if encoder.attached else records))
        encoder.finish()
        if self._files.identity() != self._identity:
            cause = f"{self._files.name} changed while it was being read"
            raise RequestError(Problem(self._key, cause, "wait until it is completely written, and start again"))
        chat = encoder.chat()
        facts |= {"notes": encoder.findings.lines(), "training_notes": list(encoder.notes())}
        return facts | {"chat": chat and asdict(chat), "dropped": dropped}

    def _measured(self, records: Iterable[RowRecord]) -> Iterator[RowRecord]:
        """In their order, with each attachment read and decoded."""

        def measure(record: RowRecord) -> RowRecord:
            record.attachments = [with_data(attachment, record) for attachment in record.attachments]
            self.encoder.measure(record)
            return record

        problems: list[Problem] = []
        pending: deque[Future[RowRecord]] = deque()

        def oldest() -> Iterator[RowRecord]:
            with collect(problems):
                yield pending.popleft().result()
            if len(problems) >= _MOST_PROBLEMS:
                refuse(problems)

        threads = min(os.cpu_count() or 1, _MOST_CHECKING_THREADS)
        with ThreadPoolExecutor(threads, "checker") as pool:
            for record in records:
                pending.append(pool.submit(measure, record))
                if len(pending) > 2 * threads:
                    yield from oldest()
            while pending:
                yield from oldest()
        refuse(problems)
