import json
import time

from launcher.run.progress import show_progress


def line(step, seconds):
    metrics = {"step": step, "loss": 1.0, "tokens": 7, "step_seconds": seconds, "peak_memory_bytes": 3 * 2**30}
    return json.dumps(metrics | {"tokens_per_second": 100 / seconds}) + "\n"


def test_a_restart_that_rewrites_the_file_shows_each_new_step_and_no_old_one(tmp_path, capsys):
    path = tmp_path / "metrics.jsonl"
    path.write_text(line(1, 1) + line(2, 1) + line(3, 1))
    with show_progress(tmp_path, steps=10):
        path.write_text(line(1, 1) + line(2, 60) + line(3, 2) + line(4, 2)[:20])
        time.sleep(0.5)
        with path.open("a") as file:
            file.write(line(4, 2)[20:])
    assert capsys.readouterr().out.splitlines() == [
        "step  2/10  loss 1.0000  2 tokens/s  3.0 GiB  0:08:00 left",
        "step  3/10  loss 1.0000  50 tokens/s  3.0 GiB  0:00:14 left",
        "step  4/10  loss 1.0000  50 tokens/s  3.0 GiB  0:00:12 left",
    ]
