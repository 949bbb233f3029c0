import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import launcher
from launcher.checkpoint import open_checkpoint
from tests.api.scripts import launch, results
from tests.jobs.runs import BATCH, LR, MOST_STEPS, assert_matches_one_process, metrics, one_process, overrides
from tests.parity.harness import SEQ_LEN, model_folder, slow
from tests.parity.models import VOCAB
from tests.parity.reference import uneven_rows


def own_settings(steps, *more):
    """With no model and no data, and a rate and a clip that the script has to replace."""
    return [
        *f"script_args.model={model_folder('llama')} data.seq_len={SEQ_LEN} train.global_batch={BATCH}".split(),
        *f"train.steps={steps} optim=sgd optim.momentum=0.5 optim.lr=9 train.clip_norm=0.01".split(),
        *more,
    ]


def batch_of(step):
    """Padded to its longest row only, with a token that the mask must hide."""
    rows = uneven_rows(BATCH * MOST_STEPS, SEQ_LEN, VOCAB)[(step - 1) * BATCH : step * BATCH]
    columns = {key: [row[key] for row in rows] for key in ("input_ids", "labels")}
    columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
    return {
        key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in column], True, 7 * (key != "attention_mask"))
        for key, column in columns.items()
    }


def own_loop():
    with launcher.connect() as run:
        settings = run.config.script_args
        path = settings["model"]
        model = run.parallelize(path if settings.get("named") else AutoModelForCausalLM.from_pretrained(path))
        for step in model.steps():
            if step == settings.get("signal_at") and run.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            model.train_step(run.my_slice(batch_of(step)), lr=LR, clip_norm=1.0)["square"] = step**2
        return model.evaluate(run.my_slice(batch_of(model.step + 1)))["loss"], torch.rand(()).item()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("parallel.pp=2", "parallel.sharding=2 script_args.named=true"),
        slow("parallel.mp=2 parallel.sharding=2 parallel.sharding_stage=3", "parallel.cp=2"),
        slow("engine=deepspeed parallel.dp=2 script_args.named=true", "parallel.mp=2 parallel.pp=2"),
    ],
)
def test_a_loop_that_is_stopped_and_resumed_on_another_layout_matches_one_process(tmp_path, first, second):
    assert launch(tmp_path, own_loop, *own_settings(4, *first.split(), "script_args.signal_at=2")) == 143
    assert (open_checkpoint(tmp_path / "run").step, results(tmp_path)) == (2, [])
    assert launch(tmp_path, own_loop, *own_settings(4, *second.split())) == 0
    assert_matches_one_process(tmp_path / "run", 4)
    assert [step["square"] for step in metrics(tmp_path / "run")] == [1, 4, 9, 16]
    ((loss, _),) = set(results(tmp_path))  # The script's generator is alike on all ranks, too.
    assert loss == pytest.approx(one_process(5, LR)[-1].loss, rel=1e-4)


def change_layout():
    for degrees, until in (({"mp": 2}, 1), ({"sharding": 2}, 3)):
        with launcher.connect(**degrees) as run:
            model = run.parallelize()
            while model.step < until:
                model.train_step(model.next_batch())
            saved = model.save()
    with launcher.connect() as run:
        model = run.parallelize()
        with pytest.raises(Exception, match="cannot go back"):
            model.load(saved.with_name("step_1"))
        model.load(saved.with_name("step_1"), weights_only=True)
        with pytest.raises(Exception, match="step_3: it holds this step as it was trained"):
            model.save()
        return model.step, model.evaluate(run.my_slice(batch_of(2)))["loss"]


def test_a_script_changes_its_layout_and_goes_back_to_earlier_weights(tmp_path):
    assert launch(tmp_path, change_layout, *overrides(3, "parallel.dp=2")) == 0
    assert_matches_one_process(tmp_path / "run", 3)
    assert results(tmp_path) == [(3, pytest.approx(one_process(3, LR)[1].loss, rel=1e-4))] * 2


def save_or_load():
    with launcher.connect() as run:
        model = run.parallelize()
        if source := run.config.script_args.get("source"):
            model.load(source)
        for _ in model.steps():
            loss = model.train_step(model.next_batch())["loss"]
        return loss, model.save()


