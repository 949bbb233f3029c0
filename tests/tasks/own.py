"""A module of one's own that takes named tensors of several types, and its rows."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.dense = nn.Embedding(20, 12), nn.Linear(3, 12)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(12, 26), nn.Tanh(), nn.Linear(26, 12)) for _ in range(3))
        self.head = nn.Linear(12, 4)

    def forward(self, history, history_mask, features, is_new):
        hidden = self.items(history) + self.dense(features)[:, None]
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        pooled = (hidden * history_mask[..., None]).sum(dim=1) / history_mask.sum(dim=1, keepdim=True)
        return {"logits": self.head(torch.where(is_new[:, None], -pooled, pooled))}


def rows(count=21, leave_out=None):
    chance = torch.Generator().manual_seed(0)
    made = [
        {
            "history": torch.randint(20, (1 + index % 5,), generator=chance),
            "history_mask": [True] * (1 + index % 5),
            "features": torch.randn(3, generator=chance).double().numpy(),
            "is_new": index % 2 == 0,
            "labels": index % 4,
        }
        for index in range(count)
    ]
    return [{name: value for name, value in row.items() if name != leave_out} for row in made]
