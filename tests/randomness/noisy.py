"""A model of a user's own, with one kind of randomness in each layer."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 16


def _drop_path(hidden):
    return hidden * hidden.new_empty(len(hidden), 1, 1).bernoulli_(0.6) / 0.6


def _tokens_first(hidden):
    flat = functional.dropout(hidden.transpose(0, 1).flatten(0, 1), 0.3)
    return flat.unflatten(0, (hidden.shape[1], -1)).transpose(0, 1)


_SCRIPT = "def drop(hidden):\n    return torch.dropout(hidden, 0.3, True)\n"

NOISES = {
    "dropout": lambda hidden: functional.dropout(functional.dropout(hidden, 0.3), p=0.2, inplace=True),
    "drop_path": _drop_path,
    "floor": lambda hidden: hidden * (0.7 + torch.rand((len(hidden), 1, 1), device=hidden.device)).floor(),
    "normal": lambda hidden: hidden + 0.3 * torch.randn_like(hidden),
    "flat": lambda hidden: functional.dropout(hidden.flatten(0, 1), 0.3).view_as(hidden),
    "turned": lambda hidden: functional.dropout(hidden.transpose(0, 1), 0.3).transpose(0, 1),
    "channels": lambda hidden: functional.dropout1d(hidden.mT, 0.3).mT,
    # These have no place.
    "shared": lambda hidden: hidden * torch.rand(WIDTH),
    "one_number": lambda hidden: hidden * torch.rand([]),
    "integers": lambda hidden: hidden * torch.randint_like(hidden, 1, 3),
    "numpy": lambda hidden: hidden * np.random.rand(),
    "scripted": lambda hidden: torch.jit.CompilationUnit(_SCRIPT).drop(hidden),
    "checkpoint": lambda hidden: checkpoint(NOISES["drop_path"], hidden, use_reentrant=False),
    "reentrant": lambda hidden: checkpoint(NOISES["drop_path"], hidden, use_reentrant=True),
    "tokens_first": _tokens_first,
    "shifted": lambda hidden: torch.cat([hidden[:, :1], functional.dropout(hidden[:, 1:], 0.3)], dim=1),
}


def _add_noise(module, args, result):
    return result + torch.zeros_like(result).uniform_(-1, 1) if module.training else result


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(WIDTH, 22), nn.Dropout(0.2), nn.Linear(22, WIDTH)

    def forward(self, hidden):
        return self.drop(self.down(self.drop(self.up(hidden).tanh())))


class Layer(nn.Module):
    def __init__(self, noises):
        super().__init__()
        self.norm, self.mlp, self.noises = nn.LayerNorm(WIDTH), Mlp(), noises

    def forward(self, hidden):
        update = self.mlp(self.norm(hidden))
        for noise in self.noises if self.training else ():
            update = NOISES[noise](update)
        return hidden + update


class Noisy(nn.Module):
    def __init__(self, noises=(), quirk=None):
        super().__init__()
        self.words, self.layers = nn.Embedding(256, WIDTH), nn.ModuleList(Layer(list(noises)) for _ in range(3))
        self.head = nn.Linear(WIDTH, 256)
        if quirk == "hook":
            self.words.register_forward_hook(_add_noise)
        self.rate, self.late = 0.1, nn.Dropout(0.1) if quirk == "late" else None
        if quirk == "no_dropout":
            self.rate = 0.0
            for layer in self.layers:
                layer.mlp.drop.p = 0.0
        if quirk == "one_dropout":
            self.layers[1].mlp.drop = self.layers[0].mlp.drop

    def forward(self, input_ids):
        hidden = functional.dropout(self.words(input_ids), self.rate, self.training)
        if self.late and len(hidden) == 4:
            hidden = self.late(hidden)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def words_for(*noises):
    model = f"model=hf model._target_=tests.randomness.noisy.Noisy model.args.noises=[{','.join(noises)}]"
    return f"{model} model.tokenizer=bytes data.seq_len=15 train.global_batch=4 cluster.device=cpu"
