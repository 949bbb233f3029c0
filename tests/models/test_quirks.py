"""Modules of one's own that do what transformers' models do not, and that a faster step must still get right."""

import pytest
import torch
from torch import nn

from launcher.config import compose
from launcher.errors import RunError
from launcher.testing import assert_parity
from tests.parity.harness import expand, on_ranks, on_same_ranks, slow

WORDS, WIDTH = 256, 24
HERE = "tests.models.test_quirks"
COMMON = f"model._target_={HERE}.Quirky data.seq_len=16 train.global_batch=4 cluster.device=cpu cluster.backend=gloo"


class PositionTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(64, WIDTH))

    def forward(self, length):
        return self.table[:length]


class Mlp(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.up, self.down = quirk, nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, hidden):
        if self.quirk == "in_place":
            hidden = hidden.relu_()
        with torch.autocast(hidden.device.type, torch.bfloat16, enabled=self.quirk == "autocast"):
            return self.down(self.up(hidden).tanh()).to(hidden.dtype)


class Layer(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.norm, self.mlp, self.gate = nn.LayerNorm(WIDTH), Mlp(quirk), nn.Parameter(torch.tensor(0.7))
        self.positions = PositionTable() if quirk == "positions" else None

    def forward(self, hidden):
        if self.positions is not None:
            hidden = hidden + self.positions(hidden.shape[1])
        return hidden + self.gate * self.mlp(self.norm(hidden))


class Quirky(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        self.quirk, self.words = quirk, nn.Embedding(WORDS, WIDTH, sparse=quirk == "sparse")
        self.layers, self.head = nn.ModuleList(Layer(quirk) for _ in range(4)), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids):
        hidden = self.words(ids)
        for index, layer in enumerate(self.layers):
            # The first token says which layers a row skips. Tokens 1 and 3, which the trials begin with, skip none.
            if self.quirk == "skips" and ids[0, 0] > 50 and (ids[0, 0] >> index) % 2:
                continue
            hidden = layer(hidden) * layer.gate if self.quirk == "reads_gate" else layer(hidden)
        logits = self.head(hidden)
        if self.quirk == "own_loss":
            return logits, nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return logits


def running_mean(hidden):
    return hidden.cumsum(dim=1) / 4


@pytest.mark.parametrize(
    ("quirk", "layout"),
    [
        ("skips", "sharding=2 sharding_stage=3"),
        ("in_place", f"mp=2 sequence_parallel=true model.plan.inputs={{head:{HERE}.running_mean}}"),
        slow("skips", "sharding=2"),
        slow("skips", "sharding=2 sharding_stage=3 model.freeze=[words,layers.0] model.plan.units=[mlp]"),
        slow("in_place", "mp=2"),
        slow("own_loss", "dp=2"),
        slow("own_loss", "engine=deepspeed sharding=2 sharding_stage=2"),
        slow("sparse", "dp=2"),
        slow("sparse", "sharding=2"),
        slow(
            "positions",
            "sharding=3 sharding_stage=3 train.global_batch=6 model.plan.units=[positions] train.recompute=true",
        ),
    ],
)
def test_matches_one_process(quirk, layout):
    assert_parity(*expand(f"{COMMON} model.args.quirk={quirk} {layout}"), steps=1)


def _norm(trainer):
    return trainer.train_step()["grad_norm"]


def test_a_layer_that_casts_by_itself_is_recomputed_to_the_same_gradient():
    configs = [compose(expand(f"{COMMON} model.args.quirk=autocast train.recompute={how}")) for how in (0, "selective")]
    plain, recomputed = on_same_ranks(configs, _norm)
    assert plain == recomputed


@pytest.mark.slow
def test_a_parameter_that_is_read_outside_its_layer_stops_stage_3_with_the_cause():
    with pytest.raises(RunError, match="reads a layer's parameters outside it"):
        on_ranks(compose(expand(f"{COMMON} model.args.quirk=reads_gate sharding=2 sharding_stage=3")), _norm)
