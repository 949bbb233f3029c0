"""Commands run as `nobody`, from whom a site hides what it does not hide from root."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import launcher

ACCOUNT = pwd.getpwnam("nobody")
ROOT = Path(launcher.__file__).parents[1]


class PlainUser:
    def __init__(self, home):
        self.home = home
        self._count = 0
        # Root's checkout and interpreter may be closed to others, so the user has a copy of one and a choice of two.
        code = home / "code"
        for name in ("launcher", "plugins", "conf"):
            shutil.copytree(ROOT / name, code / ("launcher" if name == "launcher" else f"launcher/{name}"))
        shutil.copy(ROOT / "pyproject.toml", code)
        libraries = [path for path in sys.path if path.endswith("site-packages")]
        self.variables = {"HOME": str(home), "PYTHONPATH": os.pathsep.join([str(code), *libraries])}
        self.variables |= {"LAUNCHER_DATA_CACHE": str(home / "cache"), "USER": "nobody", "LOGNAME": "nobody"}
        versioned = f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}"
        self.python = next((one for one in (sys.executable, versioned) if self._can_run(one)), None)
        if self.python is None:
            pytest.skip("`nobody` can run no Python that has this one's packages")

    def _can_run(self, python):
        try:
            return self.start(python, "-c", "import hydra").wait(60) == 0
        except OSError:
            return False

    def start(self, *command, **variables):
        self._count += 1
        output = self.home / f"output_{self._count}.txt"
        kept = {name: os.environ[name] for name in ("SLURM_CONF", "OMP_NUM_THREADS")}
        with output.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.home,
                env={"PATH": "/usr/bin:/bin", **kept, **self.variables, **variables},
                user=ACCOUNT.pw_uid,
                group=ACCOUNT.pw_gid,
                extra_groups=[],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        process.said = output.read_text
        return process

    def run(self, *command, status=0, **variables):
        process = self.start(*command, **variables)
        assert process.wait(500) == status, process.said()
        return process.said()

    def launch(self, *words):
        """The command line. The model and the data that it names are copied to where this user can read them."""
        return [self.python, "-m", "launcher", *map(self._readable, words)]

    def _readable(self, word):
        key, _, path = str(word).partition("=")
        if key not in ("model.path", "data.path"):
            return word
        copy = self.home / Path(path).name
        if not copy.exists():
            (shutil.copytree if Path(path).is_dir() else shutil.copy)(path, copy)
            for one in (copy, *copy.rglob("*")):
                os.chown(one, ACCOUNT.pw_uid, ACCOUNT.pw_gid)
        return f"{key}={copy}"


@contextmanager
def plain_user():
    with tempfile.TemporaryDirectory(prefix="user-") as home:
        os.chown(home, ACCOUNT.pw_uid, ACCOUNT.pw_gid)
        yield PlainUser(Path(home))
