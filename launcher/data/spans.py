"""Where each text of a conversation stands in what the chat template made of it.

Each text is put between two characters of private use, and the conversation is rendered once more. Roles, calls and
results stay as they are, so a template that checks their order accepts the copy as it did the original.
"""

import json
import re
from collections.abc import Callable, Iterator
from os.path import commonprefix
from typing import Literal, NamedTuple

from launcher.data.template import TemplateError
from launcher.data.tool_calls import Turn, as_text, changed, function_of
from launcher.data.turns import IMAGE, REASONING_KEYS

_FIRST_MARKER = 0x100000
_MOST_PARTS = 0x7FFF
_MARKER = re.compile("[\U00100000-\U0010fffd]")
_WORD = re.compile(r"\w+")

Render = Callable[[list[Turn]], str]
PartKind = Literal["text", "reasoning", "call"]


class TurnPart(NamedTuple):
    """A turn's text or its reasoning, without the blanks round it, or the name in one of its calls."""

    turn: int
    kind: PartKind
    text: str
    lead: str = ""
    """What the turn's content has ahead of it: blanks, or `<think>`."""
    trail: str = ""
    """The blanks after a text, or a call's arguments."""


class Span(NamedTuple):
    start: int
    end: int
    part: TurnPart


class Spans:
    def __init__(self, turns: list[Turn], text: str, render: Render) -> None:
        """`text` is `render(turns)`."""
        self.text, self._turns, self._render = text, turns, render
        self.marked, self.parts = _rewritten(turns, _wrapped)
        self._spans = self._from_markers()
        self.in_order = sorted(self._spans.values())

    def left_out(self) -> Iterator[tuple[TurnPart, bool]]:
        """Each part that the text lacks, and whether it lacks all of it."""
        for number, part in enumerate(self.parts):
            span = self._spans.get(number)
            if span is None:
                yield part, True
            elif not _has_all_words(self.text[span.start : span.end], part.text):
                yield part, False

    def after_last_part(self, rendered: str) -> tuple[int, str]:
        """Of a rendering of some marked turns: where its last part ends in the real text, and what follows it."""
        for found in reversed(list(_MARKER.finditer(rendered))):
            number, closes = divmod(ord(found.group()) - _FIRST_MARKER, 2)
            if closes and number in self._spans:
                return self._spans[number].end, rendered[found.end() :]
        return 0, rendered

    def _from_markers(self) -> dict[int, Span]:
        try:
            rendered = self._render(self.marked)
        except TemplateError:
            rendered = None
        # A template that looks into the texts, say for a prefix, treats the copy differently.
        is_faithful = rendered is not None and _MARKER.sub("", rendered) == self.text
        positions: dict[int, int] = {}
        if is_faithful:
            for earlier, found in enumerate(_MARKER.finditer(rendered or "")):
                positions.setdefault(ord(found.group()) - _FIRST_MARKER, found.start() - earlier)
        spans: dict[int, Span] = {}
        end_of_last = 0
        for number, part in enumerate(self.parts):
            start, end = positions.get(2 * number), positions.get(2 * number + 1)
            if start is not None and end is not None:
                spans[number] = Span(start, end, part)
            elif is_faithful and start is None and end is None and number < _MOST_PARTS:
                continue
            elif span := self._by_difference(number, end_of_last):
                spans[number] = span
            end_of_last = spans[number].end if number in spans else end_of_last
        return spans

    def _by_difference(self, number: int, after: int) -> Span | None:
        """The characters that change when a stand-in takes the place of this one part."""
        part, text = self.parts[number], self.text
        # No template escapes these, so the two renderings differ from the part's very first character.
        stand_in = next(sign for sign in "~^`" if sign not in (part.text[:1], part.text[-1:]))
        turns, _ = _rewritten(self._turns, lambda at, own: stand_in if at == number else own)
        try:
            other = self._render(turns)
        except TemplateError:
            start = text.find(part.text, after)
            return None if start < 0 else Span(start, start + len(part.text), part)
        if other == text:
            return None
        start = common_length(other, text)
        end = len(text) - common_length(other[start:][::-1], text[start:][::-1])
        if (exact := text.find(part.text, max(start, after), end)) >= 0:
            start, end = exact, exact + len(part.text)
        return Span(start, end, part)


def _wrapped(number: int, text: str) -> str:
    if number >= _MOST_PARTS:
        return text
    return chr(_FIRST_MARKER + 2 * number) + text + chr(_FIRST_MARKER + 2 * number + 1)


def _rewritten(turns: list[Turn], rewrite: Callable[[int, str], str]) -> tuple[list[Turn], list[TurnPart]]:
    """`turns` with each part rewritten, given its number and its text; and the parts."""
    parts: list[TurnPart] = []

    def through(turn: int, kind: PartKind, whole: str, opening: str = "", keep_empty: bool = False) -> str:
        # A marker ahead of an image would be a part of its own, and templates ask whether an image comes first.
        blanked = whole.replace(IMAGE, " ") if IMAGE in turns[turn] else whole
        lead = whole[: len(whole) - len(blanked.lstrip())]
        text = whole[len(lead) : len(lead) + len(blanked.strip())]
        if not text and not keep_empty:
            return opening + whole
        trail = whole[len(lead) + len(text) :]
        parts.append(TurnPart(turn, kind, text, opening + lead, trail))
        return opening + lead + rewrite(len(parts) - 1, text) + trail

    copies = []
    for number, turn in enumerate(turns):
        copy, content, calls = dict(turn), turn["content"], turn.get("tool_calls", ())
        if reasoning := turn.get("reasoning_content"):
            copy |= dict.fromkeys(REASONING_KEYS, through(number, "reasoning", reasoning))
        thinking = ""
        # Templates cut a reply at these tags, and may keep one side only.
        if turn["role"] == "assistant" and "</think>" in content:
            thought, tag, content = content.rpartition("</think>")
            is_opened = thought.lstrip().startswith("<think>")
            opening = thought[: thought.index("<think>") + len("<think>")] if is_opened else ""
            thinking = through(number, "reasoning", thought[len(opening) :], opening) + tag
        # An empty text has a span too, unless templates take its emptiness to mean that there is none.
        keep_empty = not calls and turn["role"] not in ("system", "developer")
        if thinking and not (parts and parts[-1].turn == number):
            copy["content"] = through(number, "text", content, thinking, keep_empty)
        else:
            copy["content"] = thinking + through(number, "text", content, keep_empty=keep_empty)
        if calls:
            copy["tool_calls"] = []
        for call in calls:
            function = function_of(call)
            parts.append(TurnPart(number, "call", function["name"], trail=as_text(function.get("arguments", ""))))
            copy["tool_calls"].append(changed(call, name=rewrite(len(parts) - 1, function["name"])))
        copies.append(copy)
    return copies, parts


def _has_all_words(written: str, given: str) -> bool:
    """A template may escape a text, or change its case and its blanks, and still write all of it."""
    if written == given:
        return True
    written, at = written.casefold(), 0
    for word in _WORD.findall(given):
        spellings = (word.casefold(), json.dumps(word)[1:-1].casefold())
        spelling = next((each for each in spellings if written.find(each, at) >= 0), None)
        if spelling is None:
            return False
        at = written.find(spelling, at) + len(spelling)
    return True


def common_length(first: str, second: str) -> int:
    """How many characters both start with."""
    return len(commonprefix([first, second]))  # noqa: RUF071 (characters are what is compared)
