"""Start runs, find their ranks, and hold their results against the plain loop."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch

from launcher import Callback
from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from tests.parity.harness import SEQ_LEN, assert_close, model_folder, rows_file
from tests.parity.models import VOCAB
from tests.parity.reference import train_plainly, uneven_rows

BATCH, LR, MOST_STEPS = 4, 0.05, 120
LAUNCH = [sys.executable, "-m", "launcher"]
UNHURRIED = f"callbacks.unhurried._target_={__name__}.Unhurried"
_meddler = threading.local()


class Unhurried(Callback):
    """Keeps a short run from ending before a test has done something to it."""

    def on_step(self, trainer, metrics):
        time.sleep(0.05)


def overrides(steps, *more):
    """A run that `assert_matches_one_process` knows. Momentum makes lost optimizer state show."""
    return [
        *f"model=hf model.path={model_folder('llama')} data=tokens data.path={rows_file(BATCH * MOST_STEPS)}".split(),
        *f"data.seq_len={SEQ_LEN} data.shuffle=false train.global_batch={BATCH} train.steps={steps}".split(),
        *f"optim=sgd optim.lr={LR} optim.momentum=0.5 train.clip_norm=1 cluster.device=cpu".split(),
        *map(str, more),
    ]


@cache
def one_process(steps, lr):
    rows = uneven_rows(BATCH * MOST_STEPS, SEQ_LEN, VOCAB)
    batches = [rows[n * BATCH : (n + 1) * BATCH] for n in range(steps)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other make this crawl.
    try:
        return train_plainly(model_folder("llama"), batches, lambda weights: torch.optim.SGD(weights, lr, 0.5), 1.0)
    finally:
        torch.set_num_threads(threads)


def assert_matches_one_process(run, steps, lr=LR):
    expected = one_process(steps, lr)
    assert [line["step"] for line in metrics(run)] == list(range(1, steps + 1))
    assert [line["loss"] for line in metrics(run)] == pytest.approx([step.loss for step in expected], rel=1e-4)
    checkpoint = open_checkpoint(run)
    assert checkpoint.step == steps
    weights = {name: torch.tensor(tensor.read().view("float32")) for name, tensor in checkpoint.weights.items()}
    assert_close(weights, expected[-1].weights, "the saved value")


def metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines(True) if line[-1] == "\n"] if path.exists() else []


def status(run):
    return json.loads((run / "status.json").read_text())


def until(condition, what, seconds=200):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        assert not getattr(_meddler, "too_late", bool)(), f"the launch ended before {what}"
        time.sleep(0.03)
    return found


def until_step(run, step):
    until(lambda: len(metrics(run)) >= step, f"step {step}")


def ranks_of(run):
    """The living ranks of a run by number, known by the log that they write to."""
    found = {}
    for process in psutil.process_iter():
        with suppress(OSError):
            log = Path(f"/proc/{process.pid}/fd/1").readlink()
            if log.parent == run / "logs" and log.stem.startswith("rank_"):
                found[int(log.stem.removeprefix("rank_"))] = process
    return found


@contextmanager
def paused(run):
    """Hold a run at its step, so that it cannot finish while something slow is done to it."""
    rank = ranks_of(run)[0]
    rank.suspend()
    try:
        yield rank.resume
    finally:
        with suppress(psutil.NoSuchProcess):
            rank.resume()


def launch_while(meddle, argv):
    """`launch` in this process, on the warm forkserver, while `meddle` runs in a thread."""

    def meddle_or_stop():
        _meddler.too_late = lambda: not running
        try:
            meddle()
        except BaseException:
            if running:
                signal.raise_signal(signal.SIGINT)
            raise

    running = True
    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(meddle_or_stop)
        try:
            code = main(argv)
        finally:
            running = False
        meddling.result()
    return code


class Commands:
    """Real commands, whose descendants are known by a mark in their environment."""

    def __init__(self, folder):
        self.folder = folder
        self._count = 0

    def start(self, *command):
        self._count += 1
        output = self.folder / f"output_{self._count}.txt"
        with output.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={**os.environ, "LAUNCHER_TEST_MARK": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        process.said = output.read_text
        return process

    def survivors(self):
        marked = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LAUNCHER_TEST_MARK") == str(self.folder):
                    marked.append(process)
        return marked
