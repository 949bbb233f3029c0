"""`model._target_`, its plan and its loss. The modules also show what the checks before launch can see."""

import sys

import pytest
import torch
from safetensors.torch import load_model

from launcher.cli.main import main
from launcher.config import compose
from launcher.errors import RequestError
from launcher.models.blueprint import Blueprint
from launcher.testing import assert_parity
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from tests.examples.commands import EXAMPLES, launch
from tests.parity.harness import expand, slow

HERE = "tests.models.own_models"
COMMON = f"model._target_={HERE}.LanguageModel data.seq_len=15 train.global_batch=4 cluster.device=cpu"
PLAN = f"model.plan._target_={HERE}.plan"
Z_LOSS = f"loss._target_={HERE}.z_loss loss.args.weight=0.1"
VISION = ["--config-dir", "conf", "model=vision", "cluster.device=cpu"]


def _blueprint(overrides=""):
    return Blueprint(compose(expand(f"{COMMON} {overrides}")).model)


def _split(blueprint):
    return {name.removeprefix("layers.0.") for name, cut in blueprint.plan.tensors.items() if "sections" in cut}


@pytest.mark.parametrize(
    "overrides",
    [
        f"{PLAN} {Z_LOSS} mp=3 sequence_parallel=true model.args.mlp=halves model.plan.outputs={{mlp:{HERE}.halved}}",
        "sharding=2 sharding_stage=2 model.args.quirk=routed data.seq_len=5",
        "dp=2 pp=2 schedule=interleaved model.args.quirk=routed model.args.layers=4 data.seq_len=31",
        "pp=2 model.args.quirk=skips",
        slow(f"{PLAN} mp=2 pp=2 model.args.mlp=pairs"),
        slow("cp=2 data.pack=true model.args.quirk=no_positions"),
        slow("pp=2 sharding=2 sharding_stage=3 model.args.quirk=reads_table"),
        "mp=2 model.args.mlp=residual",
        slow("mp=2 model.args.quirk=normalises"),
        slow(f"{PLAN} mp=2 model.lora.r=2"),
        slow("engine=deepspeed sharding=2 sharding_stage=3"),
    ],
)
def test_a_language_model_of_ones_own_matches_one_process(overrides):
    assert_parity(*expand(f"{COMMON} {overrides}"), steps=2)


@pytest.mark.parametrize(
    ("mlp", "sections"),
    [("plain", [(40, 1)]), ("halves", [(20, 1), (20, 1)]), ("pairs", [(20, 2)]), ("norm", []), ("bypass", [])],
)
def test_how_a_projection_is_fused_is_found_by_trying(mlp, sections):
    cut = _blueprint(f"model.args.mlp={mlp}").plan.tensors["layers.1.mlp.up.weight"]
    assert [(section["units"], section["width"]) for section in cut.get("sections", ())] == sections


@pytest.mark.parametrize("plan", ["", PLAN])
def test_attention_is_split_whether_or_not_the_plan_names_its_sizes(plan):
    assert {"attention.qkv.weight", "attention.temperature", "words.weight"} <= _split(_blueprint(plan))


def test_what_the_plan_keeps_whole_stays_whole():
    assert _split(_blueprint("model.plan.styles={attention:replicated,mlp:replicated,head:replicated}")) == set()


def test_a_table_that_the_model_reads_again_for_its_logits_stays_whole_on_every_stage():
    assert _blueprint("model.args.quirk=reads_table").plan.tensors["words.weight"] == {}


