"""A real run's measurements, and its page in a real browser."""

import gzip
import json
import os
import re
import shutil
import subprocess

import pytest

from launcher.cli.main import main
from launcher.reporting.charts import thinned
from launcher.reporting.page import _plans
from launcher.reporting.runs import read_runs
from launcher.run.history import set_aside_after
from launcher.training.breakdown import PARTS

MARKUP = '<b>bold</b></script><img src=x onerror="document.title=1">&amp;'
CHROMIUM = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
CHROMIUM += " --disable-component-update --disable-sync --dump-dom"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three steps on a pipeline, and one more in one process."""
    folder = tmp_path_factory.mktemp("report") / "run"
    words = f"run.dir={folder} cluster.device=cpu data.seq_len=32 train.global_batch=4 hardware.fp32_tflops=0.1".split()
    assert main([*words, "train.steps=1"]) == 0
    assert main([*words, "train.steps=4", "parallel.pp=2", "profile.steps=[2]"]) == 0
    return folder


@pytest.fixture
def browse(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        (pytest.fail if os.environ.get("LAUNCHER_TEST_BROWSER") == "required" else pytest.skip)("needs Chromium")

    def drawn(page):
        """The page's body after its scripts have run, without the data that they drew from."""
        flags = [*CHROMIUM.split(), f"--user-data-dir={tmp_path / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        dom = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=200, check=True)
        return re.sub(r'data-(figure|unformatted)="[^"]*"', "", dom.stdout.rpartition("<body>")[2])

    return drawn


def test_a_measured_step_has_each_ranks_time_and_traffic(run):
    metrics, measured = lines(run / "metrics.jsonl")[-1], lines(run / "ranks.jsonl")[-1]
    assert metrics["step"] == measured["step"] == 4
    for rank in measured["ranks"]:
        assert rank["sent_bytes"]["pp"] == 4 * 32 * 64 * 4
        assert min(rank["data_seconds"], rank["compute_seconds"], rank["bubble_seconds"]) > 0
    assert sum(measured["ranks"][0][part] for part in PARTS) == pytest.approx(metrics["step_seconds"])
    assert metrics["bubble_seconds"] == pytest.approx(sum(rank["bubble_seconds"] for rank in measured["ranks"]) / 2)
    assert "bubble_seconds" not in lines(run / "metrics.jsonl")[-2]


def test_mfu_is_the_models_flops_over_the_peak(run):
    metrics, cores = lines(run / "metrics.jsonl")[0], len(os.sched_getaffinity(0))
    # The last token of a row predicts nothing, so the head does not run on it.
    per_token = 6 * (4 * 64 * (2 * 64 + 2 * 32 + 3 * 176) + 64 * 256 * 31 / 32) + 12 * 4 * 64 * 32
    assert metrics["mfu"] == pytest.approx(per_token * 4 * 32 / metrics["step_seconds"] / (0.1e12 * cores))


def test_profiled_steps_have_a_trace_for_each_rank(run):
    traces = sorted((run / "profiles").glob("*/*"))
    assert [str(path.relative_to(run / "profiles")) for path in traces] == [f"step_2/rank_{n}.json.gz" for n in (0, 1)]
    assert any(
        event.get("name") == "aten::mm" for event in json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"]
    )


def test_a_runs_page_draws_everything(run, browse):
    assert main(["report", str(run)]) == 0
    body = browse(run / "report.html")
    assert body.count("js-plotly-plot") == 5 and body.count('class="trace scatter') == 3
    for text in ("plan, stage 1", "rank 1 (pp=1)", ">bubble<", "<td>one process</td>", "<td>pp=2</td>", "32.0 KiB"):
        assert text in body
    assert body.count('class="shape-group"') == 3  # The restart, in each curve.


def test_a_sweeps_text_stays_text(run, browse, tmp_path):
    sweep = tmp_path / "sweep"
    rows = [
        {"overrides": {"data.path": f"{n}{MARKUP}"}, "run_dir": f"/moved/{n}", "status": "done", "error": None}
        for n in (0, 1)
    ]
    for number in "01":
        copy_of(run, sweep / number)
    with (sweep / "1/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": null}\n{"step": 6, "lo')
    rows.append({"overrides": {"data.path": "x"}, "run_dir": None, "status": "skipped", "error": MARKUP})
    (sweep / "sweep.json").write_text(json.dumps(rows))
    assert main(["report", str(sweep)]) == 0
    body = browse(sweep / "report.html")
    shown = MARKUP.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert "<img" not in body and "<b>bold" not in body
    assert f"<td>{shown}</td>" in body
    assert body.count(f"data.path=1{shown}</text>") == 4  # Three legends and one axis.


@pytest.mark.parametrize(
    ("old", "new", "planned"), [("script: null", "script: loop.py", False), ("  pp: 2", "  pp: 4", True)]
)
def test_the_plan_is_only_for_what_ran(old, new, planned, run, tmp_path):
    copy = copy_of(run, tmp_path / "run")
    text = (copy / "config.yaml").read_text()
    assert old in text
    (copy / "config.yaml").write_text(text.replace(old, new))
    body = page_of(copy)
    assert ("plan, stage 1" in body, "<dd>tiny</dd>" in body, "plan, stage 2" in body) == (planned, planned, False)


def copy_of(run, folder):
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints", "profiles"))


def page_of(folder):
    assert main(["report", str(folder)]) == 0
    return (folder / "report.html").read_text().rpartition("<body>")[2]


def test_each_point_is_planned_with_its_own_optimizer(run, tmp_path):
    for name in ("adamw", "sgd"):
        config = copy_of(run, tmp_path / name) / "config.yaml"
        config.write_text(config.read_text().replace("name: adamw", f"name: {name}"))
    together = [plan["memory_bytes"] for plan in _plans(read_runs(tmp_path)[0])]
    alone = [_plans(read_runs(tmp_path / name)[0])[0]["memory_bytes"] for name in ("adamw", "sgd")]
    assert together == alone and alone[0]["optimizer"] > alone[1]["optimizer"]


@pytest.mark.parametrize(("step", "names_starts"), [(4, True), (1, True), (4, False)])
def test_a_start_that_took_no_step_shows_nothing_of_the_one_before(step, names_starts, run, tmp_path):
    copy, cards = copy_of(run, tmp_path / "run"), ("time goes", "Traffic of the mean rank", "Memory against the plan")
    if not names_starts:
        (copy / "ranks.jsonl").write_text(re.sub(r'"start": [\d.]+, ', "", (copy / "ranks.jsonl").read_text()))
    assert all(map(page_of(copy).__contains__, cards))
    last = lines(copy / "starts.jsonl")[-1]
    with (copy / "starts.jsonl").open("a") as file:
        degrees = last["degrees"] | {"pp": 1, "dp": 2}
        file.write(json.dumps(last | {"time": last["time"] + 9, "step": step, "degrees": degrees}) + "\n")
    set_aside_after(copy, step)
    assert not any(map(page_of(copy).__contains__, cards))


def test_a_loss_that_ended_as_nan_is_not_shown_as_an_earlier_one(run, tmp_path):
    with (copy_of(run, tmp_path / "run") / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": null}\n')
    assert "<dd>not finite</dd>" in page_of(tmp_path / "run")


def test_points_are_found_in_nested_folders_and_without_steps(run, tmp_path):
    copy_of(run, tmp_path / "1" / "2")
    (tmp_path / "2").mkdir()
    (tmp_path / "2" / "status.json").write_text('{"state": "failed"}')
    assert [one.status for one in read_runs(tmp_path)[0]] == ["failed"]
    row = {"overrides": {}, "run_dir": "/moved/1/2", "status": "done", "error": None}
    (tmp_path / "sweep.json").write_text(json.dumps([row]))
    assert [len(one.metrics) for one in read_runs(tmp_path)[0]] == [4]


def test_a_run_without_steps_or_a_config_still_has_a_page(tmp_path):
    (tmp_path / "status.json").write_text('{"state": "failed", "error": "out of memory"}')
    assert main(["report", str(tmp_path)]) == 0
    assert "out of memory" in (tmp_path / "report.html").read_text().rpartition("<body>")[2]


def test_wrong_requests(run, tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "neither metrics.jsonl nor sweep.json" in capsys.readouterr().err
    assert main(["report", str(run), "-o", str(run / "metrics.jsonl")]) == 2
    assert len(lines(run / "metrics.jsonl")) == 4


def test_thinning_a_long_run_keeps_its_spikes():
    values = [1.0] * 100_000
    values[54_321] = 9.0
    steps, kept = thinned(list(range(100_000)), values)
    assert len(steps) <= 4000 and kept[steps.index(54_321)] == 9.0
