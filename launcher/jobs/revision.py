"""Freeze the hub's commit before launch, so that every rank and every restart reads the same files."""

from contextlib import suppress

from launcher.checkpoint import folders
from launcher.checkpoint.start import find_start
from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.models import hub


def freeze_revision(config: Config) -> None:
    """Set `model.revision` to a commit. It stays as it is if there is none to be found, or the run needs none."""
    model = config.model
    if not model.path or hub.is_folder(model.path):
        if model.revision:
            cause = f"is for a hub id, and model.path is {'a folder' if model.path else 'not set'}"
            raise RequestError(Problem("model.revision", cause, "leave it out"))
        return
    needs_tokenizer = not model.tokenizer and config.data.kind != "tokens"
    if model.type and not model.pretrained and not needs_tokenizer:
        return
    wanted = model.revision if hub.is_commit(model.revision) else _commit_so_far(config) or model.revision
    model.revision = hub.find_commit(model.path, wanted) or wanted


def _commit_so_far(config: Config) -> str | None:
    """The commit of the run that this one continues, since the branch may have moved on."""
    # Later checks say what is wrong with the checkpoint.
    with suppress(RequestError):
        start = find_start(config)
        if start.paths and (start.is_own or not config.model.revision):
            checkpoint = folders.first_whole(start.paths, folders.open_whole, warn=lambda _: None)
            saved = checkpoint.about.config.get("model", {})
            return saved.get("revision") if saved.get("path") == config.model.path else None
    return None
