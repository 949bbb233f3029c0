import pytest
import torch

import launcher
from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from launcher.config import compose
from launcher.training.custom_callbacks import callback_problems
from tests.jobs.runs import metrics


class StopOneRank(launcher.Callback):
    def on_step(self, trainer, metrics):
        metrics["twice"] = torch.tensor(2 * trainer.step)
        trainer.stopping = trainer.groups.rank == 1 and trainer.step == 2


def test_one_rank_stops_all_and_a_tensor_is_a_metric(tmp_path):
    own = f"callbacks.mine._target_={__name__}.StopOneRank"
    assert main([own, "parallel.dp=2", "train.global_batch=2", "cluster.device=cpu", f"run.dir={tmp_path}"]) == 0
    assert [step["twice"] for step in metrics(tmp_path)] == [2, 4]
    assert open_checkpoint(tmp_path).step == 2


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["callbacks.a=x.Y"], "write callbacks.a._target_="),
        (["callbacks.a._target_=nowhere.Y"], "No module named 'nowhere'"),
        (["callbacks.a._target_=builtins.dict"], "derive it from launcher.Callback"),
        ([f"callbacks.a._target_={__name__}.StopOneRank", "callbacks.a.at=3"], "takes no arguments"),
    ],
)
def test_refusals(overrides, expected):
    (problem,) = callback_problems(compose(overrides))
    assert expected in str(problem)


def test_null_switches_off_one_from_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\ncallbacks:\n  a: {_target_: nowhere.Y}\n")
    flags = [f"--config-dir={tmp_path}", "--config-name=mine"]
    assert [len(list(callback_problems(compose(flags + more)))) for more in ([], ["callbacks.a=null"])] == [1, 0]
