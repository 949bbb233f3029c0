"""Each row's summed log-probability under the run's starting weights, which DPO holds the model to.

The ranks score all the rows that the run will read before its first step, so no second model stays in memory. Scores
are kept by the row's tokens, in RUN_DIR. A checkpoint says what the starting weights were, and a resume that lacks some
scores loads those again to make them.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from launcher.checkpoint.describe import architecture_of
from launcher.checkpoint.ranks import from_first
from launcher.data import Dataset, Samples, open_validation
from launcher.errors import Problem, RequestError
from launcher.topology.axes import SAME_ROWS_AXES

if TYPE_CHECKING:
    from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)
SCORES_FILE = "reference_scores.npz"
_SAVE_SECONDS = 300
_SUMMED_AT_ONCE = 2**24


class ReferenceScores:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.start: dict[str, Any] | None = None
        """The starting weights' `checksum`, and the `checkpoint` that they came from, if any."""
        self._scores: dict[int, float] = {}
        self._covered: dict[str, int] = {}
        """By a stream's fingerprint: the samples from its start that have their scores."""
        self._file = Path(trainer.config.run.dir, SCORES_FILE) if trainer.config.run.dir else None

    def prepare(self, loaded: Path | None = None, load_weights: Callable[[Path], object] | None = None) -> None:
        """Call it once the trainer has its weights: from the checkpoint `loaded`, or else those of a new run."""
        trainer, is_at_start = self._trainer, self.start is None
        if self.start is None:
            self.start = {"checksum": self._checksum(), "checkpoint": str(loaded.resolve()) if loaded else None}
        self._scores, self._covered = from_first(self._read, trainer.groups.control)
        wanted = [(data, count) for data, count in self._wanted() if self._covered.get(data.fingerprint, 0) < count]
        if not wanted:
            return
        if not is_at_start:
            assert load_weights is not None
            self._go_back_to_start(load_weights)
        for dataset, count in wanted:
            if not trainer.stopping:
                self._score(dataset, count)
        self._save()
        if not is_at_start:
            assert loaded is not None and load_weights is not None
            load_weights(loaded)

    def attach(self, samples: Samples) -> Samples:
        """The samples with their `reference`, unless a script has given them its own."""
        if self.start is None and self._trainer.step == 0:
            self.prepare()
        if "reference" in samples.columns:
            return samples
        scores = [self._scores.get(key) if key else 0.0 for key in _keys(samples)]
        if None in scores:
            fix = "give the same rows for the same place; a script with its own batches passes a `reference` column"
            raise RequestError(Problem("data", "a row was not among those that the starting weights scored", fix))
        return replace(samples, columns=samples.columns | {"reference": np.array(scores, np.float32)})

    def _wanted(self) -> list[tuple[Dataset, int]]:
        trainer, config = self._trainer, self._trainer.config
        wanted = []
        if trainer.dataset.fingerprint:  # A script's own batches have none.
            count = trainer.samples + (config.train.steps - trainer.step) * config.train.global_batch
            repeats = len(trainer.dataset.sources) == 1 and not config.data._target_
            wanted.append((trainer.dataset, min(count, len(trainer.dataset)) if repeats else count))
        if (validation := open_validation(config, trainer.blueprint.vocab_size)) is not None:
            wanted.append((validation, min(len(validation), config.eval.samples or len(validation))))
        return wanted

    def _go_back_to_start(self, load_weights: Callable[[Path], object]) -> None:
        assert self.start is not None
        trainer, path = self._trainer, self.start["checkpoint"]
        is_gone = path and not from_first(Path(path).exists, trainer.groups.control)
        if not path:
            trainer.fill_weights()
        elif not is_gone:
            load_weights(Path(path))
        if is_gone or self._checksum() != self.start["checksum"]:
            where = path or trainer.config.model.path or "train.seed"
            cause = f"more rows need scores from the run's starting weights, and {where} no longer gives those"
            fix = "restore them, with the same train.precision; or start a new run with checkpoint.weights_only=true"
            raise RequestError(Problem("objective", cause, fix))

    def _score(self, dataset: Dataset, count: int) -> None:
        trainer, groups = self._trainer, self._trainer.groups
        mine, size = trainer.my_rows, trainer.config.train.global_batch
        done, saved_at = self._covered.get(dataset.fingerprint, 0), time.monotonic()
        log.info("scoring %s samples with the starting weights", f"{count - done:,}")
        for first in range(done, count, size):
            if dataset is trainer.dataset:
                samples = trainer.reader.read(first).samples
            else:
                samples = dataset.take(first + mine.start, len(mine))
            sums = trainer.token_logprobs(samples).sum(dim=1).cpu().numpy()
            # Keys and scores as whole numbers, so that a sum over the ranks hands each on exactly.
            table = torch.zeros(groups.degrees.data_parallel_size, 2, len(sums), dtype=torch.int64)
            if not any(groups.at[axis] for axis in SAME_ROWS_AXES):
                own = np.stack([np.array(_keys(samples), np.int64), sums.astype(np.float64).view(np.int64)])
                table[groups.topology.data_parallel_rank(groups.rank)] = torch.from_numpy(own)
            dist.all_reduce(table, group=groups.control)
            keys, scores = table[:, 0].flatten().tolist(), table[:, 1].flatten().view(torch.float64).tolist()
            self._scores.update(zip(keys, scores, strict=True))
            self._covered[dataset.fingerprint] = first + size
            if trainer.interrupted():
                trainer.stopping = True
                return
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()

    def _checksum(self) -> int:
        """The sum of the weights' bits, which is the same on every layout."""
        total = torch.zeros((), dtype=torch.int64)
        for slot, shard, tensor in self._trainer.state():
            for piece, view in shard.views(tensor):
                if slot == "weight" and piece.owned:
                    for part in view.flatten().split(_SUMMED_AT_ONCE):
                        total += part.float().view(torch.int32).sum(dtype=torch.int64).cpu()
        dist.all_reduce(total, group=self._trainer.groups.control)
        return int(total)

    def _identity(self) -> str:
        assert self.start is not None
        architecture = architecture_of(self._trainer.blueprint) | {"transformers_version": None}
        return json.dumps([self.start["checksum"], architecture], sort_keys=True)

    def _read(self) -> tuple[dict[int, float], dict[str, int]]:
        """The file only saves work, so one that is damaged, or from other weights, is passed over."""
        try:
            with np.load(self._file or "") as stored:
                if str(stored["identity"]) == self._identity():
                    scores = dict(zip(stored["keys"].tolist(), stored["scores"].tolist(), strict=True))
                    return scores, json.loads(str(stored["covered"]))
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            pass
        return {}, {}

    def _save(self) -> None:
        if self._file and self._trainer.groups.rank == 0:
            draft = self._file.with_name(f".{SCORES_FILE}")
            keys, scores = np.array(list(self._scores), np.int64), np.array(list(self._scores.values()))
            np.savez(draft, identity=self._identity(), covered=json.dumps(self._covered), keys=keys, scores=scores)
            draft.replace(self._file)


def _keys(samples: Samples) -> list[int]:
    """A hash of each row's tokens and labels; 0 for an empty row."""
    keys = []
    for ids, labels, length in zip(samples.input_ids, samples.labels, samples.lengths.tolist(), strict=True):
        digest = xxhash.xxh3_64_intdigest(ids[:length].tobytes() + labels[:length].tobytes())
        # One bit less, so that it fits in an int64.
        keys.append(digest >> 1 if length else 0)
    return keys
