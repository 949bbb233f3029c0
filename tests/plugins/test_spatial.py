"""Models with the style `spatial`, against a plain loop in one process."""

import json

import pytest
import torch
from torch import nn

from examples.unet.unet import Discs, UNet
from launcher.cli.main import main
from launcher.config import compose
from launcher.errors import RequestError
from launcher.plugin import installed_plugins
from launcher.testing import assert_parity
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from tests.examples.commands import launch
from tests.jobs.runs import metrics
from tests.parity.harness import assemble, assert_same_steps, expand, on_ranks, pieces, record_steps, slow
from tests.parity.reference import Step

HEIGHT, WIDTH, BATCH, STEPS, LR, MOMENTUM, CLIP = 9, 46, 8, 2, 0.2, 0.9, 0.5


def unet():
    return UNet(channels=4, depth=2)


class Residual(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=dilation, dilation=dilation, groups=2)

    def forward(self, hidden):
        return hidden + self.conv(hidden).tanh()


class Classifier(nn.Module):
    """It has weights ahead of the split module and behind it, and a way round it."""

    def __init__(self, extra=None):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, stride=2)
        self.body = nn.Sequential(Residual(1), Residual(2), Residual(9))
        self.extra, self.head = EXTRAS[extra](), nn.Linear(4 * 4 * 22, 2)

    def forward(self, images):
        hidden = self.stem(images)
        return self.head((self.extra(self.body(hidden)) * hidden).flatten(1))


class ByPixel(Residual):
    def __init__(self):
        super().__init__(1)
        self.conv, self.linear = nn.utils.weight_norm(self.conv), nn.Linear(4, 4)

    def forward(self, hidden):
        return self.linear(super().forward(hidden).movedim(1, -1)).movedim(-1, 1)


def by_pixel():
    model = Classifier()
    model.body = nn.Sequential(ByPixel(), ByPixel(), ByPixel())
    return model


class OnlyInValidation(nn.Module):
    def forward(self, hidden):
        return hidden if self.training else hidden.flip(-1)


EXTRAS = {None: nn.Identity, "softmax": lambda: nn.Softmax(-1), "flip": OnlyInValidation, "dropout": nn.Dropout}


class Sides(Discs):
    def __getitem__(self, index):
        image, inside = super().__getitem__(index)
        return image, inside[:, : WIDTH // 2].any().long()


MODELS = {"unet": (unet, Discs, "{.:spatial}"), "classifier": (Classifier, Sides, "{body:spatial}")}
MODELS["by_pixel"] = (by_pixel, Sides, "{body:spatial}")


def words(name, layout):
    model, data, styles = MODELS[name]
    return expand(
        f"model._target_={__name__}.{model.__name__} model.input_shape=[1,{HEIGHT},{WIDTH}] model.plan.styles={styles} "
        f"data._target_={__name__}.{data.__name__} data.args={{height:{HEIGHT},width:{WIDTH}}} data.shuffle=false "
        f"optim=sgd optim.lr={LR} optim.momentum={MOMENTUM} train.clip_norm={CLIP} train.global_batch={BATCH} "
        f"train.steps={STEPS} train.micro_batch=2 cluster.device=cpu cluster.backend=gloo {layout}"
    )


def train_plainly(name, weights):
    model, data = MODELS[name][0](), MODELS[name][1](HEIGHT, WIDTH)
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)
    for step in range(STEPS):
        images, targets = map(torch.stack, zip(*(data[step * BATCH + row] for row in range(BATCH)), strict=True))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), targets)
        loss.backward()
        grads = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        yield Step(loss.item(), norm.item(), grads, {name: one.clone() for name, one in model.state_dict().items()})


def start_and_steps(trainer):
    return pieces(trainer.state(), "weight"), record_steps(trainer)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("unet", "sep=3"),
        slow("unet", "sep=3 dp=2 sharding=2 sharding_stage=3"),
        slow("unet", "sep=3 sharding=2 sharding_stage=3 train.recompute=true"),
        slow("unet", "sep=4 train.recompute=selective cluster.backend=auto"),
        slow("unet", "sep=2 model.plan.styles={down.*:spatial,up.*:spatial,grow.*:spatial}"),
        slow("unet", "sep=2 sharding=2 sharding_stage=2 engine=deepspeed"),
        slow("by_pixel", "sep=2 train.recompute=selective"),
        slow("classifier", "sep=3 sharding=2 sharding_stage=1"),
        slow(
            "classifier", f"sep=2 model.plan.styles={{}} model.plan._target_={__name__}.in_python train.recompute=true"
        ),
    ],
)
def test_every_gradient_is_that_of_a_plain_loop(name, layout):
    starts, ranks = zip(*on_ranks(compose(words(name, layout)), start_and_steps), strict=True)
    assert_same_steps(ranks, list(train_plainly(name, assemble(starts))))


def in_python(model):
    return {"styles": {"conv": "spatial"}}


