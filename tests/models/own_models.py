"""Modules for `model._target_`: a sound language model, and variants that each break one assumption."""

import torch
from torch import nn

WORDS, WIDTH = 256, 24


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.n, self.all, self.causal = 3, WIDTH, causal
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.temperature = nn.Parameter(1 + torch.rand(3, 1, 1))

    def forward(self, hidden):
        parts = self.qkv(hidden).split(self.all, dim=-1)
        query, key, value = (part.unflatten(-1, (self.n, -1)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(query * self.temperature, key, value, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(20 if kind in ("halves", "pairs") else 40, WIDTH)

    def forward(self, hidden):
        wide = self.up(hidden)
        match self.kind:
            case "halves":
                return self.down(wide.chunk(2, dim=-1)[0].sigmoid() * wide.chunk(2, dim=-1)[1])
            case "pairs":
                return self.down(wide[..., ::2].sigmoid() * wide[..., 1::2])
            case "norm":
                return self.down(wide / wide.norm(dim=-1, keepdim=True))
            case "residual":
                return self.down(wide.tanh()) + hidden
            case "bypass":
                return self.down(wide.tanh() * hidden.mean(dim=-1, keepdim=True))
            case "reads_size":
                return self.down(wide.view(*hidden.shape[:-1], self.up.out_features).tanh())
            case "neighbours":
                return self.down(wide.unflatten(-1, (-1, 2)).softmax(dim=-1).flatten(-2))
        return self.down(wide.tanh())


class Experts(nn.Module):
    """Each runs only if some token chooses it."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Mlp("plain") for _ in range(8))

    def forward(self, hidden):
        chosen, result = hidden[..., :8].argmax(dim=-1), torch.zeros_like(hidden)
        for index in chosen.unique().tolist():
            result[chosen == index] = self.experts[index](hidden[chosen == index])
        return result


class Layer(nn.Module):
    def __init__(self, mlp, quirk):
        super().__init__()
        self.quirk, self.norm = quirk, nn.LayerNorm(WIDTH)
        self.attention, self.mlp = Attention(quirk != "looks_ahead"), Experts() if quirk == "routed" else Mlp(mlp)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        if self.quirk == "counts":
            self.calls += 1
        if self.quirk == "sums_tokens":
            hidden = hidden + hidden.cumsum(dim=1) / 4
        hidden = hidden + self.attention(self.norm(hidden))
        return hidden + self.mlp(hidden)


class LanguageModel(nn.Module):
    def __init__(self, mlp="plain", quirk=None, layers=2):
        super().__init__()
        self.quirk = quirk
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(32, WIDTH)
        self.layers = nn.ModuleList(Layer(mlp, quirk) for _ in range(layers))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.words.weight.data = 0.3 * torch.randn(WORDS, WIDTH)

    def forward(self, ids):
        places = ids % 32 if self.quirk == "no_positions" else torch.arange(ids.shape[1])
        hidden = first = self.words(ids) + self.places(places)
        for layer in self.layers:
            hidden = layer(hidden)
        if self.quirk == "reads_table":
            return nn.functional.linear(hidden, self.words.weight)
        logits = self.head(hidden + first if self.quirk == "skips" else hidden)
        return logits.log_softmax(dim=-1) if self.quirk == "normalises" else logits


class Framed(nn.Module):
    """Has modules on both sides of its layers. Only the layer `mixing` needs all tokens outside its attention."""

    def __init__(self, mixing=None, quirk=None, dropout=0.0):
        super().__init__()
        self.quirk, self.words = quirk, nn.Embedding(WORDS, WIDTH)
        self.stem, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.layers = nn.ModuleList(Layer("plain", "sums_tokens" if n == mixing else None) for n in range(4))
        self.gain, self.norm = nn.Parameter(1 + torch.rand(WIDTH)), nn.LayerNorm(WIDTH)
        self.last, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        if quirk == "one_parameter":
            self.stem.weight = self.last.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        if quirk == "tied":
            self.last.weight = self.stem.weight

    def forward(self, ids):
        first = self.words(ids)
        hidden = self.drop(self.stem(first))
        if self.quirk == "peeks":
            hidden = hidden + first[:, :1]
        for layer in self.layers:
            hidden = layer(hidden)
        hidden = self.norm(hidden * self.gain)
        return self.head(self.last(hidden.add_(1) if self.quirk == "in_place" else hidden))


def wide_region(model):
    return plan(model) | {"styles": {"stem": "sequence_begin", "norm": "sequence_end"}}


def plan(model):
    return {"head_counts": ["n"], "head_widths": ["all"], "styles": {"attention.qkv": "fused", "words": "embedding"}}


def halved(hidden):
    return hidden / 2


def z_loss(logits, targets, weight):
    return nn.functional.cross_entropy(logits, targets, reduction="none") + weight * logits.logsumexp(dim=-1) ** 2
