"""A chat template, and how it writes replies and tool calls, found by rendering a few made-up conversations."""

import json
import re
from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property
from inspect import signature
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from launcher.data.tool_calls import Turn
from launcher.data.turns import IMAGE

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

_ASKED, _SAID, _ASKED_AGAIN, _THOUGHT, _LAST, _RESULT = (f"7391{digit}8264" for digit in range(6))
_TOOL, _IDLE_TOOL, _KEY, _VALUE = "made_up_tool", "idle_made_up_tool", "made_up_key", "made_up_value"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": []}
_JSON_ARGUMENTS = json.dumps({_KEY: _VALUE})
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (_TOOL, _IDLE_TOOL)
]


class TemplateError(Exception):
    """The template raised. It is a program, and may raise anything."""


class Ending(NamedTuple):
    """How one kind of reply ends."""

    stops: tuple[str, ...] = ()
    """The special tokens at which the model has said all."""
    missing: str = ""
    """Where only the next turn's first token ends a reply: what a conversation's last reply lacks."""
    text: str = ""
    """Where no special token ends it: the plain text that does."""


class Template:
    def __init__(self, tokenizer: Any, source: str, today: date) -> None:
        self.source = source
        self.has_generation_tags = bool(_GENERATION_TAG.search(source))
        self._tokenizer = tokenizer
        self._dated_source = _dated(source, today)
        marks = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.mark = _any_of([*marks, *tokenizer.all_special_tokens])
        """Any special or added token."""
        self._reserved = {*signature(tokenizer.apply_chat_template).parameters, "messages", "strftime_now"}
        self._wants_parts = False
        # The templates of image-text models read nothing but a list of parts.
        if _SAID not in self._try(_exchange()):
            # `_try` reads this flag, so it is set for the second try, and kept only if that one works.
            self._wants_parts = True
            self._wants_parts = _SAID in self._try(_exchange())

    def render(self, turns: list[Turn], tools: Sequence[Any] = (), **options: Any) -> str:
        """`options` are the template's variables, and `add_generation_prompt`."""
        try:
            return self._tokenizer.apply_chat_template(
                self._shaped(turns), list(tools) or None, chat_template=self._dated_source, tokenize=False, **options
            )
        except Exception as error:
            raise TemplateError(str(error)) from error

    def render_with_tags(
        self, turns: list[Turn], tools: Sequence[Any], **variables: Any
    ) -> tuple[str, list[tuple[int, int]]]:
        """Also what lies between `{% generation %}` tags. `apply_chat_template` gives only that or the text."""
        from launcher.compat.transformers_files import render_jinja_template  # Late: cached data needs no torch.

        try:
            (text,), (spans,) = render_jinja_template(
                [self._shaped(turns)],
                tools=list(tools) or None,
                chat_template=self._dated_source,
                return_assistant_tokens_mask=True,
                **self._tokenizer.special_tokens_map | variables,
            )
        except Exception as error:
            raise TemplateError(str(error)) from error
        return text, spans

    def _shaped(self, turns: list[Turn]) -> list[Turn]:
        return [_in_parts(turn) if self._wants_parts or IMAGE in turn else turn for turn in turns]

    def reads(self, variable: str) -> bool:
        return variable not in self._reserved and bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    @cached_property
    def writes_tools(self) -> bool:
        text = self._try(_exchange(), _TOOLS)
        return not text or _IDLE_TOOL in text

    @cached_property
    def arguments_form(self) -> Literal["mapping", "text", "either", "neither"]:
        """Given the wrong one, a template writes a second layer of quotes, Python's `repr`, or nothing."""
        mapping, text = (self._try(_call(arguments), _TOOLS) for arguments in ({_KEY: _VALUE}, _JSON_ARGUMENTS))
        if mapping == text and (not text or _VALUE in text):
            return "either"
        if _VALUE in mapping and f"{{'{_KEY}'" not in mapping:
            return "mapping"
        if _VALUE in text:
            return "text"
        return "mapping" if _VALUE in mapping else "neither"

    @cached_property
    def answer_ending(self) -> Ending:
        text = self._try([*_exchange(), _turn("user", _ASKED_AGAIN), _turn("assistant", _LAST)])
        last = _between(text, _LAST) if _LAST in text else _between(self._try(_exchange()), _SAID)
        inner = _between(text, _SAID, _ASKED_AGAIN) if _SAID in text else last
        # What follows only the last reply closes the conversation, and what follows only the others opens a turn.
        closing = commonprefix([inner, last])  # noqa: RUF071 (characters are what is compared)
        if marks := self.mark.findall(closing):
            ends_questions = self.mark.findall(_between(text, _ASKED, _SAID))[:1]
            marks = [mark for mark in marks if mark not in self.inner_marks] or marks
            likeliest = [mark for mark in (self._tokenizer.eos_token, *ends_questions) if mark in marks]
            return Ending(stops=((likeliest or marks)[0],))
        opener = self.mark.match(inner, len(inner) - len(inner.lstrip()))
        stops = tuple(self.mark.findall(last)[:1])
        if opener:
            stops += (opener.group(),)
        if opener and not last.strip():
            return Ending(stops, missing=inner[len(closing) : opener.end()])
        return Ending(stops, text=closing.rstrip())

    @cached_property
    def call_ending(self) -> Ending:
        turns = _call(_JSON_ARGUMENTS if self.arguments_form == "text" else {_KEY: _VALUE})
        last = _between(self._try(turns, _TOOLS), _VALUE)
        result = {"role": "tool", "content": _RESULT, "name": _TOOL, "tool_call_id": turns[-1]["tool_calls"][0]["id"]}
        text = self._try([*turns, result, _turn("assistant", _LAST)], _TOOLS)
        inner = _between(text, _VALUE, _RESULT) if _RESULT in text else last
        closing = commonprefix([inner, last])  # noqa: RUF071
        marks = self.mark.findall(closing)
        if {self._tokenizer.eos_token, *self.answer_ending.stops} & set(marks):
            return Ending()
        if self.answer_ending.missing and (opener := self.mark.search(inner, len(closing))):
            return Ending((opener.group(),), missing=inner[len(closing) : opener.end()])
        return Ending(tuple(marks[-1:]), text=closing.rstrip())

    @cached_property
    def answer_stop(self) -> re.Pattern[str]:
        return _any_of([self._tokenizer.eos_token, *self.answer_ending.stops])

    @cached_property
    def call_stop(self) -> re.Pattern[str]:
        return _any_of([self._tokenizer.eos_token, *self.answer_ending.stops, *self.call_ending.stops])

    @cached_property
    def inner_marks(self) -> set[str]:
        """Tokens between a reply's reasoning and its answer. A server that stopped at one would cut replies short."""
        thinking = _turn("assistant", _LAST) | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        return set(self.mark.findall(_between(self._try([_turn("user", _ASKED), thinking]), _THOUGHT, _LAST)))

    def _try(self, turns: list[Turn], tools: Sequence[Any] = ()) -> str:
        """A template may reject what is made up, which says nothing about the user's rows."""
        try:
            return self.render(turns, tools)
        except TemplateError:
            return ""


