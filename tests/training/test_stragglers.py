import json
import socket
import time

import pytest

import launcher
from launcher.cli.main import main
from launcher.training.stragglers import Stragglers


class SlowRank(launcher.Callback):
    def on_start(self, trainer):
        if trainer.groups.rank == 1:
            trainer.job.layers[0].register_forward_pre_hook(lambda *_: time.sleep(0.6))


def warnings_after(caplog, steps, peers="aaaa", tokens=(9, 9, 9, 9)):
    stragglers = Stragglers(peers, [f"rank {rank}" for rank in range(4)], ["n1", "n1", "n2", "n2"], warns=True)
    for seconds in steps:
        stragglers.observe(seconds, tokens)
    assert not stragglers.wants_next_step
    return [record.getMessage() for record in caplog.records]


def test_a_slow_host_is_named_once(caplog):
    (said,) = warnings_after(caplog, [[1, 1.1, 2, 2]] * 20)
    assert said.startswith("host n2 is slow: rank 2, rank 3 took 0.90 s longer")


@pytest.mark.parametrize(
    ("steps", "excuse"),
    [
        ([[1, 1, 1, 2], [1, 2, 1, 1]] * 10, {}),
        (([[1, 1, 1, 2]] * 5 + [[1, 1, 1, 1]]) * 3, {}),
        ([[1, 1, 2, 2]] * 20, {"peers": "aabb"}),
        ([[1, 1, 1, 2]] * 20, {"tokens": (9, 9, 9, 14)}),
        ([[0.001, 0.001, 0.001, 0.01]] * 20, {}),
    ],
)
def test_noise_and_unequal_work_are_not_blamed_on_a_host(steps, excuse, caplog):
    assert warnings_after(caplog, steps, **excuse) == []


def test_a_run_warns_of_its_slow_rank_and_records_no_more_steps(tmp_path, capfd):
    words = "cluster.device=cpu data.seq_len=16 parallel.dp=2 train.global_batch=2 train.steps=9"
    assert main([*words.split(), f"callbacks.slow._target_={__name__}.SlowRank", f"run.dir={tmp_path}"]) == 0
    assert f"warning: host {socket.gethostname()} is slow: rank 1 (dp=1) took" in capfd.readouterr().err
    assert [json.loads(line)["step"] for line in (tmp_path / "ranks.jsonl").read_text().splitlines()] == [3]
