"""A conversation put through a chat template in the form that it needs, and what the template left out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.data.conversations import Conversation
from launcher.data.encoders import checked_text
from launcher.data.spans import Spans, TurnPart
from launcher.data.template import Template, TemplateError
from launcher.data.tool_calls import Turn, as_mapping, as_text, spelt_out, spelt_out_tools, with_arguments
from launcher.data.turns import RESULT_ROLES

OTHER_TEMPLATE = "data.chat_template=FILE names another template"


class Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self.template, self.conversation = template, conversation
        self._variables = {name: value for name, value in conversation.variables.items() if template.reads(name)}
        self.tagged: list[tuple[int, int]] = []
        """The characters between the template's `{% generation %}` tags."""
        if template.has_generation_tags:
            text, self.tagged = template.render_with_tags(conversation.turns, conversation.tools, **self._variables)
        else:
            text = self.render(conversation.turns)
        checked_text(text, conversation.row, "the conversation")
        self.spans = Spans(conversation.turns, text, self.render)
        self.left_out = list(self.spans.left_out())

    def render(self, turns: list[Turn], **options: Any) -> str:
        return self.template.render(turns, self.conversation.tools, **self._variables, **options)

    def omissions(self) -> Iterator[str]:
        """What the row has and the text lacks, in words."""
        template, conversation = self.template, self.conversation
        for part, wholly in self.left_out:
            if part.text:
                yield ("" if wholly else "some words of ") + _name_of(part, conversation.turns[part.turn]["role"])
        if conversation.tools and not template.writes_tools:
            yield "'tools'"
        if any(part.kind == "call" for part in self.spans.parts) and template.arguments_form == "neither":
            yield "the arguments of tool calls"
        for name in conversation.variables:
            if name not in self._variables:
                yield f"'{name}' of 'chat_template_kwargs'"

    def reads_key(self, number: int, key: str) -> bool:
        turns = list(self.conversation.turns)
        turns[number] = {name: value for name, value in turns[number].items() if name != key}
        try:
            return self.render(turns) != self.spans.text
        except TemplateError:
            return True

    def check_replies_are_written(self) -> None:
        row, missing = self.conversation.row, [part for part, wholly in self.left_out if wholly]
        calls = [part for part in self.spans.parts if part.kind == "call"]
        if calls and not any(span.part.kind == "call" for span in self.spans.in_order):
            fix = "write the calls into 'content', or use a template that knows them (data.chat_template=FILE)"
            raise row.error("the chat template leaves out 'tool_calls', so the model would learn to say nothing", fix)
        for part in missing:
            is_answer = part.kind == "text" and part.text and not self.conversation.turns[part.turn].get("tool_calls")
            if is_answer and part.turn in self.conversation.learnt and not self.template.has_generation_tags:
                fix = "use a template that writes out each assistant turn (data.chat_template=FILE)"
                raise row.error(f"the chat template leaves out turn {part.turn + 1}, the assistant's", fix)


def render(template: Template, conversation: Conversation) -> Rendering:
    """As the file has it, unless the template then fails or leaves out what it writes in OpenAI's full form."""
    conversation = replace(conversation, turns=_with_fitting_arguments(template, conversation))
    best: Rendering | None = None
    failure: TemplateError | None = None
    for form in _forms(conversation):
        try:
            rendering = Rendering(template, form)
        except TemplateError as error:
            failure = error
            continue
        if best is None or len(rendering.left_out) < len(best.left_out):
            best = rendering
        if all(part.kind == "reasoning" for part, _ in best.left_out):
            break
    if best is None:
        fix = "change the row to suit the template, or set data.chat_template=FILE"
        raise conversation.row.error(f"the chat template fails on this conversation: {failure}", fix) from failure
    return best


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    if not conversation.converted:
        yield conversation
    full = replace(conversation, turns=spelt_out(conversation.turns), tools=spelt_out_tools(conversation.tools))
    if conversation.converted or (full.turns, full.tools) != (conversation.turns, conversation.tools):
        yield full


def _with_fitting_arguments(template: Template, conversation: Conversation) -> list[Turn]:
    turns = conversation.turns
    if not any(turn.get("tool_calls") for turn in turns):
        return turns
    if template.arguments_form == "mapping":
        return with_arguments(turns, partial(as_mapping, row=conversation.row))
    return with_arguments(turns, as_text if template.arguments_form == "text" else lambda given: given)


def _name_of(part: TurnPart, role: str) -> str:
    if part.kind != "text":
        return "a tool call" if part.kind == "call" else "the reasoning of a turn"
    if role in RESULT_ROLES:
        return "a tool's result"
    return "the text of an assistant turn" if role == "assistant" else f"the text of a {role} turn"
