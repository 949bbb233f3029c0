"""Quantised folders against the dequantisers of transformers and compressed-tensors."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

from launcher.checkpoint.published import quantised
from launcher.errors import RequestError
from launcher.shards import Box
from launcher.testing import assert_parity
from scripts.tiny_models import published_model
from tests.checkpoint.helpers import assert_equal, launch
from tests.checkpoint.models import make_model
from tests.checkpoint.published.folders import assert_same, config_in, opened, ours, rewrite, tensors_in, theirs
from tests.parity.harness import expand, slow

FP8 = torch.float8_e4m3fn
QUERY = "model.layers.0.self_attn.q_proj.weight"


def save_fp8(folder, kind="llama", block=(8, 16), scale="weight_scale_inv", **settings):
    """Returns what the weights stand for. A block at the edge may be cut short."""
    make_model(kind, tie_word_embeddings=False).save_pretrained(folder)
    tensors, meant = tensors_in(folder), {}
    for name in [name for name in tensors if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        rows, columns = tensors[name].shape
        scales = 1e-4 * (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1])))
        each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
        tensors[name] = (tensors[name] / each).clamp(-448, 448).to(FP8)
        tensors[name.removesuffix("weight") + scale] = scales
        meant[name] = tensors[name].float() * each
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)} | settings
    rewrite(folder, tensors, quantization_config=settings)
    return meant


def dequantised_by_transformers(folder):
    rewrite(folder, quantization_config=config_in(folder)["quantization_config"] | {"dequantize": True})
    return theirs(folder)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fp8_by_block(kind, tmp_path):
    save_fp8(tmp_path, kind)
    assert_same(ours(tmp_path), dequantised_by_transformers(tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"block": (20, 20)},
        {"block": (1, 999), "scale": "weight_scale", "quant_method": "fbgemm_fp8", "weight_block_size": None},
        {"block": (999, 999), "weight_block_size": None},
    ],
    ids=["blocks cut short", "by channel", "by tensor"],
)
def test_fp8_that_transformers_does_not_dequantise_on_a_cpu(options, tmp_path):
    meant = save_fp8(tmp_path, **options)
    assert_equal({name: one for name, one in ours(tmp_path).items() if name in meant}, meant)


def test_a_box_reads_only_its_own_part_of_a_quantised_weight(tmp_path, monkeypatch):
    save_fp8(tmp_path)
    read, values_of = [], quantised.values_of
    monkeypatch.setattr(quantised, "values_of", lambda tensor, box: read.append(box) or values_of(tensor, box))
    box = Box((6, 20), (4, 5))
    opened(tmp_path)[1].read_into(QUERY, box, torch.empty(box.size))
    assert read == [Box((0, 1), (2, 1)), box]


def test_an_fp8_folder_with_some_weights_in_fp4(tmp_path):
    save_fp8(tmp_path)
    tensors = tensors_in(tmp_path)
    tensors[QUERY] = torch.randint(-128, 128, (32, 16), dtype=torch.int8)
    tensors[f"{QUERY}_scale_inv"] = (2.0 ** -torch.randint(3, 9, (32, 1))).to(torch.float8_e8m0fnu)
    rewrite(tmp_path, tensors)
    assert_same(ours(tmp_path), dequantised_by_transformers(tmp_path))


def test_mxfp4(tmp_path):
    published_model("gpt_oss", intermediate_size=96).save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    assert_same(ours(tmp_path), dequantised_by_transformers(tmp_path))


def save_compressed(folder, preset):
    """Written by compressed-tensors itself, with scales from each group's least and greatest value."""
    model = make_model("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        weight, overall = module.weight.data, None
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        groups = weight.view(rows, len(weight) // rows, columns, -1)
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, overall)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    "preset",
    ["FP8_DYNAMIC", "W4A16_ASYM", *map(slow, ("FP8", "FP8_BLOCK", "W8A8", "W4A16", "W3A16", "NVFP4A16", "MXFP4A16"))],
)
def test_compressed_tensors(preset, tmp_path):
    save_compressed(tmp_path, preset)
    assert tensors_in(tmp_path).get(QUERY, torch.zeros(1, dtype=torch.int8)).element_size() == 1
    assert_same(ours(tmp_path), dequantised_by_transformers(tmp_path))


def test_weights_without_their_scales_are_refused(tmp_path):
    save_fp8(tmp_path)
    settings = config_in(tmp_path)["quantization_config"]
    rewrite(tmp_path, quantization_config=None)
    with pytest.raises(RequestError, match="no quantization_config says how to read it"):
        opened(tmp_path)
    rewrite(tmp_path, quantization_config={"quant_method": "gptq"})
    with pytest.raises(RequestError, match="are quantised with gptq"):
        opened(tmp_path)
    tensors = tensors_in(tmp_path)
    del tensors[f"{QUERY}_scale_inv"]
    rewrite(tmp_path, tensors, quantization_config=settings)
    with pytest.raises(RequestError, match=r"q_proj\.weight is F8_E4M3, and its scale is not there"):
        opened(tmp_path)


def test_a_preset_reads_the_scales_too(tmp_path):
    meant = save_fp8(tmp_path)
    sizes = {key: value for key, value in config_in(tmp_path).items() if key.endswith(("_size", "_layers", "_heads"))}
    found = ours(tmp_path, "model.type=llama", *(f"model.config.{key}={value}" for key, value in sizes.items()))
    assert torch.equal(found[QUERY], meant[QUERY])


def test_the_export_of_a_quantised_model_has_plain_weights(tmp_path):
    meant = save_fp8(tmp_path / "base")
    assert launch("import", tmp_path / "base", tmp_path / "imported") == 0
    assert launch("export", tmp_path / "imported", tmp_path / "out") == 0
    assert "quantization_config" not in config_in(tmp_path / "out")
    assert not any("scale" in name for name in tensors_in(tmp_path / "out"))
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()[QUERY], meant[QUERY])


@pytest.mark.slow
def test_ranks_that_cut_through_blocks_train_as_one_process_does(tmp_path):
    save_fp8(tmp_path, "mixtral")
    words = f"model=hf model.path={tmp_path} data.seq_len=16 cluster.device=cpu mp=2 sharding=3 sharding_stage=3"
    assert_parity(*expand(words), steps=1)
