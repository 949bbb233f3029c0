"""Objectives as users launch them: resuming, validating, verifying, planning, and in a loop of their own."""

import json
import math
import shutil

import pytest
import torch

import launcher
from launcher.cli.main import main
from launcher.config import compose
from launcher.errors import RequestError
from launcher.objectives.dpo import Dpo
from launcher.verification import verify
from tests.examples.commands import EXAMPLES, commands_in, launch
from tests.jobs.runs import metrics
from tests.objectives import plain
from tests.objectives.test_parity import BATCH, expected, pairs_file
from tests.parity.harness import CLIP, LR, MOMENTUM, SEQ_LEN, expand, model_folder, rows_file


def words(more, model=None):
    return expand(
        f"model=hf model.path={model or model_folder('llama')} data=tokens data.path={pairs_file()} data.shuffle=false "
        f"data.seq_len={SEQ_LEN} objective=dpo objective.beta={plain.BETA} train.global_batch={BATCH} optim=sgd "
        f"optim.lr={LR} optim.momentum={MOMENTUM} train.clip_norm={CLIP} cluster.device=cpu {more}"
    )


def test_a_resume_on_another_layout_scores_new_rows_with_the_starting_weights(tmp_path, capsys):
    model, run = shutil.copytree(model_folder("llama"), tmp_path / "model"), tmp_path / "run"
    validation = f"data.validation_path={pairs_file()} eval.samples=3"
    assert main(words(f"train.steps=1 run.dir={run} {validation}", model)) == 0
    shutil.copytree(run, tmp_path / "copy")
    assert main(words(f"train.steps=2 mp=2 run.dir={run} {validation}", model)) == 0
    steps = [step for step in metrics(run) if step["step"]]
    assert [step["loss"] for step in steps] == pytest.approx(
        [one.loss for one in expected("sigmoid", "llama")], rel=1e-4
    )

    trained = plain.load(model)
    trained.load_state_dict(expected("sigmoid", "llama")[1].weights, strict=False)
    by_hand = plain.dpo(model, "sigmoid")(trained, plain.pairs(2 * BATCH)[:3])
    assert steps[1]["val_loss"] == pytest.approx(by_hand.item(), rel=1e-3) and steps[1]["val_accuracy"] == 1

    # The trained weights have taken the place of the starting ones.
    trained.save_pretrained(model)
    assert main(words(f"train.steps=2 run.dir={tmp_path / 'copy'}", model)) == 2
    assert "more rows need scores from the run's starting weights" in capsys.readouterr().err


class SigmoidOfEachRanksPart(Dpo):
    """As a loss would be that forgets the sum over the ranks that split a row."""

    def loss(self, outputs, batch):
        if hasattr(outputs, "_task"):
            outputs._task.sequence_groups = []
        return super().loss(outputs, batch)


def _gradient_times_mp(trainer):
    vocabulary = trainer.job.task.vocabulary
    total = vocabulary.total
    vocabulary.total = lambda values: (summed := total(values)) * 2 - summed.detach()


def test_verify_names_planted_faults():
    verdict = verify(compose(words(f"cp=2 objective._target_={__name__}.SigmoidOfEachRanksPart objective=lm")), steps=1)
    assert {"gradient", "metric"} <= {finding.kind for finding in verdict.failures} and verdict.departure
    distill = (
        f"objective=distill objective.beta=0.1 objective.teacher={model_folder('gpt2')} data.path={rows_file(8)} mp=2"
    )
    verdict = verify(compose(words(distill)), steps=1, tamper=_gradient_times_mp)
    failed = {finding.name for finding in verdict.failures}
    assert {"lm_head.weight", "grad_norm"} & failed and "loss" not in failed and verdict.departure


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "reward", "distill objective.teacher=TEACHER"])
def test_verify_passes_on_random_tokens(objective):
    model = f"model=hf model.path={model_folder('llama')} data.seq_len={SEQ_LEN} cluster.device=cpu"
    request = f"{model} objective={objective.replace('TEACHER', str(model_folder('gpt2')))} mp=2 pp=2"
    assert main(["verify", *expand(request)]) == 0