def refusal(name, layout):
    config = compose(words(name, layout))
    with pytest.raises(RequestError) as error:
        preflight(config, resolve_topology(config.parallel))
    return str(error.value)


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        ("model.plan.styles={.:spatial}", "in the model (Classifier), flatten is not known to be exact"),
        (
            "model.plan.styles={extra:spatial} model.args.extra=softmax",
            "in extra (Softmax), softmax over the split dim",
        ),
        ("model.plan.styles={extra:spatial} model.args.extra=flip", "in extra (OnlyInValidation), flip is not known"),
        ("model.plan.styles={head:spatial}", "head has the style spatial, and is given no floats of shape"),
        ("model.plan.styles={body:replicated}", "give their module the style spatial"),
        ("pp=2", "pp cannot be combined with sep"),
        ("train.compile=true", "body.0 cannot be compiled"),
    ],
)
def test_refusals_come_before_launch(layout, said):
    assert said in refusal("classifier", f"sep=3 {layout}")


def test_without_the_plugin_sep_is_refused(monkeypatch):
    monkeypatch.delitem(installed_plugins(), "spatial")
    assert "sep cannot compute this model exactly" in refusal("unet", "sep=3")


def test_the_plan_counts_the_strips_and_the_halos(capsys):
    def plan(layout):
        size = "model.input_shape=[1,32,512] data.args={height:32,width:512}"
        assert main(["plan", "--json", *words("unet", f"{size} {layout}")]) == 0
        return json.loads(capsys.readouterr().out)

    whole, split = plan("sep=1"), plan("sep=4")
    assert 0.25 <= split["memory_bytes"]["activations"] / whole["memory_bytes"]["activations"] <= 0.35
    assert split["groups"]["sep"]["bytes_per_step"] > 0


def kept_bytes(trainer):
    """What autograd holds as the loss is computed, in storages that are no weights."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    trainer.job.task.batch = trainer.microbatches(trainer.dataset.take(0, BATCH))[0]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = trainer.job.task()
    weights = {weight.untyped_storage().data_ptr() for weight in trainer.job.model.parameters()}
    loss.backward()
    return sum(size for place, size in sizes.items() if place not in weights)


@pytest.mark.slow
def test_a_rank_of_four_keeps_at_most_035_of_the_activations():
    size = "model.input_shape=[1,16,510] data.args={height:16,width:510}"
    whole, split = (max(on_ranks(compose(words("unet", f"{size} sep={sep}")), kept_bytes)) for sep in (1, 4))
    assert 0.25 <= split / whole <= 0.35


@pytest.mark.slow
def test_verify_passes_it_and_its_step_in_bf16():
    assert_parity(*words("unet", "sep=3 train.precision=bf16"), plugin="spatial")


@pytest.mark.slow
def test_a_run_resumes_on_other_layouts_and_validates_alike(tmp_path):
    def run(folder, layout):
        more = f"data.validation_fraction=0.01 eval.every=1 run.dir={tmp_path / folder}"
        assert main(words("unet", f"{layout} {more}")) == 0
        return [step[key] for step in metrics(tmp_path / folder) for key in ("loss", "val_loss") if key in step]

    run("moved", "sep=3 train.steps=1")
    run("moved", "sharding=2 train.steps=2")
    moved = run("moved", "sep=2 train.steps=4")
    assert len(moved) >= 8 and moved == pytest.approx(run("plain", "train.steps=4"), rel=1e-4)


def outputs_of_extra(trainer):
    seen = []
    trainer.job.model.extra.register_forward_hook(lambda _, args, result: seen.append(result.detach().cpu().numpy()))
    trainer.train_step()
    return seen[0]


@pytest.mark.slow
def test_the_ranks_drop_the_same_elements_outside_the_split_module():
    first, second = on_ranks(compose(words("classifier", "sep=2 model.args.extra=dropout")), outputs_of_extra)
    assert 0.4 < (first == 0).mean() < 0.6 and (first == second).all()


def dropping():
    model = unet()
    model.down[0].append(nn.Dropout(0.2))
    model.down[1].insert(2, nn.Dropout(0.1, inplace=True))
    model.up[0].append(nn.Dropout2d(0.3))
    return model


@pytest.mark.slow
def test_dropout_on_strips_is_that_of_one_rank():
    def steps(layout):
        config = compose(words("unet", f"model._target_={__name__}.dropping train.dropout=exact {layout}"))
        return on_ranks(config, record_steps)

    (alone,) = steps("sep=1")
    expected = [Step(seen["loss"], seen["grad_norm"], assemble([grads]), assemble([new])) for seen, grads, new in alone]
    assert_same_steps(steps("sep=3 dp=2 train.recompute=true"), expected)


@pytest.mark.slow
def test_the_example_learns(monkeypatch, tmp_path):
    steps = launch(monkeypatch, "unet/unet.py", tmp_path)
    assert steps[-1]["loss"] < 0.5 * steps[0]["loss"]
