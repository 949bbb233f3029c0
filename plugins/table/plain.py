"""Tables in the one process of `launch verify`: whole, with torch's own optimizers, and one id at a time."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher import Blueprint, Config
from launcher.toolkit import PlainCustody

from .checks import counts_clicks
from .cuts import ADMITTED, BUCKET_ROWS, FREE, WAITING, table_names
from .settings import TableSettings


class PlainTables(PlainCustody):
    def __init__(self, config: Config, settings: TableSettings, blueprint: Blueprint, model: nn.Module) -> None:
        self._config, self._settings, self.buffers = config, settings, {}
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self._directories: dict[str, _PlainDirectory] = {}
        for table in table_names(blueprint.plan):
            name = f"{table}.weight"
            module: Any = model.get_submodule(table)
            # The model runs a row at a time, and a dense gradient for each would take long.
            module.sparse = getattr(module, "mode", "") != "max"
            self._optimizers[name] = self._make_optimizer(model.get_parameter(name))
            if own := {key: first.clone() for key, first in blueprint.custody[name].buffers.items()}:
                self.buffers |= own
                by_attribute = {key.rpartition(".")[2]: buffer for key, buffer in own.items()}
                clicks = counts_clicks(blueprint, table)
                self._directories[name] = _PlainDirectory(by_attribute, settings, config.train.seed, clicks)
                module.forward = partial(self._directories[name].forward, module)

    def before_row(self, row: Mapping[str, Any]) -> None:
        for directory in self._directories.values():
            directory.is_click = directory.counts_clicks and bool(row["labels"].item() > 0)

    @torch.no_grad()
    def update(self, rates: Mapping[str, float]) -> None:
        for name in self._optimizers.keys() & rates.keys():
            optimizer = self._optimizers[name]
            (weight,) = optimizer.param_groups[0]["params"]
            optimizer.param_groups[0]["lr"] = rates[name]
            if isinstance(optimizer, torch.optim.SparseAdam):
                weight.grad = weight.grad.to_sparse(sparse_dim=1)
            optimizer.step()
            if name in self._directories:
                freed = self._directories[name].end_step()
                for tensor in (weight, *optimizer.state[weight].values()):
                    if isinstance(tensor, Tensor):
                        tensor[freed] = 0

    def _make_optimizer(self, weight: Tensor) -> torch.optim.Optimizer:
        optim = self._config.optim
        if self._settings.optimizer == "adam":
            return torch.optim.SparseAdam([weight], betas=(optim.betas[0], optim.betas[1]), eps=optim.eps)
        if self._settings.optimizer == "adagrad":
            return _RowAdagrad([weight], {"eps": optim.eps})
        return torch.optim.SGD([weight])


class _RowAdagrad(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (weight,) = group["params"]
        squares = self.state[weight].setdefault("squares", torch.zeros(len(weight), 1))
        squares += weight.grad.square().mean(dim=1, keepdim=True)
        weight -= group["lr"] * weight.grad / (squares.sqrt() + group["eps"])


class _PlainDirectory:
    def __init__(self, buffers: dict[str, Tensor], settings: TableSettings, seed: int, counts_clicks: bool) -> None:
        self._arrays = {key: buffer.numpy() for key, buffer in buffers.items()}
        self._settings, self._seed, self.counts_clicks, self.is_click = settings, seed % 2**63, counts_clicks, False
        self._shows, self._clicks = Counter[int](), Counter[int]()

    def forward(
        self, module: Any, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Each id gets a vector of its own, which is zeros unless it is admitted."""
        values, rows = input.long().flatten().tolist(), []
        for value in values:
            if value != module.padding_idx:
                self._shows[value] += 1
                self._clicks[value] += int(self.is_click)
            row = self._row_of(value)
            rows.append(row if row is not None and self._arrays["status"][row] == ADMITTED else -1)
        found = torch.tensor(rows, dtype=torch.int64)
        vectors = nn.functional.embedding(found.clamp(min=0), module.weight, sparse=True).where(found[:, None] >= 0, 0)
        if isinstance(module, nn.Embedding):
            return vectors.view(*input.shape, module.embedding_dim)
        padding = len(values)
        places = [padding if value == module.padding_idx else place for place, value in enumerate(values)]
        return nn.functional.embedding_bag(
            torch.tensor(places, dtype=torch.int64).view(input.shape),
            nn.functional.pad(vectors, (0, 0, 0, 1)),
            None if offsets is None else offsets.long(),
            mode=module.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=module.include_last_offset,
            padding_idx=padding,
        )

    def end_step(self) -> list[int]:
        """Count, admit and evict. Returns the rows that admitted ids have left."""
        arrays = self._arrays
        arrays["clock"] += 1
        step = int(arrays["clock"])
        rows = {value: self._row_of(value) for value in self._shows}
        arrays["last_seen"][[row for row in rows.values() if row is not None]] = step
        for value in sorted(rows, key=lambda value: (-self._shows[value], value)):
            row = self._new_row(value, step) if rows[value] is None else rows[value]
            if row is not None:
                arrays["shows"][row] += self._shows[value]
                arrays["clicks"][row] += self._clicks[value]
                if arrays["shows"][row] >= self._settings.admit_after:
                    arrays["status"][row] = ADMITTED
        self._shows.clear()
        self._clicks.clear()
        return self._evict(step) if step % self._settings.evict_every == 0 else []

    def _bucket(self, value: int) -> range:
        capacity = len(self._arrays["ids"])
        start = (_mixed(value) >> 1) % capacity // BUCKET_ROWS * BUCKET_ROWS
        return range(start, min(start + BUCKET_ROWS, capacity))

    def _row_of(self, value: int) -> int | None:
        ids, status = self._arrays["ids"], self._arrays["status"]
        return next((row for row in self._bucket(value) if status[row] != FREE and ids[row] == value), None)

    def _new_row(self, value: int, step: int) -> int | None:
        arrays = self._arrays
        chance = (_mixed(_mixed(value ^ self._seed) + step) >> 11) / 2**53
        status, last_seen = arrays["status"], arrays["last_seen"]
        rows = [row for row in self._bucket(value) if status[row] != ADMITTED and last_seen[row] < step]
        if not rows or chance < (1 - self._settings.admit_probability) ** self._shows[value]:
            return None
        row = min(rows, key=lambda row: last_seen[row])
        self._clear(row)
        arrays["ids"][row], status[row], last_seen[row] = value, WAITING, step
        return row

    def _evict(self, step: int) -> list[int]:
        arrays, settings, freed = self._arrays, self._settings, []
        for row in arrays["status"].nonzero()[0].tolist():
            arrays["shows"][row] *= settings.decay
            arrays["clicks"][row] *= settings.decay
            score = arrays["shows"][row] + (settings.click_weight - 1) * arrays["clicks"][row]
            is_old = settings.max_age is not None and step - arrays["last_seen"][row] >= settings.max_age
            if is_old or score < settings.min_score:
                if arrays["status"][row] == ADMITTED:
                    freed.append(row)
                self._clear(row)
        return freed

    def _clear(self, row: int) -> None:
        for array in self._arrays.values():
            if array.ndim:
                array[row] = 0


def _mixed(value: int) -> int:
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31
