"""The characters of a rendered conversation that the model itself would write."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from launcher.data.spans import Span, Spans, common_length
from launcher.data.template import Template, TemplateError
from launcher.data.tool_calls import Turn

_STAND_IN = "\ue000\ue001"


class Reply(NamedTuple):
    """A stretch in which the assistant speaks. A template may set a tool's result in the middle of a turn."""

    turn: int
    start: int
    end: int
    stop: str | None
    """The special token at its end."""
    floor: int
    ceiling: int
    """From `floor` to here there is no other turn's text."""
    lacks: str = ""
    """What must be added at the conversation's end for this reply to have its stop."""


class ReplyFinder:
    def __init__(self, template: Template, spans: Spans, render: Callable[..., str]) -> None:
        """`render` takes turns and `add_generation_prompt`."""
        self._template, self._spans, self._render = template, spans, render
        self._text, self._turns = spans.text, spans.marked

    def replies(self, learnt: frozenset[int]) -> Iterator[Reply]:
        """Every reply. Finding a start takes renderings, so only the starts of the `learnt` turns are exact."""
        runs = [list(run) for _, run in groupby(self._spans.in_order, lambda span: span.part.turn)]
        floor, begun = 0, set()
        for index, run in enumerate(runs):
            number = run[0].part.turn
            if self._turns[number]["role"] != "assistant":
                floor = run[-1].end
                continue
            following = runs[index + 1][0] if index + 1 < len(runs) else None
            ceiling = len(self._text) if following is None else following.start
            end, stop, lacks = self._end(run[-1], ceiling)
            if number != len(self._turns) - 1 or following is not None:
                lacks = ""
            start = self._start(run) if number in learnt and number not in begun else self._own_start(run[0])
            if following is not None and self._turns[following.part.turn]["role"] == "assistant":
                ceiling = end
            yield Reply(number, max(start, floor), end, stop, floor, ceiling, lacks)
            floor = end
            begun.add(number)

    def _start(self, run: list[Span]) -> int:
        """At inference the model writes all that follows the generation prompt, such as an opening <think>."""
        first, own = run[0], self._own_start(run[0])
        if not first.part.turn:
            return own
        before = self._before(first.part.turn)
        prompt = self._try(before, add_generation_prompt=True)
        at, tail = self._spans.after_last_part(prompt)
        end = at + len(tail)
        matches = prompt and self._text.startswith(tail, at) and end <= run[-1].end
        if matches and (end >= own or prompt != self._try(before)):
            return end
        if first.part.kind == "text":
            # A template that trims the content may end the turn's heading with the very blanks that it took off.
            prompted = at + common_length(tail, self._text[at : first.start])
            return max(own, prompted) if prompt and first.part.lead.isspace() else own
        # Calls and reasoning have an opening of their own. It starts where a plain answer would differ.
        answered = self._try([*before, {"role": "assistant", "content": _STAND_IN}])
        at, tail = self._spans.after_last_part(answered)
        if _STAND_IN not in tail:
            return own
        end = at + common_length(tail, self._text[at : first.start])
        cut = [mark.start() for mark in self._template.mark.finditer(self._text, at, first.start) if mark.end() > end]
        start = min([end, *cut])
        # Reasoning that the content itself opens has nothing of its own ahead of that.
        return max(start, own) if own < first.start and first.part.lead.strip() else start

    def _own_start(self, first: Span) -> int:
        lead = first.part.lead
        return first.start - len(lead) if self._text.endswith(lead, 0, first.start) else first.start

    def _before(self, number: int) -> list[Turn]:
        """Enough of the earlier turns to be prompted as turn `number` is. With all, time would grow by the square."""
        roles = [turn["role"] for turn in self._turns[:number]]
        if "user" not in roles:
            return self._turns[:number]
        opening = next(at for at, role in enumerate(roles) if role not in ("system", "developer"))
        question = number - 1 - roles[::-1].index("user")
        since = question + 1
        if "assistant" in roles[since:]:
            since = number - 1 - roles[::-1].index("assistant")
        return [*self._turns[:opening], self._turns[question], *self._turns[since:number]]

    def _end(self, last: Span, ceiling: int) -> tuple[int, str | None, str]:
        """Where the reply ends, the token that stops it, and what it lacks if nothing does."""
        template, text, part = self._template, self._text, last.part
        has_calls = bool(self._turns[part.turn].get("tool_calls"))
        stop = template.call_stop if has_calls else template.answer_stop
        if found := list(stop.finditer(text, last.end, ceiling)):
            # A call's arguments follow its name, and may spell a stop token themselves.
            inside = len(stop.findall(part.trail)) if part.kind == "call" else 0
            chosen = found[min(inside, len(found) - 1)]
            return chosen.end(), chosen.group(), ""
        ending = template.call_ending if part.kind == "call" else template.answer_ending
        rest = text[last.end : ceiling]
        if part.kind == "call":
            alone = self._try([*self._before(part.turn), self._turns[part.turn]])
            written = common_length(self._spans.after_last_part(alone)[1], rest) if alone else len(rest)
            return last.end + written, None, ending.missing
        if mark := template.mark.match(rest, len(rest) - len(rest.lstrip())):
            return last.end + mark.end(), mark.group(), ""
        end = last.end + (len(part.trail) if rest.startswith(part.trail) else 0)
        closing = ending.text or "\n"
        return end + (len(closing) if text.startswith(closing, end) else 0), None, ending.missing

    def _try(self, turns: list[Turn], add_generation_prompt: bool = False) -> str:
        """A template may reject a part of a conversation that it accepts whole."""
        try:
            return self._render(turns, add_generation_prompt=add_generation_prompt)
        except TemplateError:
            return ""
