"""Where a checkpoint's model came from. An export takes from there all that the run did not train."""

from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.checkpoint.foreign.huggingface import PUBLISHED
from launcher.checkpoint.manifest import Metadata
from launcher.checkpoint.published.folder import read_folder
from launcher.config.schema.model import ModelConfig
from launcher.models import hub


@dataclass(frozen=True)
class Origin:
    path: str
    """An absolute path, or a hub id."""
    revision: str | None = None
    has_weights: bool = False
    """Whether the weights came from there too, and not only the config and the tokenizer."""
    fingerprint: str = ""


def origin_at(model: ModelConfig, has_weights: bool) -> dict[str, object]:
    """The record of `model.path` as it is now, for a manifest."""
    if not model.path:
        return {}
    if hub.is_folder(model.path):
        folder = Path(model.path).expanduser().resolve()
        fingerprint = read_folder(folder).fingerprint() if has_weights else ""
        return asdict(Origin(str(folder), None, has_weights, fingerprint))
    snapshot = hub.cached_folder(model.path, model.revision)
    return asdict(Origin(model.path, snapshot.name if snapshot else model.revision, has_weights))


def origin_of(metadata: Metadata) -> Origin | None:
    """Checkpoints of the first release have no record, and so it is worked out from what they do hold."""
    if metadata.origin:
        return Origin(**metadata.origin)
    kind, _, imported = metadata.imported_from.partition(": ")
    if kind == PUBLISHED and imported == metadata.tokenizer:
        return Origin(imported, has_weights=True)
    model = metadata.config.get("model", {})
    if not model.get("path"):
        return None
    # The tokenizer's place was made absolute, and the model's was not.
    path = model["path"] if model.get("tokenizer") else metadata.tokenizer
    started_there = metadata.config.get("checkpoint", {}).get("resume") in ("auto", None)
    return Origin(path, model.get("revision"), bool(model.get("pretrained")) and started_there)
