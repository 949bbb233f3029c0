"""From what a row says of an image or a recording to its bytes."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from launcher.data.processed.records import Attachment, RowRecord, stamp_of
from launcher.data.rows import Row, shown

_KEYS = ("bytes", "image", "image_url", "audio", "path", "url")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_FIX = "give the path of a file, or its bytes in a Parquet file"


def named_in(part: Mapping[str, Any]) -> Any:
    """What a chat's part, or a value of `datasets`, holds of its file. None if it only marks a place."""
    if isinstance(part.get("base64"), str):
        return part["base64"] if _DATA_URL.match(part["base64"]) else f"data:;base64,{part['base64']}"
    return next((part[key] for key in _KEYS if part.get(key)), None)


def attachment_of(value: Any, row: Row, folder: Path) -> Attachment:
    """A file is not read yet. A relative path starts from `folder`."""
    given = value
    while isinstance(value, Mapping):
        value = named_in(value)
    if isinstance(value, Path):
        return Attachment(str(value))
    if isinstance(value, bytes):
        return Attachment(None, value)
    if not isinstance(value, str) or not value.strip():
        raise row.error(f"{shown(given)} names no file", _FIX)
    value = value.strip()
    if opening := _DATA_URL.match(value):
        try:
            return Attachment(None, base64.b64decode(value[opening.end() :]))
        except ValueError as error:
            raise row.error(f"a data URL is not valid base64: {error}", _FIX) from None
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    elif _URL.match(value):
        raise row.error(
            f"{shown(value, 80)} is a URL, which could give each rank something else", f"download it; {_FIX}"
        )
    path = Path.home() / value[2:] if value.startswith("~/") else folder / value
    if "\\" in value and not stamp_of(str(path)):  # The rows were written on Windows.
        path = folder / value.replace("\\", "/")
    return Attachment(str(path.absolute()))


def with_data(attachment: Attachment, record: RowRecord) -> Attachment:
    if attachment.path is None:
        return attachment
    path, stamp = Path(attachment.path), stamp_of(attachment.path)
    if not stamp or not path.is_file():
        fix = "restore it, or remove the row; data.media_dir=FOLDER says where relative paths start"
        raise record.error(f"there is no file {path}", fix)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise record.error(f"{path} cannot be read: {error.strerror}", "check its permissions") from error
    if data.startswith(b"version https://git-lfs"):
        raise record.error(f"{path} is a Git LFS pointer", "run `git lfs pull` in its repository")
    return Attachment(attachment.path, data, stamp)
