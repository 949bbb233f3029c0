"""Run a test's function as the script of a launch."""

import inspect
import pickle
import textwrap

from launcher.cli.main import main


def script_for(folder, function):
    """A file that calls `function`, and keeps what it returns on each rank."""
    path = folder / "script.py"
    path.write_text(
        textwrap.dedent(f"""
        import os, pathlib, pickle, sys
        sys.path.append({str(inspect.getfile(script_for)).rpartition("/tests/")[0]!r})
        from {function.__module__} import {function.__name__}
        result = {function.__name__}()
        pathlib.Path(__file__).with_name(f"result_{{os.environ['RANK']}}").write_bytes(pickle.dumps(result))
        """)
    )
    return f"script={path}"


def launch(folder, function, *overrides):
    run = ["cluster.device=cpu", "cluster.max_restarts=0", f"run.dir={folder / 'run'}"]
    return main([script_for(folder, function), *run, *overrides])


def results(folder):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("result_*"))]
