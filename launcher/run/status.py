"""How a run stands."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from launcher.errors import RequestError, RunError, Stopped
from launcher.run.folder import STATUS, write_json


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
    site: dict[str, Any] = field(default_factory=dict)
    """The file's other keys, in which the site keeps what it must know of its job."""


def read_status(folder: Path) -> Status:
    try:
        found = json.loads((folder / STATUS).read_text())
    except (OSError, ValueError):
        return Status()
    known = {one.name: found.pop(one.name) for one in fields(Status) if one.name in found and one.name != "site"}
    return Status(**known, site=found)


def update_status(folder: Path, **changes: Any) -> None:
    status = asdict(read_status(folder)) | changes
    write_json(folder / STATUS, status.pop("site") | status)


@contextmanager
def record_outcome(folder: Path) -> Iterator[None]:
    """The status is `running` inside the block, and afterwards says how the block ended."""
    update_status(folder, state="running", error=None)
    try:
        yield
    except (Stopped, KeyboardInterrupt):
        update_status(folder, state="stopped")
        raise
    except Exception as error:
        said = str(error) if isinstance(error, RunError | RequestError) else repr(error)
        with suppress(OSError):  # A full disk may be the very cause.
            update_status(folder, state="failed", error=said)
        raise
    update_status(folder, state="done")
