"""Rows that are read as text, for a model that could have seen their images."""

from collections.abc import Mapping

from launcher.config import tasks
from launcher.config.schema.data import SourceConfig
from launcher.config.schema.model import ModelConfig
from launcher.data.columns import is_empty
from launcher.data.conversations import CHAT_COLUMNS
from launcher.data.rows import Row, match_column
from launcher.models.tasks import described, saved_task


class ImageGuard:
    """Whoever gives such a model images means it to learn from them, so a note on an unused column is too little."""

    def __init__(self, source: SourceConfig, key: str, model: ModelConfig, paired: bool) -> None:
        """`key` is the config key that names the rows."""
        can_see = (model.task or saved_task(described(model))) == tasks.IMAGE_TEXT
        self.columns = _image_columns(source) if can_see else []
        """Those that must be empty."""
        is_entry = key.startswith("data.mixture")
        nulled = "columns:{images:null} in its entry of data.mixture" if is_entry else "data.columns.images=null"
        self._fix = f"to train on the text alone, set {nulled}"
        if not paired:
            kind = "kind:chat" if is_entry else "data=chat"
            self._fix += f"; to learn from the images, give a file of chats, with {kind} model.task={tasks.IMAGE_TEXT}"

    def checked(self, row: Row) -> Row:
        if not isinstance(row.value, Mapping):
            return row
        for name in self.columns:
            column = match_column(row.value, [name], row.where)
            if column is not None and _holds_an_image(row.value[column]):
                cause = f"it has an image in '{column}', which the model would not see, as these rows are read as text"
                raise row.error(cause, self._fix)
        return row


def _holds_an_image(value: object) -> bool:
    """A table's cell holds an empty list as text."""
    return not is_empty(value) and not (isinstance(value, str) and value.strip() == "[]")


def _image_columns(source: SourceConfig) -> list[str]:
    if "images" in source.columns:
        return [str(source.columns["images"])] if source.columns["images"] else []
    taken = [str(name) for name in (source.column, *source.columns.values()) if name]
    return [name for name in CHAT_COLUMNS["images"] if match_column(taken, [name], "data.columns") is None]
