"""`data=slots`: each column of a row is a keyword argument of the model, with a list of ids or with numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig
from launcher.data.cache import cache_root, cached, digest, identify
from launcher.data.dataset import SourceReport
from launcher.data.files import find_files, not_found
from launcher.data.findings import listed
from launcher.data.keywords import KeywordSource
from launcher.data.rows import Row
from launcher.data.slot_files import ends_file, values_file, write_slots
from launcher.data.user_rows import SeededRows

_UNREAD_KEYS = ("columns", "csv_quotes", "revision", "chat_template", "chat_date", "learn", "long_rows", "args")


class SlotRows:
    """Each slot's list is padded to the longest in the files, so that a row is the same in any microbatch."""

    def __init__(self, folder: Path, facts: dict[str, Any], padding: int) -> None:
        self._count, self._padding, self._columns = facts["rows"], padding, []
        for name, column in facts["columns"].items():
            dtype = np.int64 if column["shape"] is None else np.float32
            path = values_file(folder, column["number"])
            # An empty file cannot be mapped.
            values = np.asarray(np.memmap(path, dtype, "r")) if column["values"] else np.zeros(0, dtype)
            ends = np.asarray(np.memmap(ends_file(folder, column["number"]), np.int64, "r"))
            self._columns.append((name, column["shape"], column["width"], values, ends))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = {}
        for name, shape, width, values, ends in self._columns:
            own = values[ends[index - 1] if index else 0 : ends[index]]
            if shape is None:
                row[name] = np.full(width, self._padding, np.int64)
                row[name][: len(own)] = own
            else:
                row[name] = own.reshape(shape).copy()
        return row


class _FixedRows(SeededRows):
    """They draw nothing at random, so the global generators are left alone and a thread may read ahead."""

    @contextmanager
    def drawing(self, index: int, epoch: int, fix: str) -> Iterator[Row]:
        yield Row(f"{self.name}, row {index + 1}", self._rows[index])


def open_slots(config: Config, key: str = "data.path") -> KeywordSource:
    """The training rows, or the validation rows if `key` is `data.validation_path`."""
    data = config.data
    if key == "data.validation_path":
        data = replace(data, path=data.validation_path, split=data.validation_split)
    name = str(data.path)
    files, notes = find_files(data, key)
    if not files:
        raise not_found(name, key, ", and data=slots reads no hub dataset")
    settings = [asdict(data.slots), data.column, data.encoding, data.seq_len]
    build = partial(write_slots, files, data)
    folder, facts = cached(cache_root(data.cache_dir), ["slots", identify(files), settings], build)
    source = KeywordSource(_FixedRows(name, SlotRows(folder, facts, data.slots.padding), 0), config, tasks.CUSTOM)
    source.fingerprint = digest([facts["rows"], facts["columns"], data.slots.padding])

    defaults, hints = DataConfig(), []
    unread = [f"data.{one} is not used" for one in _UNREAD_KEYS if getattr(data, one) != getattr(defaults, one)]
    if padded := [slot for slot, column in facts["columns"].items() if column["is_padded"]]:
        hints.append(f"{listed(padded)}: padded with {data.slots.padding}, which should be the tables' padding_idx")
    source.report = SourceReport(name, source.report.sizes, [*notes, *facts["warnings"], *unread], hints)
    return source
