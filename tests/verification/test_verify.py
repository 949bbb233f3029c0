import json

import pytest
import torch

from launcher.cli.main import main
from launcher.config import compose
from launcher.errors import RequestError
from launcher.optim.schedule import learning_rate
from launcher.verification import verify
from launcher.verification.trial import plan_trial
from tests.parity.harness import expand, slow

SHORT = "data.seq_len=24 cluster.device=cpu"


def _verify(layout, tamper=None):
    return verify(compose(expand(f"{SHORT} {layout}")), steps=2, tamper=tamper)


def test_a_right_layout_passes(capsys):
    assert main(["verify", "--json", "+model=tiny", *expand(f"{SHORT} mp=3 train.precision=bf16")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["first_module"] is None
    assert 0 < report["worst_error"] < 1e-5
    assert report["errors"].keys() >= {"loss", "grad_norm", "gradient", "update", "replica's weight"}
    assert 1e-6 < report["errors"]["grad_norm in bf16"] < 0.05
    assert report["checked"]["degrees"]["mp"] == 3


@pytest.mark.parametrize(
    "layout",
    [
        "model=tiny_moe data.pack=true cp=2 sep=2 ep=2 train.micro_batch=2",
        "data.pack=true sep=2 pp=2 train.recompute=true",
        slow("data.pack=true mp=2 sequence_parallel=true data.seq_len=25"),
        slow("model=tiny_moe pp=2 mp=2 sep=2 cp=2 ep=2 sharding_stage=3"),
        slow("model=llama3_70b mp=8 pp=4 sharding=16"),
        slow("model=qwen3_30b_a3b ep=32 mp=2 pp=4 cp=2 data.seq_len=4096"),
    ],
)
def test_packed_rows_and_large_requests(layout):
    verdict = _verify(layout)
    assert verdict.ok, verdict.failures[:3]


def _drop_the_all_reduce_after_a_row_linear(trainer):
    trainer.job.model.model.layers[1].mlp.down_proj._forward_hooks.clear()


def _drop_an_all_reduce_of_the_backward_pass(trainer):
    trainer.job.model.model.layers[2].mlp._forward_pre_hooks.clear()


def _double_one_norm_gradient(trainer):
    trainer.job.model.model.layers[2].input_layernorm.weight.register_hook(lambda grad: 2 * grad)


def _take_a_mean_of_means(trainer):
    task, microbatches = trainer.job.task, trainer.config.train.global_batch

    def weigh(*_):
        task.token_weight = 1 / (task.batch.targets != -100).sum().clamp(min=1) / microbatches

    task.register_forward_pre_hook(weigh)


def _let_a_replica_drift(trainer):
    if trainer.groups.rank == 1:
        trainer.engine.optimizer.register_step_post_hook(lambda *_: trainer.job.model.model.norm.weight.data.add_(0.01))


@pytest.mark.parametrize(
    ("fault", "layout", "module", "said"),
    [
        (_drop_the_all_reduce_after_a_row_linear, "mp=2", "model.layers.1.mlp", "the output of"),
        (_drop_an_all_reduce_of_the_backward_pass, "mp=2", "model.layers.2.mlp", "the gradient that reaches"),
        (_double_one_norm_gradient, "pp=2", "model.layers.2.input_layernorm", "input_layernorm.weight"),
        (_take_a_mean_of_means, "dp=2", "loss", "from the loss"),
        (_let_a_replica_drift, "dp=2", "model.norm", "replica's weight"),
    ],
)
def test_a_planted_fault_is_named(fault, layout, module, said):
    verdict = _verify(layout, fault)
    assert not verdict.ok
    assert verdict.departure[0] == module
    assert said in verdict.departure[1]
    if fault is _double_one_norm_gradient:
        worst = verdict.worst_parameters()[0]
        assert (worst.name, worst.error) == (f"{module}.weight", pytest.approx(1, rel=1e-3))


def test_scaling_down_keeps_the_uneven_splits(tmp_path):
    sizes = "model.config.num_hidden_layers=30 model.config.vocab_size=128257"
    trial = plan_trial(compose(expand(f"model=llama3_8b {sizes} mp=16 pp=4 sharding=16")), 1, 16, tmp_path)
    degrees, hf_config = trial.topology.degrees, trial.blueprint.hf_config
    # Sixteen ranks share key/value heads. So do three, and two do not.
    assert (degrees.mp, degrees.pp, degrees.sharding) == (3, 2, 2)
    assert hf_config.vocab_size % 3 and hf_config.num_hidden_layers % 2
    assert sum(torch.Size(shape).numel() for shape in trial.blueprint.shapes.values()) < 2e6
    assert "1024 ranks is scaled down to pp=2 sharding=2 mp=3 on 12" in "\n".join(trial.notes)
    assert "hidden_size 4096 -> 256" in "\n".join(trial.notes)


def test_a_short_trial_still_reaches_a_nested_window_and_the_full_learning_rate(tmp_path):
    request = compose(expand("model=gemma4_31b data.seq_len=4096 lr_schedule.warmup_steps=2000"))
    trial = plan_trial(request, 3, 16, tmp_path)
    assert trial.blueprint.hf_config.text_config.sliding_window == trial.config.data.seq_len // 4
    assert learning_rate(trial.config, 2) == request.optim.lr


def test_what_training_refuses_is_refused():
    with pytest.raises(RequestError, match="8 query heads"):
        _verify("mp=9")


def test_samples_with_no_gradient_prove_nothing(tmp_path):
    rows = [{"input_ids": [1, 2], "labels": [-100, -100]}] * 8 + [{"input_ids": [1, 2]}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(RequestError, match="nothing to learn from"):
        _verify(f"data=tokens data.path={tmp_path}/rows.jsonl data.shuffle=false")
