"""What is refused, and what `verify` and `plan` make of groups and of whole tensors."""

from statistics import fmean

import pytest
import torch

from launcher.cli.main import main
from launcher.comm.meter import Meter
from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.optim.assignment import Assignment, assignment_problems
from launcher.optim.groups import GroupSettings, group_settings
from launcher.verification import verify
from launcher.verification.trial import plan_trial
from tests.parity.harness import expand, on_same_ranks, slow
from tests.planning.test_plan import plan_of


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("optim.groups=[{match:[norm],lr:2}]", r"optim.groups\[0\].lr: no such key"),
        ("optim.groups=[{lr_scale:2}]", r"optim.groups\[0\].match: is missing"),
        ("optim.groups=[{match:norm}]", "use a list of patterns"),
        ("optim.groups=[{match:[norm]},{match:[mlp],weight_decay:-1}]", r"groups\[1\].weight_decay: cannot be -1"),
        ("optim.name=muon", "optim.momentum: cannot be 0.0 for Muon"),
    ],
)
def test_wrong_keys_are_refused(words, expected):
    with pytest.raises(RequestError, match=expected):
        compose(words.split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("optim.groups=[{match:[norm,embed_token]}]", "matches nothing\n  fix: did you mean 'embed_tokens'"),
        ("optim.groups=[{match:[mlp]},{match:[up_proj]}]", "optim.groups[1].match: the pattern 'up_proj' matches"),
        ("optim.groups=[{match:[mlp]}] model.freeze=[mlp]", "matches nothing that is trained"),
        ("optim=muon model.freeze=[layers]", "none of those is trained"),
    ],
)
def test_what_would_have_no_effect_is_refused(words, expected, tmp_path, capsys):
    assert main([*words.split(), f"run.dir={tmp_path}"]) == 2
    assert expected in capsys.readouterr().err


def test_patterns_reach_adapters_and_a_model_with_nothing_to_train_has_no_groups():
    config = compose(["optim=muon", "model.lora.r=2", "optim.groups=[{match:[lora_B],lr_scale:16}]"])
    blueprint = Blueprint(config.model)
    settings = group_settings(config.optim, blueprint)
    assert settings == {
        name: GroupSettings(16 if "lora_B" in name else 1) for name in blueprint.shapes if "lora" in name
    }
    assert Assignment(config.optim, blueprint).muon == settings
    blueprint.frozen = set(blueprint.shapes)
    assert not any(assignment_problems(config.optim, blueprint))
    assert Assignment(config.optim, blueprint).state_shapes() == {}


@pytest.mark.slow
def test_a_resume_takes_new_groups_and_refuses_state_that_means_something_else(tmp_path, capsys):
    run = ["train.global_batch=1", f"run.dir={tmp_path / 'lora'}", "model.lora.r=2"]
    assert main([*run, "optim=muon", "train.steps=1"]) == 0
    assert main([*run, "optim=muon", "train.steps=2", "optim.groups=[{match:[lora_B],lr_scale:2}]"]) == 0
    assert main([*run, "optim=sgd", "optim.momentum=0.9", "train.steps=3"]) == 2
    assert "holds the state of muon, not of sgd" in capsys.readouterr().err

    run = ["train.global_batch=1", f"run.dir={tmp_path / 'full'}", "optim=muon"]
    assert main([*run, "train.steps=1"]) == 0
    assert main([*run, "train.steps=2", "model.plan.layers=mlp"]) == 2
    assert "q_proj.weight (exp_avg) is not in it" in capsys.readouterr().err


def _orthogonalise_each_half(trainer):
    from launcher.optim import muon

    whole = muon.orthogonalise
    muon.orthogonalise = lambda matrix: torch.cat([whole(half) for half in matrix.chunk(2)])


def _forget_a_groups_rate(trainer):
    for rule in trainer.engine.optimizer._rules.values():
        rule._lr_scale = 1.0


GROUPS = "optim.decay=matrices optim.weight_decay=0.3 optim.groups=[{match:[embed_tokens,o_proj],lr_scale:0.3}]"


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (f"optim=muon model=tiny_moe ep=2 {GROUPS}", None),
        slow("optim=muon dp=1 train.precision=bf16", None),
        slow("optim=muon mp=3 model.lora.r=4", None),
        slow(f"optim._target_=torch.optim.Adafactor mp=2 {GROUPS}", None),
        slow("optim=muon sharding=2", _orthogonalise_each_half),
        slow(f"sharding=2 {GROUPS}", _forget_a_groups_rate),
    ],
)
def test_verify_judges_the_updates(words, fault):
    verdict = verify(compose(expand(f"data.seq_len=24 cluster.device=cpu {words}")), steps=2, tamper=fault)
    assert {finding.kind for finding in verdict.failures} == ({"update"} if fault else set())


@pytest.mark.slow
def test_verify_leaves_out_the_patterns_of_layers_that_it_has_left_out(tmp_path):
    config = compose(["model=llama3_8b", "optim.groups=[{match:[layers.31,norm],lr_scale:2},{match:[layers.30]}]"])
    trial = plan_trial(config, 1, 16, tmp_path)
    assert trial.config.optim.groups == [{"match": ["norm"], "lr_scale": 2}]
    assert any("optim.groups" in note for note in trial.notes)


def _sent_and_kept(trainer):
    meter = Meter(dict(trainer.groups.kinds), trainer.groups.device)
    with meter.measuring():
        trainer.train_step()
    return meter.sent["world"], sum(held.tensor.nbytes for held in trainer.engine.optimizer.slots())


@pytest.mark.parametrize("layouts", [["sharding=2", "dp=2"], slow(["mp=2", "model=tiny_moe ep=2"])])
def test_the_plan_has_the_bytes_that_ranks_keep_and_send(layouts):
    requests = [
        expand(f"cluster.device=cpu data.seq_len=16 train.global_batch=2 {optim} {layout}")
        for optim in ("optim=muon", "optim._target_=torch.optim.Adafactor")
        for layout in layouts
    ]
    results = on_same_ranks([compose(words) for words in requests], _sent_and_kept)
    for words, ranks in zip(requests, results, strict=True):
        plan = plan_of(" ".join(words))
        sent, kept = map(fmean, zip(*ranks, strict=True))
        assert plan.sent_bytes["world"] == pytest.approx(sent, rel=0.02), words
        assert plan.fullest.optimizer == pytest.approx(kept, rel=0.02), words
