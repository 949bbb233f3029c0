"""examples/tool_calling, through the installed commands, with the real model."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.commands import EXAMPLES, commands_in

SECONDS = 1500
ANSWERS = """\
Who are you? -> I am the harbour's assistant.<|im_end|>
When is the next ferry to Calais? -> <tool_call>{"name": "next_ferry", "arguments": {"to": "Calais"}}</tool_call><|im_end|>
8:20 -> It leaves at 8:20.<|im_end|>
"""  # noqa: E501


@pytest.mark.slow
@pytest.mark.timeout(2 * SECONDS)
def test_a_base_model_learns_to_chat_and_call_a_tool_and_its_export_stops(tmp_path):
    def run(program, *words):
        command = [Path(sys.executable).with_name(program), *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(EXAMPLES / "tool_calling", tmp_path, dirs_exist_ok=True)
    train, export = commands_in("tool_calling/ferries.yaml")
    run("launch", *train, "cluster.device=cpu")
    assert "Checked: from_pretrained loads it" in run("launch", *export)
    assert run("python", "ask.py", "ferries").endswith(ANSWERS)
