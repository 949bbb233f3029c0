"""Where mixers and indexers meet dropout, weight decay, adapters and engines that gather weights."""

import pytest
import torch
import transformers
from transformers.models.bamba import modeling_bamba

from launcher.errors import RequestError, RunError
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from tests.parity import packed
from tests.parity.harness import assemble, assert_close, model_folder, on_ranks, on_same_ranks, parity_config, scratch
from tests.parity.models import VOCAB

SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "bos_token_id": 1, "eos_token_id": 2}


def _packed_config(config, layout):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder := scratch() / config.model_type)
    return parity_config(folder, f"data.pack=true {layout}", seq_len=packed.SEQ_LEN)


def _preflight(model, layout):
    config = packed.packed_config(model, layout)
    return preflight(config, resolve_topology(config.parallel))


def test_a_recomputed_mixer_draws_the_dropout_masks_of_its_forward_pass():
    config = transformers.GPTNeoConfig(
        **SIZES, num_layers=2, attention_types=[[["global", "local"], 1]], embed_dropout=0.1, resid_dropout=0.1
    )
    configs = [_packed_config(config, f"train.recompute={value}") for value in ("false", "true")]
    plain, recomputed = (assemble([steps[0][1]]) for (steps,) in on_same_ranks(configs, packed.record_packed_steps))
    assert_close(recomputed, plain, "the gradient", tolerance=1e-6)


def test_weight_decay_leaves_an_indexer_as_it_is():
    (steps,) = on_ranks(packed.packed_config("glm_moe_dsa", "optim.weight_decay=0.1"), packed.record_packed_steps)
    saved = transformers.AutoModelForCausalLM.from_pretrained(model_folder("glm_moe_dsa")).state_dict()
    kept = {name for name, weight in assemble([steps[-1][2]]).items() if torch.equal(weight, saved[name])}
    assert kept and kept == {name for name in saved if ".indexer." in name}


@pytest.mark.parametrize(
    ("model", "left_out"), [("llama4", "router"), ("deepseek_v4", "o_a_proj"), ("nemotron_h", "out_proj")]
)
def test_the_usual_adapters_leave_out_what_is_no_plain_linear_layer(model, left_out):
    adapted = {name.rpartition(".")[2] for name in _preflight(model, "model.lora.r=2").adapted}
    assert adapted and left_out not in adapted


def _with_a_fused_kernel(trainer):
    def kernel(projected, *args, outproj_weight, **kwargs):
        return projected[..., : outproj_weight.shape[1]] @ outproj_weight.T

    modeling_bamba.mamba2_split_conv1d_scan_combined = kernel


@pytest.mark.slow
def test_a_fused_kernel_that_leaves_an_adapter_out_ends_the_run():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_n_heads": 8, "mamba_d_head": 8}
    model = transformers.BambaConfig(**SIZES, **heads, num_hidden_layers=2, attn_layer_indices=[1], mamba_d_state=4)
    model.intermediate_size, model.mamba_chunk_size = 48, 8
    config = _packed_config(model, "model.lora.r=2")
    (steps,) = on_ranks(config, packed.record_packed_steps)
    assert assemble([steps[0][1]])["model.layers.0.mamba.out_proj.lora_B.default.weight"].any()
    with pytest.raises(RunError, match=r"hands the weight of model\.layers\.0\.mamba\.out_proj to a fused kernel"):
        on_ranks(config, packed.record_packed_steps, _with_a_fused_kernel)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("engine=deepspeed sharding=2 sharding_stage=3", "ranks with different numbers of them"),
        ("sharding=2 model.plan.units=[conv.in_proj]", r"name model\.layers\.0\.conv instead"),
    ],
)
def test_weights_are_not_gathered_once_for_each_document(layout, message):
    with pytest.raises(RequestError, match=message):
        _preflight("lfm2", layout)
