"""The standard library's private names. Tried on Python 3.11, 3.12 and 3.13."""

import pickle
from multiprocessing import forkserver

# Unlike the public one, which is written in C, it has a table of opcodes that a subclass can change.
PythonUnpickler = pickle._Unpickler


def forkserver_pid() -> int | None:
    return forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
