"""The output folder of reshard, import and export, which appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from launcher.checkpoint.folders import UNFINISHED, sync
from launcher.checkpoint.manifest import MANIFEST
from launcher.errors import Problem, RequestError, RunError

# An output is recognised by its index and its data files, since other programs write a manifest.json too.
_OUR_OUTPUTS = (
    (MANIFEST, "rank_*.safetensors"),
    ("model.safetensors.index.json", "model*.safetensors"),
    ("adapter_config.json", "adapter_model.safetensors"),
    (".metadata", "*.distcp"),
)


@dataclass(frozen=True)
class Destination:
    path: Path
    overwrite: bool = False

    def check(self, source: Path) -> None:
        """Refuse a destination whose writing would change the source, or replace something unasked."""
        target, source = self.path.resolve(), source.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise self._refusal(f"writing it would change the source, {source}", "name a folder elsewhere")
        if not target.exists() or (target.is_dir() and not any(target.iterdir())):
            return
        if not any((target / index).is_file() and any(target.glob(data)) for index, data in _OUR_OUTPUTS):
            raise self._refusal("it exists, and is not a checkpoint or an export", "name a new or empty folder")
        if not self.overwrite:
            raise self._refusal("it exists", "name a new or empty folder, or pass --overwrite")

    @contextmanager
    def writing(self, source: Path) -> Iterator[Path]:
        """A hidden folder beside the destination, which takes its place if the block succeeds."""
        self.check(source)
        target = self.path.resolve()
        unfinished = target.with_name(f"{UNFINISHED}{token_hex(4)}")
        try:
            unfinished.mkdir(parents=True)
        except OSError as error:
            raise self._refusal(f"it cannot be created: {error.strerror}", "name a folder you can write to") from None
        try:
            yield unfinished
            for path in [*unfinished.rglob("*"), unfinished]:
                sync(path)
            self.check(source)
            _replace(target, unfinished)
        except OSError as error:
            raise RunError(f"{self.path} could not be written, and is as it was: {error}") from None
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _refusal(self, cause: str, fix: str) -> RequestError:
        return RequestError(Problem(str(self.path), cause, fix))


def _replace(target: Path, finished: Path) -> None:
    """An `OSError` from here means that `target` is as it was."""
    old = target.with_name(f"{target.name}.replaced-{token_hex(4)}")
    undo = ExitStack()
    try:
        if target.exists():
            target.rename(old)
            undo.callback(old.rename, target)
        finished.rename(target)
        undo.callback(target.rename, finished)
        sync(target.parent)
    except BaseException as error:
        try:
            undo.close()
        except OSError:
            kept = f" What it held before is in {old}." if old.exists() else ""
            raise RunError(f"{target} could not be written, nor put back as it was: {error}.{kept}") from None
        raise
    shutil.rmtree(old, ignore_errors=True)
