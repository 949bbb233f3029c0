"""docs/tutorial.md, through the installed commands, with the real model."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.examples.commands import EXAMPLES
from tests.jobs.conftest import commands  # noqa: F401
from tests.jobs.runs import metrics, until

PAGE = (EXAMPLES.parent / "docs/tutorial.md").read_text()
SECONDS = 1500


@pytest.mark.slow
@pytest.mark.timeout(2 * SECONDS)
def test_the_model_answers_what_it_was_taught(tmp_path, commands):  # noqa: F811
    def start(block):
        program, *words = shlex.split(block.replace("\\\n", " "))
        on_cpu = ["cluster.device=cpu"] * ("run.dir" in block)
        return commands.start(Path(sys.executable).with_name(program), *words, *on_cpu)

    def finish(process, status=0):
        assert process.wait(SECONDS) == status, process.said()
        return process.said()

    (tmp_path / "examples").symlink_to(EXAMPLES)
    train, resume, export, ask = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    run = tmp_path / "outputs/larkspur"

    first = start(train)
    until(lambda: len(metrics(run)) >= 3 or first.poll() is not None, "step 3", SECONDS)
    assert first.poll() is None, first.said()
    os.killpg(first.pid, signal.SIGINT)
    said, stopped_at = finish(first, 130), len(metrics(run))
    assert f"with step {stopped_at} saved" in said
    assert stopped_at < 10
    assert f"resuming after step {stopped_at}" in finish(start(resume))
    assert [step["step"] for step in metrics(run)] == list(range(1, 17))
    finish(start(export))

    chats = [json.loads(line)["messages"] for line in (EXAMPLES / "tutorial/chats.jsonl").read_text().splitlines()]
    taught = "".join(f"{question['content']} -> {answer['content']}\n" for question, answer in chats)
    assert taught in finish(start(ask))
    assert taught in PAGE
