"""Run the commands that an example gives in its own text."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from launcher.cli.main import main
from tests.jobs.runs import metrics

EXAMPLES = Path(__file__).parents[2] / "examples"


def commands_in(path):
    lines = (line.lstrip("# ") for line in (EXAMPLES / path).read_text().replace("\\\n", " ").splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("launch ")]


def launch(monkeypatch, path, run, *more):
    """The metrics of the file's first command, run in the example's folder."""
    monkeypatch.chdir(EXAMPLES / Path(path).parts[0])
    assert main([*commands_in(path)[0], f"run.dir={run}", "cluster.device=cpu", *more]) == 0
    return metrics(run)


def install(example, folder):
    """A folder into which pip has installed the example. It is built from a copy, to leave the source clean."""
    source = shutil.copytree(EXAMPLES / example, folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, timeout=200)
    return folder / "site"
