"""A plugin from outside that cuts a tensor."""

import json
import sys

import pytest

from launcher.cli.main import main
from launcher.plugin import installed_plugins
from launcher.testing import assert_parity
from tests.checkpoint.helpers import assert_equal, manifest, tensors_of
from tests.examples.commands import install
from tests.jobs.runs import metrics

TABLE, POSITIONS, WIDTH = "transformer.wpe.weight", 512, 16
PLUGIN = "plugins.split_table.module=transformer.wpe"
SIZES = f"n_embd={WIDTH} n_head=2 n_layer=2 n_positions={POSITIONS} vocab_size=256"
NO_DROPOUT = "attn_pdrop=0.0 resid_pdrop=0.0 embd_pdrop=0.0"
MODEL = [
    *("model=gpt2", "model.pretrained=false", "model.tokenizer=bytes", "data.seq_len=20", "cluster.device=cpu"),
    *(f"model.config.{value}" for value in f"{SIZES} {NO_DROPOUT}".split()),
]


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(install("split_table", tmp_path_factory.mktemp("plugin")))
        installed_plugins.cache_clear()
        yield
    installed_plugins.cache_clear()
    sys.modules.pop("split_table", None)


def test_it_verifies_beside_the_built_in_plugins():
    assert_parity(*MODEL, PLUGIN, "parallel.mp=2", "parallel.pp=2", plugin="split_table", steps=1)


def test_the_plan_counts_its_cut_and_its_collective(capsys):
    def plan(*more):
        assert main(["plan", "--json", *MODEL, "parallel.mp=2", "train.global_batch=1", *more]) == 0
        return json.loads(capsys.readouterr().out)

    whole, split = plan(), plan(PLUGIN)
    assert whole["memory_bytes"]["parameters"] - split["memory_bytes"]["parameters"] == 4 * POSITIONS * WIDTH / 2
    assert split["groups"]["mp"]["bytes_per_step"] - whole["groups"]["mp"]["bytes_per_step"] == 4 * 20 * WIDTH / 2


def test_it_trains_reshards_and_goes_on_without_it(tmp_path):
    def train(folder, *more):
        assert main([*MODEL, "train.global_batch=2", f"run.dir={tmp_path / folder}", *more]) == 0
        return [step["loss"] for step in metrics(tmp_path / folder)]

    expected = train("alone", "train.steps=2")
    train("run", "train.steps=1", PLUGIN, "parallel.mp=2")
    assert main(["reshard", str(tmp_path / "run"), str(tmp_path / "cut"), PLUGIN, "parallel.mp=2"]) == 0
    assert_equal(tensors_of(tmp_path / "cut"), tensors_of(tmp_path / "run/checkpoints/step_1"))
    table = next(entry for entry in manifest(tmp_path / "cut")["tensors"] if entry["name"] == TABLE)
    halves = [(chunk["file"], chunk["offset"], chunk["size"]) for chunk in table["chunks"]]
    assert halves == [(f"rank_{n}.safetensors", [0, n * WIDTH // 2], [POSITIONS, WIDTH // 2]) for n in (0, 1)]
    assert train("on", "train.steps=2", f"checkpoint.resume={tmp_path / 'cut'}") == pytest.approx(
        expected[1:], rel=1e-5
    )


def test_a_tensor_that_mp_splits_too_is_refused(capsys):
    assert main(["plan", *MODEL, "parallel.mp=2", "plugins.split_table.module=transformer.wte"]) == 2
    assert "both mp and an earlier plugin split transformer.wte.weight" in capsys.readouterr().err
