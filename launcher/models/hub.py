"""From a hub id to a folder on this machine. The hub is asked only for what the cache lacks."""

import json
import logging
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import tqdm

from launcher.errors import Problem, RequestError, first_line

log = logging.getLogger(__name__)

CONFIG = "config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which `from_pretrained` looks for them."""
WEIGHT_PATTERNS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.index.json"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "*.nemo", "*.npz", "*.mlmodel"),
)
"""Files of weights in any format."""
_PATIENCE_SECONDS = 10


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch("[0-9a-f]{40}", revision))


def is_folder(path: str) -> bool:
    return Path(path).expanduser().is_dir()


@cache
def find_commit(path: str, revision: str | None) -> str | None:
    """The commit that `revision` stands for now, whose files other than weights are then in the cache.

    Where the hub does not answer, it is the commit that the cache last saw, or None. A process asks once, so that
    all points of a sweep get one commit.
    """
    try:
        # The download has no time limit of its own, so this request finds out first whether the hub answers.
        HfApi().model_info(path, revision=revision, timeout=_PATIENCE_SECONDS)
        return _download_description(path, revision).name
    except RevisionNotFoundError:
        cause = f"{path} has no commit, branch or tag {revision!r}"
        raise RequestError(Problem("model.revision", cause, "name one that its page on the hub lists")) from None
    except Exception as error:  # The errors of the HTTP library differ between versions of the hub's client.
        cached = cached_folder(path, revision)
        if cached and not constants.HF_HUB_OFFLINE:
            log.warning("the hub gave no answer for %s (%s), so its cached commit is used", path, first_line(error))
        return cached.name if cached else None


def cached_folder(path: str, revision: str | None, names: Sequence[str] = (CONFIG,)) -> Path | None:
    """`path` if it is a folder, or else the snapshot in the cache if that holds one of the files."""
    if is_folder(path):
        return Path(path).expanduser()
    for name in names:
        try:
            found = try_to_load_from_cache(path, name, revision=revision)
        except ValueError:
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def description_folder(path: str, revision: str | None) -> Path:
    """A folder with the model's config, tokenizer and other files, though perhaps without its weights."""
    try:
        return cached_folder(path, revision) or _download_description(path, revision)
    except Exception as error:
        cause = f"cannot find the model {path!r}: {first_line(error)}"
        fix = "name a folder or a hub id; for a gated model run `hf auth login`"
        raise RequestError(Problem("model.path", cause, fix)) from error


def weights_folder(path: str, revision: str | None) -> Path:
    """A folder with the model's weights too, if it has any that `from_pretrained` would read."""
    if is_folder(path):
        return Path(path).expanduser()
    folder = cached_folder(path, revision, WEIGHT_FILES)
    if folder and all((folder / name).is_file() for name in weight_files(folder)):
        return folder
    try:
        folder = _download_description(path, revision)
        commit = folder.name
        on_the_hub = HfApi().list_repo_files(path, revision=commit)
        if first := next((name for name in WEIGHT_FILES if name in on_the_hub), None):
            hf_hub_download(path, first, revision=commit)
            snapshot_download(path, revision=commit, allow_patterns=weight_files(folder))
        return folder
    except RequestError:
        raise
    except Exception as error:
        cause = f"cannot fetch the weights of {path!r}: {first_line(error)}"
        fix = "name a folder or a hub id (for a gated model run `hf auth login`), or set model.pretrained=false"
        raise RequestError(Problem("model.path", cause, fix)) from error


def weight_files(folder: Path) -> list[str]:
    """The names of the files that `from_pretrained` would read the weights from."""
    names = [stored_config(folder).get("transformers_weights"), *WEIGHT_FILES]
    first = next((name for name in names if name and (folder / name).is_file()), None)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    try:
        return sorted(set(json.loads((folder / first).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = Problem(str(folder / first), f"it is not an index of weights: {error}", "save the model again")
        raise RequestError(problem) from error


def stored_config(folder: Path) -> dict[str, Any]:
    """What the folder's config.json holds, or nothing if it has none."""
    file = folder / CONFIG
    if not file.is_file():
        return {}
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(Problem(str(file), f"it cannot be read as JSON: {error}", "restore the file")) from error
    if not isinstance(values, dict):
        raise RequestError(Problem(str(file), "it is not a model's config", "restore the file"))
    return values


class _NoBar(tqdm):
    """Every launch looks over the small files, nearly always to find that it has them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download_description(path: str, revision: str | None) -> Path:
    download = partial(snapshot_download, path, tqdm_class=_NoBar)
    folder = Path(download(revision=revision, ignore_patterns=[*WEIGHT_PATTERNS, "*/*"]))
    # Subfolders hold the model in other formats, apart from templates and code. With no match the client would warn.
    download(revision=folder.name, allow_patterns=["additional_chat_templates/*", "*.py", CONFIG])
    return folder