@pytest.mark.slow
def test_load_takes_the_whole_state_and_never_undoes_a_resume(tmp_path, capsys):
    assert launch(tmp_path, save_or_load, *overrides(2, "checkpoint.enabled=false")) == 0
    source = f"script_args.source={results(tmp_path)[0][1]}"
    (other := tmp_path / "other").mkdir()
    assert launch(other, save_or_load, *overrides(4, source, "parallel.mp=2")) == 0
    assert results(other)[0] == (pytest.approx(one_process(4, LR)[-1].loss, rel=1e-4), other / "run/checkpoints/step_4")
    assert launch(other, save_or_load, *overrides(6, source)) == 2
    assert "would undo the 4 steps" in capsys.readouterr().err


def make_mistakes():
    said = []

    def attempt(call, *args, **kwargs):
        with pytest.raises(Exception) as error:
            call(*args, **kwargs)
        said.append(str(error.value))

    with launcher.connect() as run:
        made = AutoModelForCausalLM.from_pretrained(run.config.script_args["model"])
        made.model.norm.weight.data += run.rank
        attempt(run.parallelize, made)
        model, good = run.parallelize(run.config.script_args["model"]), batch_of(1)
        attempt(model.train_step, batch_of(1 + run.rank))
        attempt(model.train_step, good, lr=0.1 * run.rank)
        attempt(model.train_step, {"input_ids": good["input_ids"][:3]})
        attempt(model.train_step, {"input_ids": good["input_ids"].repeat(1, 2)})
        attempt(model.train_step, {"input_ids": good["input_ids"] + VOCAB})
        attempt(model.train_step, good | {"attention_mask": good["attention_mask"].flip(1)})
        attempt(model.train_step, good | {"position_ids": torch.arange(SEQ_LEN).repeat(BATCH, 1) % 5})
        attempt(model.train_step, good | {"pixel_values": good["labels"]})
        attempt(list, model.steps())
        model.train_step(good)
        attempt(model.train_step, good)
    return said


def test_what_would_train_wrongly_is_refused_on_every_rank(tmp_path):
    assert launch(tmp_path, make_mistakes, *own_settings(1, "parallel.mp=2")) == 0
    expected = ["models that differ", "different samples", "different values of lr", "3 rows", "data.seq_len"]
    expected += ["from 0 to 100", "pad on the right", "data.pack=true", "pixel_values", "did not call", "train.steps"]
    assert len(results(tmp_path)) == 2
    for said in results(tmp_path):
        assert [part for part, message in zip(expected, said, strict=True) if part not in message] == []
    assert Path(tmp_path, "run/checkpoints/step_1").is_dir()


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
        self.layers[0].requires_grad_(False)
        self.layers[1].register_forward_hook(lambda module, args, output: output.tanh())

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


def regress():
    with launcher.connect() as run:
        made = Regressor()
        plain = copy.deepcopy(made)
        model, optimizer, losses = run.parallelize(made), torch.optim.SGD(plain.parameters(), 0.5), []
        for _ in model.steps():
            batch = {"inputs": torch.randn(4, 6), "targets": torch.randn(4, 6)}
            expected = torch.nn.functional.mse_loss(plain(batch["inputs"]), batch["targets"])
            expected.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append((model.train_step(run.my_slice(batch), lr=0.5, clip_norm=0)["loss"], expected.item()))
        return losses


@pytest.mark.parametrize("layout", ["parallel.sharding=2", "parallel.pp=2"])
def test_any_module_keeps_its_weights_hooks_and_frozen_parameters(tmp_path, layout):
    own = "model.input_shape=[6] loss._target_=torch.nn.MSELoss loss.args.reduction=sum"
    assert launch(tmp_path, regress, *own.split(), "optim=sgd", "train.steps=3", "train.global_batch=4", layout) == 0
    seen, expected = zip(*results(tmp_path)[0], strict=True)
    assert (len(seen), seen) == (3, pytest.approx(expected, rel=1e-5))


def connect_twice():
    steps = []
    for _ in range(2):
        with launcher.connect() as run:
            model = run.parallelize()
            steps.append(model.step)
            model.train_step(model.next_batch())
    return steps


def test_a_second_block_that_starts_anew_says_so(tmp_path, capfd):
    assert launch(tmp_path, connect_twice, *overrides(3, "checkpoint.enabled=false")) == 0
    assert results(tmp_path) == [[0, 0]]
    assert "did not save step 1" in capfd.readouterr().err
