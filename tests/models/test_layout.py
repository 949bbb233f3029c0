import random

import numpy as np
import pytest

from launcher.config import compose
from launcher.models.blueprint import Blueprint
from launcher.plugin import lay_out
from launcher.topology import resolve_degrees, resolve_topology
from tests.parity.harness import expand, model_folder, on_ranks, parity_config


@pytest.mark.parametrize(
    ("layout", "counts"),
    [
        ("model=smollm2_135m pp=2", [18, 12]),
        ("model=llama3_8b pp=4", [8, 9, 9, 6]),
        ("model=tiny pp=2 schedule=dualpipe", [1, 1, 1, 1]),
        ("model=tiny pp=2 stage_layers=[3,1]", [3, 1]),
    ],
)
def test_stages_are_balanced_with_the_head_counted(layout, counts):
    config = compose(expand(layout))
    laid_out = lay_out(Blueprint(config.model).plan, config, resolve_degrees(config.parallel))
    assert [len(span) for span in laid_out.stage_layers] == counts


@pytest.mark.parametrize("model", ["llama", "gpt2", "qwen2_moe"])
def test_every_element_has_exactly_one_owner(model):
    chance, config = random.Random(model), parity_config(model_folder(model), "")
    blueprint, parallel = Blueprint(config.model), config.parallel
    for _ in range(15):
        parallel.dp, parallel.pp, parallel.sep, parallel.cp = (chance.randint(1, 2) for _ in range(4))
        parallel.mp, parallel.ep = chance.randint(1, 4), chance.randint(1, 3) if model == "qwen2_moe" else 1
        parallel.schedule = chance.choice(["1f1b", "interleaved", "dualpipe"])
        topology = resolve_topology(parallel)
        owners = {name: np.zeros(shape, int) for name, shape in blueprint.shapes.items()}
        for rank in range(topology.world):
            for shard in lay_out(blueprint.plan, config, topology.degrees, topology.coordinates(rank)).held_shards():
                for piece in shard.pieces:
                    owners[shard.name][piece.box.slices] += piece.owned
        assert [name for name, count in owners.items() if (count != 1).any()] == [], parallel


def _predicted_and_held(trainer):
    blueprint, groups = trainer.blueprint, trainer.groups
    predicted = lay_out(blueprint.plan, trainer.config, groups.degrees, groups.at).held_shards()
    held = [(shard, tuple(tensor.shape)) for slot, shard, tensor in trainer.state() if slot == "weight"]
    return {(shard, shard.local_shape) for shard in predicted}, set(held)


def test_shards_are_known_without_ranks():
    config = parity_config(model_folder("qwen2_moe"), "pp=2 mp=2 sharding=2 ep=2")
    for predicted, held in on_ranks(config, _predicted_and_held):
        assert predicted == held
