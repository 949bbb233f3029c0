"""Conversations -> tokens, with labels on what the assistant says and on the token that ends its turn."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.arrays import Ints
from launcher.data.corpus import Piece, Shape
from launcher.data.dataset import IGNORED, Chat
from launcher.data.encoders import check_tokenizer_fits, checked_text
from launcher.data.files import open_text
from launcher.data.rows import Row, shown
from launcher.data.tokenizer import Tokenizer
from launcher.errors import Problem, RequestError

Turn = dict[str, Any]

MOST_TURNS = 1000
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ue000\ue001"
_TURN_FIX = 'write each turn as {"role": "user", "content": "..."}'


class ChatEncoder:
    shape: Shape = "rows"

    def __init__(self, tokenizer: Tokenizer, column: str | None, template_file: str | None, vocab_size: int) -> None:
        usual = ("messages", "conversations", "conversation", "completion", "instruction")
        self.columns: tuple[str, ...] = (column,) if column else usual
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._own_template = _read_template(template_file, tokenizer) if template_file else None
        self._last_tokens: Counter[int] = Counter()

    def chat(self) -> Chat | None:
        if self._tokenizer.is_bytes:
            return None
        loaded = self._tokenizer.loaded
        stops = [token for token, _ in self._last_tokens.most_common() if token in loaded.added_tokens_decoder]
        return Chat(loaded.get_chat_template(self._own_template), stops)

    def identity(self) -> object:
        return ["chat", self.columns, self._tokenizer.identity(), self._own_template, self._vocab_size]

    def encode(self, rows: Iterable[Row]) -> Iterator[Piece]:
        for row in rows:
            if not (turns := self._turns_of(row)):
                yield Piece(np.empty(0, np.int64))
                continue
            input_ids, taught = _as_bytes(turns, row) if self._tokenizer.is_bytes else self._template.apply(turns, row)
            check_tokenizer_fits(input_ids, self._vocab_size, row, self._tokenizer)
            self._last_tokens.update(input_ids[taught & ~np.append(taught[1:], False)].tolist())
            yield Piece(input_ids, np.where(taught, input_ids, IGNORED))

    @cached_property
    def _template(self) -> "_Template":
        if not (self._own_template or self._tokenizer.loaded.chat_template):
            fix = "use an instruct model's tokenizer (model.tokenizer=ID), or a template file (data.chat_template=FILE)"
            raise RequestError(Problem("data=chat", f"the tokenizer {self._tokenizer.name} has no chat template", fix))
        return _Template(self._tokenizer.loaded, self._own_template)

    def _turns_of(self, row: Row) -> list[Turn]:
        """From a list of turns, a prompt with its completion, or an instruction with its output."""
        turns = row.require(*self.columns)
        if turns is row.find("completion") is not None:
            turns = _as_turns(row.require("prompt"), "user") + _as_turns(turns, "assistant")
        elif turns is row.find("instruction") is not None:
            asked = "\n\n".join(checked_text(part, row, "the request") for part in (turns, row.find("input")) if part)
            turns = _as_turns(asked, "user") + _as_turns(row.require("output", "response"), "assistant")
        turns = row.unquoted(turns, self.columns[0])
        if not isinstance(turns, list):
            raise row.error(f"the conversation is {shown(turns)}, not a list of turns", _TURN_FIX)
        if len(turns) > MOST_TURNS:
            raise row.error(f"{len(turns):,} turns are more than the limit of {MOST_TURNS:,}", "split the conversation")
        return [_checked_turn(Row(f"{row.where}, turn {number}", turn)) for number, turn in enumerate(turns, start=1)]


class _Template:
    """A chat template, and where in its output the assistant speaks."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self._source = tokenizer, source
        marks = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        marks = sorted({*marks, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._end_of_turn = re.compile(r"\s*(?:{})|\n?".format("|".join(map(re.escape, marks)) or "(?!)"))

    def apply(self, turns: list[Turn], row: Row) -> tuple[Ints, NDArray[np.bool_]]:
        """The tokens of a conversation, and which of them the assistant produces."""
        tools = row.unquoted(row.find("tools") or None, "tools")
        text = checked_text(self._render(turns, tools, row), row, "the conversation")
        if any(turn.get("tool_calls") for turn in turns):
            self._check_for_tool_calls(text, turns, tools, row)
        if _GENERATION_TAG.search(self._tokenizer.get_chat_template(self._source, tools)):
            tagged = self._render(turns, tools, row, tokenize=True, return_assistant_tokens_mask=True)
            return np.array(tagged["input_ids"], np.int64), np.array(tagged["assistant_masks"], bool)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            fix = "mark assistant turns with {% generation %} in a file, and set data.chat_template"
            raise RequestError(Problem("model.tokenizer", "it cannot say which characters a token covers", fix))
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        taught = np.zeros(len(starts), bool)
        for number, turn in enumerate(turns):
            if turn["role"] == "assistant":
                start, end = self._span(text, turns, number, tools, row)
                taught |= (starts < end) & ((ends > start) | (starts >= start))
        return np.array(encoded["input_ids"], np.int64), taught

    def _check_for_tool_calls(self, text: str, turns: list[Turn], tools: Any, row: Row) -> None:
        without = [{name: value for name, value in turn.items() if name != "tool_calls"} for turn in turns]
        if text == self._render(without, tools, row):
            fix = "write the calls into 'content', or use a template that knows them (data.chat_template=FILE)"
            raise row.error("the chat template leaves out 'tool_calls', so the model would learn to say nothing", fix)

    def _span(self, text: str, turns: list[Turn], number: int, tools: Any, row: Row) -> tuple[int, int]:
        """The characters of turn `number`: those that change when a stand-in takes its place.

        Comparing ever longer beginnings would not do. Templates treat the last turn apart (Qwen3, Phi-3, Mistral).
        """
        stand_in = {"role": "assistant", "content": _STAND_IN}
        changed = self._render([*turns[:number], stand_in, *turns[number + 1 :]], tools, row)
        before, found, after = changed.partition(_STAND_IN)
        if not found:
            fix = "use a template that writes out each assistant turn (data.chat_template=FILE)"
            raise row.error(f"the chat template leaves out turn {number + 1}, the assistant's", fix)
        start = _in_common(before, text)
        end = len(text) - _in_common(after[::-1], text[start:][::-1])
        if number:
            # At inference the model writes all that follows the generation prompt, such as an opening <think>.
            prompt = self._render(turns[:number], tools, row, add_generation_prompt=True)
            if len(prompt) < start and text.startswith(prompt) and prompt != self._render(turns[:number], tools, row):
                start = len(prompt)
        return start, self._end_of_turn.match(text, end).end()  # type: ignore[union-attr]

    def _render(self, turns: list[Turn], tools: Any, row: Row, tokenize: bool = False, **options: bool) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                turns, tools=tools, chat_template=self._source, tokenize=tokenize, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            fix = "change the row to suit the template, or set data.chat_template=FILE"
            raise row.error(f"the chat template fails on this conversation: {error}", fix) from error


def _in_common(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (characters are what is compared)


def _as_bytes(turns: list[Turn], row: Row) -> tuple[Ints, NDArray[np.bool_]]:
    """The `bytes` tokenizer writes a turn as its role, a colon, a space, its content and a line end."""
    data, taught = bytearray(), bytearray()
    for turn in turns:
        if turn.get("tool_calls"):
            raise row.error("the `bytes` tokenizer has no way to write tool calls", "set model.tokenizer")
        role, content = f"{turn['role']}: ".encode(), f"{turn['content']}\n".encode()
        data += role + content
        taught += bytes(len(role)) + bytes([turn["role"] == "assistant"]) * len(content)
    return np.frombuffer(data, np.uint8).astype(np.int64), np.frombuffer(taught, bool)


def _as_turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _checked_turn(turn: Row) -> Turn:
    """With `role` and `content` as templates expect them, also from ShareGPT's `from` and `value`."""
    if not isinstance(turn.value, Mapping) or (said := turn.find("role", "from")) is None:
        raise turn.error(f"{shown(turn.value, 80)} has no role", _TURN_FIX)
    # Templates pass over a role that they do not know, or write it as a speaker of its own.
    if (role := _ROLES.get(str(said).strip().lower())) is None:
        raise turn.error(f"{shown(said)} is not a role", f"use one of {', '.join(dict.fromkeys(_ROLES.values()))}")
    content = turn.find("content", "value")
    if content is None and turn.find("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(checked_text(part.get("text"), turn, "'text'") for part in content)
    if not isinstance(content, str):
        raise turn.error(f"'content' is {shown(content)}, not text", _TURN_FIX)
    # Parquet gives every turn every key, and templates ask only whether a key is there.
    others = {name: value for name, value in turn.value.items() if value is not None}
    return others | {"role": role, "content": checked_text(content, turn, "'content'")}


def _read_template(file: str, tokenizer: Tokenizer) -> str:
    if tokenizer.is_bytes:
        raise RequestError(Problem("data.chat_template", "the `bytes` tokenizer takes none", "set model.tokenizer"))
    with open_text(Path(file).expanduser(), None, lambda _: None) as stream:
        return stream.read()