def test_the_plan_counts_both_rows_of_a_pair_and_the_teacher(capsys):
    def plan(more):
        request = f"model=hf model.path={model_folder('llama')} data.seq_len={SEQ_LEN} cluster.device=cpu mp=2 {more}"
        capsys.readouterr()  # Saving the model imports DeepSpeed, which prints.
        assert main(["plan", "--json", *expand(request)]) == 0
        return json.loads(capsys.readouterr().out)

    alone, pairs = plan("train.micro_batch=2 train.global_batch=2"), plan("objective=dpo train.global_batch=1")
    assert pairs["groups"]["mp"]["bytes_per_step"] == pytest.approx(alone["groups"]["mp"]["bytes_per_step"], rel=0.02)
    taught = plan(
        f"train.micro_batch=2 train.global_batch=2 objective=distill objective.teacher={model_folder('llama')}"
    )
    assert taught["memory_bytes"]["parameters"] == 2 * alone["memory_bytes"]["parameters"]
    assert taught["seconds"]["compute"] > 1.2 * alone["seconds"]["compute"]


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ("objective=distill", "objective.teacher: is not set"),
        ("objective=distill objective.teacher=LLAMA", "its vocabulary has 101 words, and the student's 256"),
        ("objective=distill objective.teacher=LLAMA model.config.vocab_size=101 engine=deepspeed", "leave engine out"),
        ("objective.beta=0.5", "objective.beta: lm does not use it"),
        ("objective.name=dop", "did you mean dpo"),
        ("objective._target_=builtins.dict", "builtins.dict is no objective"),
    ],
)
def test_bad_requests_name_their_cause(request_, said, tmp_path, capsys):
    assert main([*request_.replace("LLAMA", str(model_folder("llama"))).split(), f"run.dir={tmp_path}"]) == 2
    assert said in capsys.readouterr().err


def test_the_grpo_example_verifies_and_is_short(monkeypatch):
    monkeypatch.chdir(EXAMPLES / "own_objective")
    assert main(["verify", "--steps=1", *commands_in("own_objective/grpo.py")[0], "cluster.device=cpu"]) == 0
    assert len((EXAMPLES / "own_objective/grpo.py").read_text().splitlines()) < 40


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_distillation_example_comes_closer_to_its_teacher(monkeypatch, tmp_path):
    repeated = tmp_path / "text.txt"
    repeated.write_text("The ferry leaves at nine, and the tide turns at noon. " * 40)
    steps = launch(monkeypatch, "distillation/smollm2.yaml", tmp_path / "run", f"data.path={repeated}", "train.steps=4")
    assert steps[-1]["loss"] < steps[0]["loss"]


class MeanOverExamples(launcher.Objective):
    def loss(self, outputs, batch):
        return -outputs.token_logprobs().sum(dim=1).mean()


def test_verify_finds_a_loss_that_does_not_add_up_over_examples():
    request = f"objective=lm objective.beta=0.1 objective._target_={__name__}.MeanOverExamples data.path={rows_file(8)}"
    assert "loss" in {finding.name for finding in verify(compose(words(request)), steps=1).failures}


def loads_its_start():
    with launcher.connect() as run:
        model = run.parallelize()
        model.load(run.config.script_args["start"], weights_only=True)
        batch = model.next_batch()
        with pytest.raises(RequestError, match="its slice has 3 rows, and an example has 2"):
            model.evaluate({name: values[:3] for name, values in batch.items()})
        model.train_step(batch)


def test_weights_that_a_script_loads_before_its_first_step_are_the_reference(tmp_path):
    assert main(words(f"train.steps=1 run.dir={tmp_path / 'start'}")) == 0
    (tmp_path / "train.py").write_text(f"from {__name__} import loads_its_start\nloads_its_start()\n")
    script = [f"script={tmp_path / 'train.py'}", f"script_args.start={tmp_path / 'start'}"]
    assert main([*words(f"train.steps=1 run.dir={tmp_path / 'run'}"), *script]) == 0
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def own_loop():
    """DPO with a frozen second model as the reference, on batches of the script's own."""
    with launcher.connect() as run:
        path, pairs = run.config.script_args["model"], plain.pairs(2 * BATCH)
        model, reference = run.parallelize(path, objective=Dpo(plain.BETA)), run.parallelize_frozen(path)
        for step in model.steps():
            rows = [pair[key] for pair in pairs[(step - 1) * BATCH : step * BATCH] for key in ("chosen", "rejected")]
            batch = {
                key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)
                for key, fill in (("input_ids", 0), ("labels", -100))
            }
            batch = run.my_slice(batch)
            start, now = (one.token_logprobs(batch) for one in (reference, model))
            assert start.shape == batch["input_ids"].shape and torch.equal(start != 0, batch["labels"] != -100)
            assert torch.allclose(start, now, atol=1e-5) == (step == 1)
            model.train_step(batch | {"reference": start.sum(dim=1)})


def test_a_loop_of_ones_own_with_an_objective_columns_and_a_frozen_model(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"from {__name__} import own_loop\nown_loop()\n")
    the_scripts_own = ("model", "data=", "data.path", "objective")
    request = [word for word in words("dp=2 pp=2 train.steps=2") if not word.startswith(the_scripts_own)]
    assert (
        main([*request, f"script={script}", f"script_args.model={model_folder('llama')}", f"run.dir={tmp_path}/run"])
        == 0
    )
    losses = [step["loss"] for step in metrics(tmp_path / "run")]
    assert losses == pytest.approx([math.log(2), expected("sigmoid", "llama")[1].loss], rel=1e-4)
