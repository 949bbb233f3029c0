"""Find the hub's commit before launch, so that every rank and every restart reads the same files."""

import logging
from contextlib import suppress

from launcher.checkpoint.start import find_start
from launcher.cluster.launch import Learnt
from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.models import hub

_log = logging.getLogger(__name__)


def pin_revision(config: Config) -> Learnt:
    """`model.revision` as a commit. Empty if there is none to be found, or the run needs none."""
    model = config.model
    if not model.path or hub.is_folder(model.path):
        if model.revision:
            cause = f"is for a hub id, and model.path is {'a folder' if model.path else 'not set'}"
            raise RequestError(Problem("model.revision", cause, "leave it out"))
        return {}
    needs_tokenizer = not model.tokenizer and config.data.kind != "tokens"
    if model.type and not model.pretrained and not needs_tokenizer:
        return {}
    so_far = _commit_so_far(config)
    if so_far and (so_far == model.revision or not hub.is_commit(model.revision)):
        if model.revision not in (None, so_far):
            _log.info("the run keeps its commit %s of %s, wherever %s is now", so_far, model.path, model.revision)
        return {"model.revision": so_far}
    commit = hub.find_commit(model.path, model.revision)
    return {"model.revision": commit} if commit else {}


def _commit_so_far(config: Config) -> str | None:
    """The commit of the run that this one continues, since the branch may have moved on."""
    # Later checks say what is wrong with the checkpoint.
    with suppress(RequestError):
        start = find_start(config)
        if start.paths and (start.is_own or not config.model.revision):
            checkpoint = start.open_newest()
            saved = checkpoint.metadata.config.get("model", {})
            if saved.get("path") and saved["path"] == config.model.path:
                # The first release recorded no commit, and read the one that the cache has for the main branch.
                cached = hub.cached_folder(saved["path"], None)
                return saved.get("revision") or (cached.name if cached else None)
    return None
