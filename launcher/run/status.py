"""How a run stands."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from launcher.disks import disk_fault
from launcher.errors import RequestError, RunError, Stopped
from launcher.run.folder import STATUS, write_json

# Fits in the block that the file has already.
_MOST_ERROR_CHARACTERS = 1000


@dataclass
class Status:
    """RUN_DIR/status.json. `state` is new, queued, running, done, stopped or failed."""

    state: str = "new"
    error: str | None = None
    resume: str | None = None
    """The command that continues the run."""
    revision: str | None = None
    """`model.revision` as it was asked for. The frozen config has the commit."""
    length: dict[str, Any] | None = None
    """The keys of the run's length as they were asked for, where that was not in steps. The frozen config has those."""
    left_open: dict[str, Any] = field(default_factory=dict)
    """Likewise the other keys that the start has settled, such as `model.task`."""
    site: dict[str, Any] = field(default_factory=dict)
    """The file's other keys, in which the site keeps what it must know of its job."""


def read_status(folder: Path) -> Status:
    return stored_status(folder) or Status()


def stored_status(folder: Path) -> Status | None:
    """None if the file is missing or cannot be read."""
    try:
        found = json.loads((folder / STATUS).read_text())
    except (OSError, ValueError):
        return None
    known = {one.name: found.pop(one.name) for one in fields(Status) if one.name in found and one.name != "site"}
    return Status(**known, site=found)


def update_status(folder: Path, **changes: Any) -> None:
    status = asdict(read_status(folder)) | changes
    status = status.pop("site") | status
    try:
        write_json(folder / STATUS, status)
    except OSError as error:
        if not disk_fault(error) or not (folder / STATUS).exists():
            raise
        # A full disk has no room for a draft, but the file's own bytes can still be written over.
        status["error"] = status["error"] and status["error"][:_MOST_ERROR_CHARACTERS]
        with (folder / STATUS).open("r+b", buffering=0) as file:
            file.write(json.dumps(status).encode() + b"\n")
            file.truncate()


@contextmanager
def record_outcome(folder: Path) -> Iterator[None]:
    """The status is `running` inside the block, and afterwards says how the block ended."""
    with recording_failure(folder):
        update_status(folder, state="running", error=None)
        try:
            yield
        except (Stopped, KeyboardInterrupt):
            update_status(folder, state="stopped")
            raise
    update_status(folder, state="done")


@contextmanager
def recording_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fault = disk_fault(error)
        said = str(error) if isinstance(error, RunError | RequestError) else fault or repr(error)
        with suppress(OSError):
            update_status(folder, state="failed", error=said)
        if fault:
            raise RunError(fault) from None
        raise
