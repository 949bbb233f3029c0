"""Folders as they are published, and what the product and `from_pretrained` each make of them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from launcher.checkpoint.published.weights import PretrainedWeights
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.models.blueprint import Blueprint
from launcher.models.building import auto_class_of
from launcher.shards import Box, even_ranges
from tests.checkpoint.helpers import launch
from tests.parity.harness import expand, rows_file


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(folder, tensors=None, **config):
    if tensors is not None:
        save_file({name: one.contiguous() for name, one in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | config))


def theirs(folder, **options):
    auto = auto_class_of(ModelConfig(), AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def opened(folder, *overrides):
    blueprint = Blueprint(compose(["model=hf", f"model.path={folder}", *overrides]).model)
    return blueprint, PretrainedWeights(str(folder), blueprint)


def ours(folder, *overrides):
    """Each tensor is read in uneven boxes, as ranks would."""
    blueprint, weights = opened(folder, *overrides)
    tensors = {}
    for name, shape in blueprint.shapes.items():
        boxes = [Box.whole(shape)]
        for dim in range(len(shape))[-2:]:
            boxes = [box.along(dim, span) for box in boxes for span in even_ranges(shape[dim], 3) if span]
        tensors[name] = torch.full(shape, torch.nan)
        for box in boxes:
            weights.read_into(name, box, tensors[name][box.slices])
    return tensors


def assert_same(found, model):
    expected = {name: tensor.float() for name, tensor in model.state_dict().items() if name in found}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def train(folder, run, overrides=""):
    common = f"model=hf model.path={folder} data=tokens data.path={rows_file(4)} data.seq_len=21 data.shuffle=false"
    common += f" train.steps=1 train.global_batch=2 optim.lr=0.01 cluster.device=cpu cluster.timeout=120 run.dir={run}"
    return launch(*expand(f"{common} {overrides}"))
