"""`launch import --map`."""

import re

import pytest
import torch
from safetensors.torch import save_file

from launcher.checkpoint.manifest import read_manifest
from launcher.checkpoint.mapping import Mapped, by_name
from launcher.checkpoint.rules import read_rules
from tests.checkpoint.helpers import DOCS, assert_equal, launch, manifest, weights_of, with_adam, write_checkpoint
from tests.checkpoint.models import make_model, stored_weights


def imported(folder, tensors, rules, *overrides):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "w.safetensors")
    (folder / "rules.yaml").write_text(rules)
    return launch("import", folder / "w.safetensors", folder / "out", "--map", folder / "rules.yaml", *overrides)


def test_the_rules_in_the_docs_turn_a_foreign_layout_into_the_model(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "num_local_experts": 11}
    expected = {name: t.half().float() for name, t in stored_weights(make_model("mixtral", **sizes)).items()}
    del expected["lm_head.weight"]
    foreign = {name.replace("model.layers", "blocks"): tensor.half() for name, tensor in expected.items()}
    for block in (f"blocks.{layer}" for layer in range(4)):
        foreign[f"{block}.qkv"] = torch.cat([foreign.pop(f"{block}.self_attn.{x}_proj.weight") for x in "qkv"]).T
        foreign[f"{block}.rope_cache"] = torch.ones(3)
        for expert, fused in enumerate(foreign.pop(f"{block}.mlp.experts.gate_up_proj")):
            foreign[f"{block}.expert.{expert}.gate"], foreign[f"{block}.expert.{expert}.up"] = fused.chunk(2)
    rules = re.search(r"```yaml\n(.*?)```", DOCS, re.DOTALL)[1]
    assert imported(tmp_path, foreign, rules, "model=tiny_moe", "model.config.num_local_experts=11") == 0
    assert_equal(weights_of(tmp_path / "out"), expected)
    assert manifest(tmp_path / "out")["fresh"] == ["lm_head.weight"]
    assert launch("export", tmp_path / "out", tmp_path / "hf") == 2


def test_rules_move_the_optimizer_state_with_its_weight(tmp_path):
    state = with_adam({"fused": torch.randn(2, 3, 6)})
    (tmp_path / "rules.yaml").write_text(
        "rules:\n- {split: fused, to: ['e.{n}.a', 'e.{n}.b'], dim: -1, sizes: [2, 4]}\n"
        "- transpose: e.{n}.b\n- {cast: '*', dtype: bf16}\n"
    )
    mapped = Mapped(by_name(read_manifest(write_checkpoint(tmp_path / "c", state)).tensors))
    for rule in read_rules(tmp_path / "rules.yaml"):
        mapped.apply(rule)
    assert sorted(mapped.tensors) == ["e.0.a", "e.0.b", "e.1.a", "e.1.b"]
    slots = mapped.tensors["e.1.b"]
    assert torch.equal(torch.from_numpy(slots["exp_avg"].read().view("f4")), state["exp_avg", "fused"][1, :, 2:].T)
    assert (slots["weight"].dtype, slots["weight"].shape) == ("BF16", (4, 3))


TENSORS = {"a.0": torch.ones(2, 3), "a.2": torch.ones(2, 3), "b": torch.ones(5)}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("[{keep: b}]", "no rule covers \n    a.0\n    a.2"),
        ("[{drop: c}]", "rule 1: c matches no tensor"),
        ("[{drop: '*'}]", "no tensor is left"),
        ("[{rename: a.0, to: b}]", "b, which exists already"),
        ("[{rename: 'a.{n}', to: c}]", "{n} should be on both sides"),
        ("[{concatenate: 'a.{n}', to: c}]", "a.1 is missing"),
        ("[{concatenate: [a.0, b], to: c}]", "cannot be joined"),
        ("[{split: b, to: [c, d]}]", "length 5, which is not the sum of [2, 2]"),
        ("[{split: b, to: [c, d], sizes: [5]}]", "one number for each name"),
        ("[{transpose: b}]", "has no dim -2"),
        ("[{keep: b}, {cast: b, dtype: int3}]", "rule 2: int3 is not a floating-point type"),
        ("[{renam: b, to: c}]", "exactly one of the keys"),
        ("[{rename: b, too: c}]", "takes no `too`"),
        ("[{initialize: b}]", "only a model can initialise"),
        ("[{drop: {layer}}]", "quote one that starts with"),
        ("[{drop: b, keep: a.0}]", "exactly one of the keys"),
        ("{drop: b}", "with a list under it"),
        ("[{drop: *.x}]", "is not valid YAML"),
    ],
)
def test_a_wrong_rule_is_explained(rules, message, tmp_path, capsys):
    assert imported(tmp_path, TENSORS, f"rules: {rules}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_what_does_not_match_the_model_is_listed_together(tmp_path, capsys):
    model = make_model("llama")
    model.config.save_pretrained(tmp_path)
    weights = stored_weights(model) | {"stray": torch.ones(1), "lm_head.weight": torch.zeros(101, 32)}
    weights["model.layers.0.mlp.up_proj.weight"] = torch.ones(32, 48)
    del weights["model.norm.weight"]
    assert imported(tmp_path, weights, "rules: []", "model=hf", f"model.path={tmp_path}") == 2
    error = capsys.readouterr().err
    assert "no place for stray" in error
    assert "nothing fills the model's model.norm.weight" in error
    assert "up_proj.weight is [32, 48] there and [48, 32] in the model" in error
    assert "lm_head.weight differs from model.embed_tokens.weight, and the model ties them" in error
