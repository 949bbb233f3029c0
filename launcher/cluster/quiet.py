"""Import torch into an agent's process."""

import os
from importlib import import_module


def import_torch_quietly() -> None:
    """torch's store prints a C++ stack for every call that fails, and an agent reports those in its own words.

    The level is read at import. It is not left in the environment, since ranks should keep their warnings.
    """
    chosen = "TORCH_CPP_LOG_LEVEL" in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        import_module("torch")
    finally:
        if not chosen:
            del os.environ["TORCH_CPP_LOG_LEVEL"]
