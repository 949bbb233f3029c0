"""A click model after DLRM (https://arxiv.org/abs/1906.00091). It is plain PyTorch, and knows of no layout."""

import torch
from torch import Tensor, nn


class Dlrm(nn.Module):
    def __init__(self, rows: dict[str, int], numbers: int, width: int = 16, hidden: int = 64) -> None:
        """`rows` has the size of each slot's table. Id 0 pads a slot's list."""
        super().__init__()
        tables = {slot: nn.EmbeddingBag(count, width, mode="mean", padding_idx=0) for slot, count in rows.items()}
        self.tables = nn.ModuleDict(tables)
        for table in tables.values():
            nn.init.normal_(table.weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(numbers, hidden), nn.ReLU(), nn.Linear(hidden, width))
        vectors = len(rows) + 1
        features = vectors * width + vectors * (vectors - 1) // 2
        self.top = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, dense: Tensor, **slots: Tensor) -> Tensor:
        """`dense` is [batch, numbers], and each slot [batch, ids]. Returns the logit of a click, [batch]."""
        pooled = [table(slots[slot]) for slot, table in self.tables.items()]
        vectors = torch.stack([self.bottom(dense.sign() * dense.abs().log1p()), *pooled], dim=1)
        first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], offset=1, device=dense.device)
        products = (vectors @ vectors.transpose(1, 2))[:, first, second]
        return self.top(torch.cat([vectors.flatten(1), products], dim=1)).squeeze(1)
