import pytest
import torch

from launcher.cli.main import main
from launcher.config.schema.train import OptimConfig
from launcher.optim.trial import is_elementwise, optimizer_problems
from tests.jobs.runs import BATCH, LR, MOST_STEPS, metrics, overrides
from tests.parity.harness import SEQ_LEN, model_folder, slow
from tests.parity.models import VOCAB
from tests.parity.reference import train_plainly, uneven_rows


class Averaged(torch.optim.Optimizer):
    """Its state starts from the weights, it counts in its group, and it assigns to `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                fast = self.state[weight].setdefault("fast", weight.data.clone()).sub_(group["lr"] * weight.grad)
                weight.data = weight.data.lerp(fast, 1 / group["count"])


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad / self.steps
        super().step()


class TrustRatio(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad * weight.detach().norm() / weight.grad.norm()
        super().step()


class Clipping(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 100.0)
        super().step()


def matrices_decay(params, lr):
    groups = [{"params": [p for p in params if (p.ndim > 1) == on], "weight_decay": 0.1 * on} for on in (False, True)]
    return torch.optim.AdamW(groups, lr)


def problems(target, **args):
    return "\n".join(map(str, optimizer_problems(OptimConfig(_target_=target, args=args))))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *((name, {}) for name in ("Adadelta", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "SGD")),
        ("Adagrad", {"initial_accumulator_value": 0.5}),
        ("AdamW", {"amsgrad": True, "fused": True}),
        ("RMSprop", {"centered": True, "momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_torchs_elementwise_optimizers_are_accepted(name, args):
    assert problems(f"torch.optim.{name}", **args) == ""
    assert is_elementwise(OptimConfig(_target_=f"torch.optim.{name}", args=args))


@pytest.mark.parametrize("target", ["torch.optim.Adafactor", f"{__name__}.TrustRatio", f"{__name__}.matrices_decay"])
def test_those_that_use_rows_norms_or_shapes_get_whole_tensors(target):
    assert problems(target) == ""
    assert not is_elementwise(OptimConfig(_target_=target))


def test_a_decay_that_the_optimizer_does_not_take_is_refused():
    (problem,) = optimizer_problems(OptimConfig(_target_="torch.optim.Rprop", decay="matrices"))
    assert problem.key == "optim.decay" and "weight_decay" in problem.cause


@pytest.mark.parametrize(
    ("target", "args", "expected"),
    [
        (f"{__name__}.Clipping", {}, "the layout would change the run"),
        ("torch.optim.Muon", {}, "use optim=muon"),
        ("torch.optim.LBFGS", {}, "closure"),
        (f"{__name__}.Forgetful", {}, "state that a checkpoint would lose"),
        ("torch.optim.Adan", {}, "has no attribute 'Adan'"),
        ("torch.optim.Adam", {"beta": 1}, "unexpected keyword argument 'beta'"),
        ("torch.optim.Adam", {"lr": 1}, "use optim.lr"),
        (None, {"nesterov": True}, "optim.args: is for optim._target_"),
    ],
)
def test_the_others_are_refused(target, args, expected):
    assert expected in problems(target, **args)


@pytest.mark.parametrize(
    ("target", "first", "second"),
    [
        ("torch.optim.NAdam", "parallel.mp=2", "parallel.sharding=2"),
        slow("torch.optim.Adagrad", "engine=deepspeed parallel.dp=2", "parallel.pp=2 parallel.offload=true"),
        slow(f"{__name__}.Averaged", "parallel.dp=1", "engine=deepspeed parallel.sharding=2 parallel.sharding_stage=3"),
    ],
)
def test_a_run_resharded_and_resumed_matches_one_process(tmp_path, target, first, second):
    make, options = (Averaged, {}) if "Averaged" in target else (getattr(torch.optim, target[12:]), {"eps": 1e-2})
    own = [f"optim._target_={target}", "optim.momentum=0", *(f"optim.args.{k}={v}" for k, v in options.items())]
    one, moved, two = tmp_path / "one", tmp_path / "moved", tmp_path / "two"
    assert main(overrides(2, *own, *first.split(), f"run.dir={one}")) == 0
    assert main(["reshard", str(one), str(moved), "parallel.mp=4"]) == 0
    assert main(overrides(5, *own, *second.split(), f"run.dir={two}", f"checkpoint.resume={moved}")) == 0

    rows = uneven_rows(BATCH * MOST_STEPS, SEQ_LEN, VOCAB)
    batches = [rows[n * BATCH : (n + 1) * BATCH] for n in range(5)]
    expected = train_plainly(model_folder("llama"), batches, lambda weights: make(weights, LR, **options), 1.0)
    for key in ("loss", "grad_norm"):
        seen = [step[key] for step in metrics(one) + metrics(two)]
        assert seen == pytest.approx([getattr(step, key) for step in expected], rel=1e-4)


def test_another_optimizers_state_is_not_taken_for_its_own(tmp_path, capsys):
    run = ["train.global_batch=1", f"run.dir={tmp_path}"]
    assert main([*run, "train.steps=1"]) == 0
    assert main([*run, "train.steps=2", "optim._target_=torch.optim.RAdam"]) == 2
    assert "holds the state of adamw, not of torch.optim.RAdam" in capsys.readouterr().err
