"""Import of files that the real torch, transformers, DeepSpeed and PaddlePaddle wrote."""

import json
import os
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from launcher.checkpoint import Key
from launcher.checkpoint.foreign.pickles import read_arrays
from launcher.cluster import run_ranks
from tests.checkpoint.helpers import DATA, assert_equal, flip, launch, manifest, tensors_of, truncate, weights_of
from tests.checkpoint.models import make_model, stored_weights

MOMENTS = ("exp_avg", "exp_avg_sq")
ZERO = {
    "1": {"zero_optimization": {"stage": 1}},
    "shuffled": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "3": {"zero_optimization": {"stage": 3, "sub_group_size": 2000}},
    "2-fp16": {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 8}},
}


def loss_of(model, step):
    tokens = torch.randint(101, (1, 8), generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    return model(tokens, labels=tokens).loss


def save_with_fsdp(folder):
    model = fully_shard(make_model("llama"))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        loss_of(model, step).backward()
        optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}, "note": "text"}, checkpoint_id=folder)
    return {
        Key(slot, name): (parameter if slot == "weight" else optimizer.state[parameter][slot]).detach().full_tensor()
        for name, parameter in model.named_parameters()
        for slot in ("weight", *MOMENTS)
    }


def save_with_deepspeed(folder, settings):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    model = make_model("llama")
    model.register_buffer("seen", torch.arange(3))
    frozen = model.model.layers[0].mlp.up_proj.weight.requires_grad_(False).clone()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [{"params": [p for p in trained.values() if p.ndim == dims]} for dims in (2, 1)]
    config = settings | {"train_micro_batch_size_per_gpu": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
    for step in range(3):
        engine.backward(loss_of(engine, step))
        engine.step()
    engine.save_checkpoint(folder)
    if settings["zero_optimization"]["stage"] < 3:
        # By itself DeepSpeed makes only the first group's state readable.
        engine.optimizer._relink_hp_params_optimizer_state()
    state = {Key("weight", name): safe_get_full_fp32_param(p) for name, p in trained.items()}
    state |= {
        Key(slot, name): safe_get_full_optimizer_state(p, slot) for name, p in trained.items() for slot in MOMENTS
    }
    state[Key("weight", "model.layers.0.mlp.up_proj.weight")] = frozen.half() if "fp16" in settings else frozen
    return {key: tensor.detach().clone() for key, tensor in state.items()} | {Key("weight", "seen"): torch.arange(3)}


def save_all(placement, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group("gloo", store=placement.store, rank=placement.rank, world_size=placement.world)
    states = {"dcp": save_with_fsdp(folder / "dcp")}
    return states | {name: save_with_deepspeed(folder / name, settings) for name, settings in ZERO.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    return folder, run_ranks(save_all, folder, ranks=3, timeout=280)[0]


@pytest.mark.parametrize("stage", ["1", "2-fp16", "3"])
def test_deepspeed_with_its_optimizer_state(saved, stage, tmp_path):
    folder, states = saved
    assert launch("import", folder / stage, tmp_path / "out") == 0
    assert_equal(tensors_of(tmp_path / "out"), states[stage])
    scale = {"loss_scale": 256} if "fp16" in stage else {}
    assert manifest(tmp_path / "out")["counters"] == {"step": 3, "samples": 9, "optimizer_step": 3} | scale
    assert manifest(tmp_path / "out")["aliases"] == {"lm_head.weight": "model.embed_tokens.weight"}

    assert launch("import", folder / stage / "global_step3", tmp_path / "bare", "--weights-only") == 0
    assert_equal(tensors_of(tmp_path / "bare"), {key: t for key, t in states[stage].items() if key.slot == "weight"})
    assert manifest(tmp_path / "bare")["counters"] == {"step": 0}


def test_deepspeed_with_its_parameters_shuffled_round_robin(saved, tmp_path):
    """DeepSpeed's own getters mix such parameters up, so the same training at stage 1 is the reference."""
    assert launch("import", saved[0] / "shuffled", tmp_path / "out") == 0
    torch.testing.assert_close(tensors_of(tmp_path / "out"), saved[1]["1"])


def test_dcp_from_fsdp_with_its_optimizer_state(saved, tmp_path):
    folder, states = saved
    make_model("llama").config.save_pretrained(tmp_path)
    assert launch("import", folder / "dcp", tmp_path / "out", "model=hf", f"model.path={tmp_path}") == 0
    assert_equal(tensors_of(tmp_path / "out"), states["dcp"])
    assert manifest(tmp_path / "out")["counters"] == {"step": 3, "optimizer_step": 3}


def flip_a_weight(path, states):
    rows = states["weight", "model.layers.1.mlp.up_proj.weight"]
    flip(path, max(path.read_bytes().find(row.numpy().tobytes()) for row in rows))


@pytest.mark.parametrize("kind", ["dcp", "3"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_damaged_foreign_file_is_named(saved, kind, damage, tmp_path, capsys):
    shutil.copytree(saved[0] / kind, tmp_path / "source")
    (file,) = (tmp_path / "source").rglob("__1_0.distcp" if kind == "dcp" else "*rank_1_*optim_states.pt")
    damages = {"flip": partial(flip_a_weight, states=saved[1][kind]), "truncate": truncate, "remove": os.remove}
    damages[damage](file)
    assert launch("import", tmp_path / "source", tmp_path / "out") == 2
    assert f"error: {file}: " in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("serialization", SerializationFormat)
def test_dcp_keeps_whole_paths_where_names_would_clash(serialization, tmp_path):
    state = {"model": {"w": torch.randn(3, 4)}, "ema": {"w": torch.randn(3, 4)}}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "dcp", serialization_format=serialization))
    assert launch("import", tmp_path / "dcp", tmp_path / "out") == 0
    assert_equal(weights_of(tmp_path / "out"), {f"{name}.w": inner["w"] for name, inner in state.items()})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_adam_state_that_cannot_be_placed_or_dated_is_not_dropped_in_silence(tmp_path, capsys):
    (tmp_path / "rules.yaml").write_text("rules:\n- keep: w\n")
    for name, message in (("w", "no `step` tensors"), ("0", "no rule covers optim.state.0.exp_avg")):
        state = {"w": torch.ones(2), "optim": {"state": {name: {"exp_avg": torch.ones(2)}}}}
        dcp.save(state, checkpoint_id=tmp_path / name)
        command = ["import", tmp_path / name, tmp_path / f"{name}.out", "--map", tmp_path / "rules.yaml"]
        assert launch(*command) == 2
        assert message in capsys.readouterr().err
        assert launch(*command, "--weights-only") == 0


def test_paddle(tmp_path):
    assert launch("import", DATA / "paddle_checkpoint", tmp_path / "out") == 0
    whole = torch.arange(24.0).reshape(4, 6)
    assert_equal(
        weights_of(tmp_path / "out"), {"col": whole, "row_bf16": whole.bfloat16(), "rep": whole, "flat": whole}
    )


@pytest.mark.parametrize("name", ["0.metadata", "1_0.distcp"])
def test_a_truncated_paddle_file_is_named(name, tmp_path, capsys):
    shutil.copytree(DATA / "paddle_checkpoint", tmp_path / "source")
    truncate(tmp_path / "source" / name)
    assert launch("import", tmp_path / "source", tmp_path / "out") == 2
    assert name in capsys.readouterr().err


def test_pickled_arrays_are_found_in_place_whatever_their_size_and_order(tmp_path):
    large = np.arange(60_000, dtype=np.uint32).reshape(200, 300)
    arrays = {"small": large[:2, :3].copy(), "large": large, "column_major": np.asfortranarray(large + 1)}
    (tmp_path / "arrays").write_bytes(pickle.dumps(arrays, protocol=4))
    found = read_arrays(tmp_path / "arrays")
    assert all(np.array_equal(found[name].read(), array) for name, array in arrays.items())


def test_an_older_hugging_face_folder_with_a_pickle_no_prefix_and_saved_masks(tmp_path):
    model = make_model("gpt2")
    model.config.save_pretrained(tmp_path / "hf")
    weights = {name: t.T.contiguous().T if t.ndim == 2 else t for name, t in model.transformer.state_dict().items()}
    torch.save(weights | {"h.0.attn.bias": torch.ones(2, 2)}, tmp_path / "hf" / "pytorch_model.bin")
    assert launch("import", tmp_path / "hf", tmp_path / "out") == 0
    assert_equal(weights_of(tmp_path / "out"), stored_weights(model))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "0.metadata", "0_0.distcp", "pytorch_model.bin"])
def test_a_pickle_that_would_run_code_is_refused(name, tmp_path, capsys):
    source, payload = tmp_path / "source", {"col": MakesAFolder(tmp_path / "ran")}
    if name.endswith(".bin"):
        source.mkdir()
        torch.save(payload, source / name)
    else:
        shutil.copytree(DATA / "paddle_checkpoint", source)
        (source / name).write_bytes(pickle.dumps(payload))
    assert launch("import", source, tmp_path / "out") == 2
    assert f"{name}: its pickle calls posix.mkdir" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, capsys):
    save_file({"w": torch.ones(1)}, tmp_path / "w.safetensors")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../w.safetensors"}}))
    assert launch("import", tmp_path / "hf", tmp_path / "out") == 2
    assert "outside its folder" in capsys.readouterr().err


def test_a_folder_of_no_known_kind_is_refused(tmp_path, capsys):
    assert launch("import", tmp_path, tmp_path / "out") == 2
    assert "not a checkpoint of a known kind" in capsys.readouterr().err
