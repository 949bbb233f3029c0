"""The user's own code, by the dotted name in a `_target_` key."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import Problem, RequestError


def find_target(key: str, name: str) -> Any:
    # Unlike `python script.py`, an installed command does not look for modules in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with blaming(key, "write module.Name, with the module in the current folder or on PYTHONPATH"):
        return pkgutil.resolve_name(name)


@contextmanager
def blaming(key: str, fix: str) -> Iterator[None]:
    """Turn what the user's code raises into a problem with `key`."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(Problem(key, f"{type(error).__name__}: {error}", fix)) from error
