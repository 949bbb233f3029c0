import subprocess
import sys

import pytest

import launcher


def test_importing_it_does_not_import_torch():
    check = "import sys, launcher; launcher.Config, launcher.Problem; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


def test_the_names_are_those_that_were_promised():
    promised = "Blueprint Callback Config Job Metrics Objective ParallelModel Plugin Problem Run Shard Trainer connect"
    assert sorted(launcher.__all__) == promised.split()
    assert [name for name in launcher.__all__ if not callable(getattr(launcher, name))] == []
    with pytest.raises(AttributeError):
        launcher.parallelise  # noqa: B018
