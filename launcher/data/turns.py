"""One turn of a conversation, from OpenAI's form or ShareGPT's to the one that templates read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.data.columns import Names, is_empty
from launcher.data.encoders import checked_text
from launcher.data.rows import Row, match_column, shown, truth
from launcher.data.tool_calls import Turn, as_text, read_calls

TURN_FIX = 'write each turn as {"role": "user", "content": "..."}'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
RESULT_ROLES = ("tool", "function", "ipython")
IMAGE = "\ufdd0"
"""Stands for an image in a turn's content. Under the same key, the turn has the list of its image parts."""

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", *RESULT_ROLES)},
    "human": "user",
    **dict.fromkeys(["gpt", "model", "chatgpt", "bot"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool_response"], "tool"),
}
_IMAGE_TYPES = ("image", "image_url")
_WEIGHT_KEYS = ("weight", "train", "loss")
_READ_KEYS = {"role", "content", "tool_calls", "function_call", "tool_call_id", *REASONING_KEYS}


class ReadTurn(NamedTuple):
    turn: Turn
    masked: bool
    """Whether the file says not to learn it."""
    converted: bool
    """Whether it has calls that the file wrote in another form than `tool_calls`."""
    other_keys: list[str]
    """Those that mean nothing here. The template gets them, and may read them."""


def read_turn(given: Row, names: Names) -> ReadTurn:
    if plain := _plain_turn(given, names):
        return ReadTurn(plain, masked=False, converted=False, other_keys=[])
    role_key = match_column(given.value, names["role"], given.where) if isinstance(given.value, Mapping) else None
    if role_key is None or given.value[role_key] is None:
        raise given.error(f"{shown(given.value, 80)} has no role", f"{TURN_FIX}, or set data.columns.role=KEY")
    # Parquet gives every turn every key, and templates ask only whether a key is there.
    turn = {key: value for key, value in given.value.items() if value is not None}
    said = str(turn[role_key]).strip().lower()
    # Templates pass over a role that they do not know, or write it as a speaker of its own.
    if (role := ROLES.get(said)) is None:
        known = ", ".join(dict.fromkeys(ROLES.values()))
        raise given.error(f"{shown(turn[role_key])} is not a role", f"use one of {known}")
    content_key = match_column(turn, names["content"], given.where)
    content = None if content_key is None else turn[content_key]

    calls, old_calls = turn.pop("tool_calls", None), turn.pop("function_call", None)
    if said in ("function_call", "tool_call"):
        old_calls, content = content, None
    written = [value for value in (calls, old_calls) if not is_empty(value)]
    if all_calls := [call for value in written for call in read_calls(value, given)]:
        turn["tool_calls"] = all_calls

    content, images = _without_images(content)
    content, thought = _text_of(content, role, given)
    # Files often hold one text under several of the keys, to suit several templates.
    thoughts = [thought, *(checked_text(turn[key], given, f"'{key}'") for key in REASONING_KEYS if turn.get(key))]
    reasoning = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
    if reasoning:
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)
    if content is None and (all_calls or reasoning):
        content = ""
    if not isinstance(content, str):
        raise given.error(f"'content' is {shown(content)}, not text", TURN_FIX)

    read = {role_key, content_key}
    if role in RESULT_ROLES:
        read.add("name")
    # A weight of 0 masks any speaker's turn out of the loss. A weight of 1 counts only on the assistant's.
    weighed = [key for key in _WEIGHT_KEYS if key in turn and (role == "assistant" or truth(turn[key]) is False)]
    weights = [_weight(turn, key, given) for key in weighed]
    read.update(weighed)
    others = [key for key in turn if key not in _READ_KEYS and key not in read and not is_empty(turn[key])]
    turn |= {"role": role, "content": checked_text(content, given, "'content'")}
    if images:
        turn[IMAGE] = images
    return ReadTurn(turn, not all(weights), not is_empty(old_calls), others)


def _plain_turn(given: Row, names: Names) -> Turn | None:
    """Most turns have a role and a text, and nothing else to look for."""
    turn = given.value
    if type(turn) is not dict or len(turn) != 2:
        return None
    for role_key, content_key in zip(names["role"], names["content"], strict=False):
        said, content = turn.get(role_key), turn.get(content_key)
        if isinstance(content, str) and said in ("system", "user", "assistant", "human", "gpt"):
            return turn | {"role": ROLES[said], "content": checked_text(content, given, "'content'")}
    return None


def _without_images(content: Any) -> tuple[Any, list[Any]]:
    """The content with `IMAGE` for each image part, and those parts."""
    images = [part for part in content if _type_of(part) in _IMAGE_TYPES] if isinstance(content, list) else []
    if not images:
        return content, []
    return [{"type": "text", "text": IMAGE} if _type_of(part) in _IMAGE_TYPES else part for part in content], images


def _text_of(content: Any, role: str, given: Row) -> tuple[Any, str]:
    """The content, as text if it can be, and the reasoning among its parts."""
    if role in RESULT_ROLES and content == []:  # A search that found nothing.
        return as_text(content), ""
    if isinstance(content, list) and all(_type_of(part) in ("text", "thinking", "reasoning") for part in content):
        said, thought = [], []
        for part in content:
            text = checked_text(part.get(part["type"], part.get("text")), given, f"'{part['type']}'")
            if part["type"] == "text":
                said.append(text)
            else:
                thought.append(text)
        return "".join(said), "".join(thought)
    is_media = isinstance(content, list) and any(_type_of(part) in ("audio", "video") for part in content)
    if role in RESULT_ROLES and content is not None and not is_media:
        return as_text(content), ""
    return content, ""


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _weight(turn: Turn, key: str, given: Row) -> bool:
    if (learnt := truth(turn[key])) is None:
        cause = f"'{key}' is {shown(turn[key])}, and a turn is either learnt in full or not at all"
        raise given.error(cause, "use 1 or 0")
    return learnt