def _in_parts(turn: Turn) -> Turn:
    if IMAGE not in turn:
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}
    pieces = filter(None, re.split(f"({IMAGE})", turn["content"]))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {key: value for key, value in turn.items() if key != IMAGE} | {"content": parts}


def _dated(source: str, today: date) -> str:
    """With a `strftime_now` that knows one day only. transformers hands no function to a template, so it is a macro."""
    if "strftime_now" not in source:
        return source
    midnight = datetime(today.year, today.month, today.day)
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGHIjklmMpRSTuUVwWxXyYzZf"]
    # In the order of replacing: no result holds a percent sign, so `%%` is set aside first and put back last.
    values = [("%%", "\0"), *((code, midnight.strftime(code)) for code in codes), ("\0", "%")]
    replacements = "".join(f" | replace({json.dumps(code)}, {json.dumps(value)})" for code, value in values)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n" + source


def _any_of(marks: Sequence[str | None]) -> re.Pattern[str]:
    longest_first = sorted({mark for mark in marks if mark}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _between(text: str, first: str, second: str | None = None) -> str:
    after = text.partition(first)[2]
    return after.partition(second)[0] if second else after


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _exchange() -> list[Turn]:
    return [_turn("user", _ASKED), _turn("assistant", _SAID)]


def _call(arguments: object) -> list[Turn]:
    function = {"name": _TOOL, "arguments": arguments}
    call = {"id": "call00001", "type": "function", "function": function, **function}
    return [_turn("user", _ASKED), _turn("assistant", "") | {"tool_calls": [call]}]
