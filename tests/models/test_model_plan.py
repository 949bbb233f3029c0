"""The plan of a model: what it says, that it is found only once, and that the user can overrule it."""

import json
import os
import re
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.models import blueprint as blueprints
from launcher.models.analysis.text import describe_model_plan
from launcher.models.blueprint import Blueprint
from launcher.shards.model_plan import ModelPlan
from launcher.testing import assert_parity
from scripts.tiny_models import tiny_values
from tests.models.test_families import NAMED
from tests.models.test_own_model import COMMON
from tests.parity.current import CURRENT
from tests.parity.harness import expand, model_folder, slow

GOLDEN = Path(__file__).parents[1] / "data_files" / "plans"


@pytest.mark.parametrize("family", [*NAMED, *(slow(name) for name in CURRENT if name not in NAMED)])
def test_the_named_families_keep_their_cuts(family):
    """After a change that is meant, write the files anew with LAUNCHER_TEST_REWRITE=1, and read the difference."""
    if family in CURRENT:
        plan = Blueprint(ModelConfig(path=str(model_folder(family)))).plan
    else:
        plan = Blueprint(ModelConfig(type=family, config=tiny_values(family))).plan
    # What an exception says differs between versions of torch.
    text = "".join(re.sub(r"(?<=Error): .*", "", line) + "\n" for line in describe_model_plan(plan).splitlines())
    if os.environ.get("LAUNCHER_TEST_REWRITE"):
        (GOLDEN / f"{family}.txt").write_text(text)
    assert text == (GOLDEN / f"{family}.txt").read_text()
    assert ModelPlan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def test_it_says_why_a_block_stays_whole_with_the_exception(capsys):
    model = ["model=hf", "model.type=mpt", "model.config.n_layers=4", "model.config.d_model=64"]
    assert main(["plan", "--cuts", *model]) == 0
    whole = capsys.readouterr().out.partition("Whole on every")[2]
    assert "transformer.blocks.{0-3}.attn.Wqkv.weight: in transformer.blocks.*.attn, on a rank's slices" in whole
    assert "raises RuntimeError: The size of tensor a" in whole and ".ffn." not in whole


def test_with_a_plan_nothing_is_searched(monkeypatch):
    config = compose([]).model
    plan = Blueprint(config).plan
    monkeypatch.delattr(blueprints.Splits, "__init__")
    assert Blueprint(config, plan=plan).plan is plan


def test_a_plan_is_not_used_for_a_model_whose_code_has_changed_since():
    plan = Blueprint(compose(expand(COMMON)).model).plan
    changed = Blueprint(compose(expand(f"{COMMON} model.args.mlp=norm")).model, plan=plan)
    assert changed.shapes == plan.shapes and "sections" in plan.tensors["layers.0.mlp.up.weight"]
    assert "layers.0.mlp.up.weight" in changed.plan.whole


class CountsSearches:
    """As `model.plan._target_`, it runs wherever a blueprint is made, and makes any search there leave a mark."""

    def __new__(cls, model):
        search = blueprints.Splits.__init__

        def marking(*args):
            blueprints.Splits.__init__ = search
            Path(os.environ["SEARCHES"], str(os.getpid())).touch()
            search(*args)

        blueprints.Splits.__init__ = marking
        return {}


def test_a_launch_searches_once_and_freezes_the_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCHES", str(tmp_path))
    words = [f"model.plan._target_={__name__}.CountsSearches", "parallel.mp=2", "train.steps=1", "data.seq_len=8"]
    assert main([*words, "cluster.device=cpu", f"run.dir={tmp_path / 'run'}"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", str(os.getpid())}
    frozen = ModelPlan.from_json(json.loads((tmp_path / "run/model_plan.json").read_text()))
    assert frozen == Blueprint(compose([]).model).plan


def test_styles_overrule_a_probe_that_is_mistaken_and_verify_passes(caplog):
    words = expand(f"{COMMON} model.args.mlp=reads_size mp=2")
    assert "layers.0.mlp.up.weight" in Blueprint(compose(words).model).plan.whole
    words.append("model.plan.styles={up:column,down:row}")
    assert "sections" in Blueprint(compose(words).model).plan.tensors["layers.0.mlp.up.weight"]
    assert_parity(*words, steps=1)
    assert "overrules the probes, which would leave layers.1.mlp whole" in caplog.text


def test_verify_names_a_block_that_styles_have_split_wrongly():
    with pytest.raises(AssertionError, match=r"layers\.0\.mlp"):
        assert_parity(*expand(f"{COMMON} model.args.mlp=norm mp=2 model.plan.styles={{up:column,down:row}}"))
