"""Seeded random layouts of up to 8 ranks. Each matches one process, or is refused for a documented reason."""

import random
from math import prod
from pathlib import Path

import pytest

from launcher.topology import resolve_degrees
from tests.parity.harness import assert_parity, model_folder, parity_config, refusal, slow
from tests.parity.models import MODELS

# By seed: a phrase of the error, and of the table in the manual. All other layouts must train.
REFUSED = {11: "experts", 61: "moe_sharding", 77: "query heads"}
REFUSED |= dict.fromkeys([17, 21, 55, 59, 72, 74, 78, 84], "stages")
QUICK = {2, 12, 20, 24, 37, *REFUSED}
MANUAL = Path(__file__).parents[2] / "docs" / "layouts.md"


def draw(seed):
    chance = random.Random(seed)
    model = chance.choice(sorted(MODELS))
    while True:
        degrees = {axis: chance.choice([1, 1, 1, 2, 2, 3, 4]) for axis in ("dp", "pp", "sharding", "sep", "mp")}
        if 1 < prod(degrees.values()) <= 8:
            break
    pool = degrees["sharding"] * degrees["sep"] * degrees["mp"]
    degrees["cp"] = chance.choice([n for n in range(1, 5) if degrees["sharding"] % n == 0])
    has_experts = "moe" in model or model == "mixtral"
    degrees["ep"] = chance.choice([n for n in range(1, 9) if pool % n == 0]) if has_experts else 1
    order = ["dp", "pp", "sharding", "sep", "mp", *chance.choice([[], [], ["ep", "moe_sharding"]])]
    chance.shuffle(order)
    micro_batch = chance.choice([1, 1, 2])
    options = {
        "order": f"[{','.join(order)}]",
        "sharding_stage": chance.randint(1, 3),
        "schedule": chance.choice(["gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"]),
        "sequence_parallel": chance.random() < 0.5,
        "train.recompute": chance.random() < 0.3,
        "train.micro_batch": micro_batch,
    }
    readers = degrees["dp"] * degrees["sharding"] // degrees["cp"]
    batch = readers * micro_batch * chance.choice([4, 4, 6] if degrees["pp"] > 1 else [1, 2, 3])
    seq_len = chance.choice([7, 16, 21])
    options["train.recompute"] = options["train.recompute"] or chance.choice([False, False, "selective", 1])
    options["offload"] = chance.random() < 0.2
    layout = " ".join(f"{key}={value}" for key, value in (degrees | options).items())
    return model, layout, batch, seq_len


@pytest.mark.parametrize("seed", [seed if seed in QUICK else slow(seed) for seed in range(100)])
def test_random_layout(seed):
    model, layout, batch, seq_len = draw(seed)
    assert resolve_degrees(parity_config(model_folder(model), layout).parallel).world <= 8
    if seed in REFUSED:
        assert REFUSED[seed] in refusal(model, layout, batch=batch, seq_len=seq_len)
        assert REFUSED[seed] in MANUAL.read_text()
    else:
        assert_parity(model, layout, batch, seq_len=seq_len)