def test_the_vocabulary_stays_whole_if_the_model_goes_on_to_use_all_logits():
    assert "words.weight" not in _split(_blueprint("model.args.quirk=normalises"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.args.quirk=looks_ahead", "its logits depend on later tokens"),
        ("model.args.quirk=counts dp=2", "changes the buffer layers.0.calls"),
        ("model.args.quirk=sums_tokens mp=2 sequence_parallel=true", "need all tokens also outside attention"),
        ("model.args.quirk=routed engine=deepspeed dp=2", "not every sample uses all of layers.0.mlp.experts"),
        ("model.args.mlp=neighbours mp=3", "does not compute the same on 3 ranks"),
        ("model.args.mlp=norm mp=2 model.plan.styles={up:column}", "layers.0.mlp.up cannot be split as column"),
        ("cp=2", "numbers its positions in its own way"),
        ("model.args.quirk=sums_tokens sep=2", "mixes tokens outside its attention"),
        ("model.args.quirk=sums_tokens data.pack=true", "packed rows would see each other"),
        ("model.plan.styles={upp:column}", "the pattern 'upp' matches nothing\n  fix: did you mean 'up'?"),
        ("model.plan.styles={up:colwise}", "there is no style 'colwise'"),
        ("model.plan.styles={norm:row}", "a LayerNorm cannot have the style row"),
        ("model.plan.layers=blocks", "model.plan.layers: the pattern 'blocks' matches nothing"),
        ("model.plan.units=[head]", "head cannot be gathered on its own"),
        ("model.args.depth=3", "unexpected keyword argument 'depth'"),
        ("model._target_=builtins.dict", "gives a dict"),
        ("model.input_shape=[4]", "does not run on floats of shape [1, 4]"),
        ("loss._target_=torch.nn.CrossEntropyLoss", "loss.args.reduction=sum"),
    ],
)
def test_what_would_train_wrongly_is_refused_before_launch(overrides, message):
    config = compose(expand(f"{COMMON} {overrides}"))
    with pytest.raises(RequestError) as error:
        preflight(config, resolve_topology(config.parallel))
    assert message in str(error.value)


def test_the_vision_example_learns_what_one_process_does_and_exports_a_state_dict(monkeypatch, tmp_path):
    split = launch(monkeypatch, "own_model/vision.py", tmp_path / "split")
    alone = launch(monkeypatch, "own_model/vision.py", tmp_path / "alone", "parallel.mp=1", "parallel.pp=1")
    assert [step["loss"] for step in split] == pytest.approx([step["loss"] for step in alone], rel=1e-3)

    assert main(["export", str(tmp_path / "split"), str(tmp_path / "export")]) == 0
    vision = sys.modules["vision"]
    model = vision.VisionTransformer(width=30, heads=3, depth=3)
    load_model(model, tmp_path / "export" / "model.safetensors")
    images, classes = zip(*(vision.Stripes()[index] for index in range(30)), strict=True)
    assert (model(torch.stack(images)).argmax(dim=1) == torch.tensor(classes)).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mp=2 pp=2", "sharding=2 sharding_stage=3 pp=2", "engine=deepspeed dp=2"])
def test_the_vision_example_verifies(layout, monkeypatch):
    monkeypatch.chdir(EXAMPLES / "own_model")
    assert main(["verify", *VISION, *expand(layout)]) == 0


@pytest.mark.parametrize("key", ["inputs", "outputs"])
@pytest.mark.parametrize("module", ["layers.1.mlp.up", "layers.1.mlp.down"])
def test_a_block_with_a_hook_inside_stays_whole(key, module):
    """The hook would see a slice, or one rank's term of a sum. Its twin in another layer is still split."""
    config = compose(expand(COMMON)).model
    setattr(config.plan, key, {module: "torch.tanh"})
    cuts = {name for name, cut in Blueprint(config).plan.tensors.items() if "sections" in cut}
    assert "layers.0.mlp.up.weight" in cuts and "layers.1.mlp.up.weight" not in cuts


def test_a_head_with_a_hook_stays_whole():
    config = compose([]).model
    config.plan.outputs = {"lm_head": "torch.tanh"}
    assert not Blueprint(config).plan.splits_vocabulary


class Linears(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.layers, self.between = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2)), between

    def forward(self, hidden):
        return self.layers[1](getattr(self.layers[0](hidden), self.between)())


@pytest.mark.parametrize(("between", "refused"), [("contiguous", False), ("relu", True), ("relu_", True)])
def test_bare_linear_layers_make_stages_unless_something_runs_between(between, refused):
    words = [f"model._target_={__name__}.Linears", f"model.args.between={between}", "model.input_shape=[4]"]
    cause = Blueprint(compose(words).model).parts.not_a_chain
    assert cause == ("the model changes the hidden state ahead of layers.1" if refused else None)


def test_a_parameter_that_two_modules_are_given_stays_one():
    blueprint = _blueprint(f"model._target_={HERE}.Framed model.args.quirk=one_parameter")
    assert blueprint.aliases == {"last.weight": "stem.weight"}
