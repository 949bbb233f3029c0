import pytest
import torch
from torch import nn

from launcher.config import compose
from launcher.models import initialisation as init_ops
from launcher.models.blueprint import Blueprint
from launcher.models.initialisation import InitRecorder
from launcher.shards import Box
from tests.parity.harness import assemble, expand, on_ranks, pieces, slow

WIDE = "model.config.intermediate_size=600 model.config.tie_word_embeddings=true cluster.device=cpu"


def _whole(blueprint, seed=0):
    return {
        name: blueprint.init_ops[name].make(Box.whole(shape), seed, name) for name, shape in blueprint.shapes.items()
    }


def _weights(trainer):
    return pieces(trainer.state(), "weight")


@pytest.mark.parametrize(
    "layout",
    [
        "mp=3",
        "model=tiny_moe pp=2 ep=2 sharding_stage=3",
        slow("dp=2 sharding=2 mp=2"),
        slow("engine=deepspeed sharding=2 sharding_stage=3"),
    ],
)
def test_initial_weights_are_bit_identical_on_every_layout(layout):
    config = compose(expand(f"{layout} {WIDE} train.seed=7"))
    held, whole = assemble(on_ranks(config, _weights)), _whole(Blueprint(config.model, 7), 7)
    assert held.keys() == whole.keys()
    assert [name for name in whole if not torch.equal(held[name], whole[name])] == []


def test_the_models_own_scheme_is_followed():
    sizes = "model.config.n_layer=8 model.config.n_embd=96 model.config.vocab_size=300"
    weights = _whole(Blueprint(compose(expand(f"model=gpt2 {sizes}")).model))
    assert weights["transformer.h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.02)
    assert weights["transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(0.02 / (2 * 8) ** 0.5, rel=0.02)
    assert (weights["transformer.ln_f.weight"] == 1).all() and (weights["transformer.ln_f.bias"] == 0).all()
    assert not torch.equal(weights["transformer.h.0.mlp.c_fc.weight"], weights["transformer.h.1.mlp.c_fc.weight"])


def test_the_padding_row_is_zero_and_the_seed_matters():
    blueprint = Blueprint(compose(["model.config.pad_token_id=5"]).model)
    first, second = (_whole(blueprint, seed)["model.embed_tokens.weight"] for seed in (0, 1))
    assert (first == 0).all(dim=1).nonzero().tolist() == [[5]]
    assert (first != second).sum() == first.numel() - first.shape[1]


def test_a_box_costs_only_the_tiles_that_it_touches(monkeypatch):
    recorder, seeded = InitRecorder(0), []
    with recorder.recording():
        linear = nn.Linear(50_000, 50_000)
    monkeypatch.setattr(init_ops, "derive_seed", lambda *keys: seeded.append(keys) or 1)
    assert linear.weight.is_meta
    assert recorder.ops_of(linear.weight.detach()).make(Box((250, 1024), (10, 256)), 0).abs().max() < 50_000**-0.5
    assert [keys[-1] for keys in seeded] == [(0, 1024), (256, 1024)]


def test_schemes_that_are_not_elementwise_or_skip_meta_tensors():
    recorder = InitRecorder(0)
    with recorder.recording(), torch.no_grad():
        module = nn.ParameterDict({name: torch.empty(40, 40) for name in ("orthogonal", "truncated", "computed")})
        nn.init.orthogonal_(module["orthogonal"])
        nn.init.trunc_normal_(module["truncated"], std=1.0, a=-0.5, b=0.5)
        module["computed"].copy_(torch.arange(40.0).log1p())
    made = {name: recorder.ops_of(weight.detach()).make(Box.whole((40, 40)), 0) for name, weight in module.items()}
    torch.testing.assert_close(made["orthogonal"] @ made["orthogonal"].T, torch.eye(40))
    assert made["truncated"].abs().max() <= 0.5 < 2 * made["truncated"].std()
    assert torch.equal(made["computed"][3], torch.arange(40.0).log1p())


def test_values_that_are_listed_on_a_parameters_device_are_kept():
    recorder = InitRecorder(0)
    with recorder.recording(), torch.no_grad():
        linear = nn.Linear(2, 2)
        linear.weight.copy_(torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=linear.weight.device))
        linear.bias.copy_(linear.bias.new_tensor([5.0, 6.0]))
    made = [recorder.ops_of(one.detach()).make(Box.whole(one.shape), 0).tolist() for one in linear.parameters()]
    assert made == [[[1, 2], [3, 4]], [5, 6]]
