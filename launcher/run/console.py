"""What the launcher says on standard error."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.config import Config
from launcher.errors import Stopped
from launcher.run.folder import folder_of
from launcher.run.history import last_metrics
from launcher.run.status import read_status

_log = logging.getLogger(__name__)
_CHATTY = ("launcher", "hydra_plugins")


class _Console(logging.Handler):
    """Says each warning once, though the checks, rank 0 and every restart may all give it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            if message in self._warned:
                return
            self._warned.add(message)
            message = f"warning: {message}"
        elif record.name.partition(".")[0] not in _CHATTY:
            return
        with suppress(OSError):  # `sys.stderr` is looked up now, since the live display replaces it.
            print(f"{message}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def log_to_console() -> Iterator[None]:
    handler = _Console()
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY)}
    for logger in levels:
        logger.setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        for logger, level in levels.items():
            logger.setLevel(level)


def say_stopped(stopped: Stopped, config: Config) -> None:
    by = f"stopped by {signal.Signals(stopped.number).name}"
    if not config.checkpoint.enabled:
        _log.info("%s without saving", by)
    elif stopped.saved:
        _log.info("%s, with step %d saved", by, last_metrics(folder_of(config)).get("step", 0))
    else:
        _log.info("%s without saving; earlier checkpoints are kept", by)


def resume_hint(folder: Path) -> str:
    command = read_status(folder).resume
    return f"resume with: {command}" if command else ""
