import re
import subprocess
import sys

import pytest

from launcher.cli.main import COMMANDS, main
from launcher.errors import RunError


def test_help_lists_commands_and_presets_and_imports_nothing_heavy():
    heavy = "{'torch', 'hydra', 'numpy'} & set(sys.modules)"
    script = f"import sys; from launcher.cli.main import main; sys.exit(main() or bool({heavy}))"
    out = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert all(word in out for word in (*COMMANDS, "smollm2_135m", "adamw, muon, sgd"))


def test_a_bad_request_exits_2_with_every_problem_and_no_traceback(capsys):
    assert main(["topology", "--json", "parallel.tp=2", "train.steps=0"]) == 2
    assert capsys.readouterr() == (
        "",
        "error: parallel.tp: no such key\n  fix: did you mean parallel.mp?\n"
        "error: train.steps: cannot be 0\n  fix: use a whole number, at least 1\n",
    )


def test_a_typo_does_not_hide_the_batch_or_a_missing_file(capsys, tmp_path, monkeypatch):
    def blamed(*overrides):
        assert main(["parallel.dp=3", *overrides]) == 2
        return re.findall(r"^error: (\S+):", capsys.readouterr().err, re.MULTILINE)

    monkeypatch.chdir(tmp_path)
    assert blamed("parallel.tp=2", "data.path=notes.txt") == ["parallel.tp", "train.global_batch", "data.path"]
    assert not list(tmp_path.iterdir())


def test_a_misspelt_command_is_not_taken_for_an_override(capsys):
    assert main(["topolgy"]) == 2
    assert "did you mean `launch topology`?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "said"), [(RunError("nan"), 1, "error: nan\n"), (KeyboardInterrupt(), 130, "")]
)
def test_other_endings_have_their_status(error, status, said, monkeypatch, capsys):
    def run(argv):
        raise error

    monkeypatch.setattr("launcher.cli.topology.run", run)
    assert main(["topology"]) == status
    assert capsys.readouterr().err == said
