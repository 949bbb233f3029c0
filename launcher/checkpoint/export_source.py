"""Find the folder that an export is modelled on."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Metadata
from launcher.checkpoint.origin import Origin, origin_of
from launcher.checkpoint.published.folder import PretrainedFolder, read_folder
from launcher.errors import Problem, RequestError
from launcher.models import hub

NAME_IT = "name the model that the run started from with --source"


@dataclass(frozen=True)
class BaseModelFolder:
    """The model that the run started from."""

    origin: Origin
    folder: Path
    saved: PretrainedFolder | None
    """None if the run did not start from its weights, or they cannot be had."""
    is_named: bool
    """Whether the user named it, and so vouches for it."""

    def has_changed(self) -> bool:
        return bool(self.saved and self.origin.fingerprint not in ("", self.saved.fingerprint()))


def find_base(metadata: Metadata, named: str | None, warn: Warn) -> BaseModelFolder | None:
    """`named` is where the user says that it is now."""
    recorded = origin_of(metadata)
    if named:
        origin = Origin(named, recorded.revision if recorded and recorded.path == named else None, has_weights=True)
        try:
            return _open(origin, is_named=True)
        except RequestError as error:
            raise RequestError(Problem("--source", error.problems[0].cause, "name a folder or a hub id")) from error
    has_code = metadata.hf_config.get("auto_map")
    if recorded is None or not (recorded.has_weights or has_code or recorded.path == metadata.tokenizer):
        return None
    try:
        return _open(recorded, is_named=False)
    except RequestError as error:
        if moved := _where_it_was_resumed(metadata, recorded):
            return moved
        lost = "its other files"
        if recorded.has_weights:
            lost += ", the tensors that the run did not load, and frozen weights unrounded"
        warn(f"{error.problems[0].cause}. So the export lacks {lost}; {NAME_IT}")
    folder = hub.cached_folder(recorded.path, recorded.revision)
    return BaseModelFolder(recorded, folder, None, is_named=False) if folder else None


def _where_it_was_resumed(metadata: Metadata, recorded: Origin) -> BaseModelFolder | None:
    """A run may have gone on with `model.path` at the source's new place, which is then its tokenizer's too."""
    for path in (metadata.tokenizer, metadata.config.get("model", {}).get("path")):
        if recorded.fingerprint and path and hub.is_folder(path):
            with suppress(RequestError):
                base = _open(replace(recorded, path=str(Path(path).expanduser().resolve())), is_named=False)
                if not base.has_changed():
                    return base
    return None


def _open(origin: Origin, is_named: bool) -> BaseModelFolder:
    if Path(origin.path).is_absolute() and not hub.is_folder(origin.path):
        raise RequestError(Problem("model.path", f"there is no folder {origin.path}", NAME_IT))
    commit = origin.revision
    if not hub.is_folder(origin.path):
        # The cache may hold only those of the commit's files that training needed.
        cached = hub.cached_folder(origin.path, commit)
        commit = hub.find_commit(origin.path, cached.name if cached else commit) or commit
    if not origin.has_weights:
        return BaseModelFolder(origin, hub.description_folder(origin.path, commit), None, is_named)
    folder = hub.weights_folder(origin.path, commit)
    return BaseModelFolder(origin, folder, read_folder(folder), is_named)
