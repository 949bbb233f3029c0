"""Conversations whose images are parts of their turns, or lie in a column beside them."""

import re
from typing import Any

from launcher.data.columns import Fields, is_empty
from launcher.data.conversations import ConversationReader
from launcher.data.processed.attachments import named_in
from launcher.data.rows import as_list
from launcher.data.tool_calls import Turn
from launcher.data.turns import IMAGE
from launcher.tables import plural

# How LLaVA's files, and ShareGPT's, mark the place of an image in a text.
_TAG = "<image>"
_PLACE = re.compile(f"{IMAGE}|{_TAG}")


class ImageTurnReader(ConversationReader):
    """Each turn with images gets, under `IMAGE`, what the row says of each one's file."""

    def _place_images(self, turns: list[Turn], fields: Fields) -> None:
        row, column = fields.row, _column(fields)
        for turn in turns:
            if turn["content"].count(IMAGE) != len(turn.get(IMAGE, ())):
                raise row.error("a turn holds U+FDD0, which is no character", "remove it")
            if column and _TAG in turn["content"] and turn["role"] != "assistant":
                parts = iter(turn.get(IMAGE, ()))
                turn[IMAGE] = [{} if place == _TAG else next(parts) for place in _PLACE.findall(turn["content"])]
                turn["content"] = turn["content"].replace(_TAG, IMAGE)
        if column and not any(IMAGE in turn for turn in turns):
            # As TRL has it: with no place marked, the images open the first question.
            first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
            first |= {"content": IMAGE * len(column) + first["content"], IMAGE: [{}] * len(column)}
        places = sum(named_in(part) is None for turn in turns for part in turn.get(IMAGE, ()))
        if places != len(column):
            name = fields.column("images") or "images"
            cause = f"its turns have {plural(places, 'place')} for an image of '{name}', which has {len(column)}"
            raise row.error(cause, "give one image for each place, or name another column with data.columns.images")
        files = iter(column)
        for turn in turns:
            if IMAGE in turn and turn["role"] == "assistant":
                raise row.error(
                    "an assistant's turn has an image, and the model writes only text", "move it to a user's"
                )
            if IMAGE in turn:
                turn[IMAGE] = [named_in(part) or next(files) for part in turn[IMAGE]]


def _column(fields: Fields) -> list[Any]:
    images = fields.take("images")
    if isinstance(images, str) and images.lstrip().startswith("["):
        images = fields.row.unquoted(images, "images")
    return [] if is_empty(images) else as_list(images)
