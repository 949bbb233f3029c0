"""A row in the shape of OpenAI, ShareGPT, Alpaca, Dolly or TRL -> a conversation."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from launcher.config.schema.data import SourceConfig
from launcher.data.columns import Columns, Fields, is_empty
from launcher.data.encoders import checked_text
from launcher.data.findings import Findings
from launcher.data.rows import Row, as_list, match_column, missing_column, shown, truth
from launcher.data.tool_calls import Turn, read_tools
from launcher.data.turns import IMAGE, REASONING_KEYS, ROLES, TURN_FIX, read_turn

MOST_TURNS = 1000
CHAT_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "input": ("input",),
    "context": ("context",),
    "completion": ("completion", "output", "response", "answer"),
    "reasoning": REASONING_KEYS,
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "images": ("images", "image"),
    "label": ("label", "kto_tag"),
    "weight": ("weight",),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    # These two are keys of a turn.
    "role": ("role", "from"),
    "content": ("content", "value"),
}
_OPENS_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_HAS_CONTENT = re.compile(r"""["'](content|value|tool_calls|function_call)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Conversation:
    row: Row
    turns: list[Turn]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """For the template, such as `enable_thinking`."""
    learnt: frozenset[int]
    """The numbers of the assistant's turns that get labels, from 0."""
    masked: frozenset[int] = frozenset()
    """The numbers of the turns, of any speaker, that the file says not to learn."""
    converted: bool = False
    """Whether the file wrote its tool calls in a form that no template reads."""
    other_keys: tuple[tuple[int, str], ...] = ()
    """Each key of a turn that only the template could give a meaning, with the turn's number."""


class ConversationReader:
    def __init__(self, source: SourceConfig, findings: Findings) -> None:
        if source.column and match_column([source.column], ["completion", "instruction"], "data.column"):
            part = "completion" if match_column([source.column], ["completion"], "data.column") else "prompt"
            source = replace(source, column=None, columns={part: source.column} | source.columns)
        self.columns = Columns(CHAT_COLUMNS, source, findings)
        self._learn, self._findings = source.learn, findings
        chosen, names = self.columns.chosen, self.columns.names
        self._named_turns = bool(chosen.get("messages"))
        self._named_pair = not self._named_turns and bool(chosen.get("prompt") or chosen.get("completion"))
        self.needed = names["messages"]
        """A row has one of these columns."""
        if not self._named_turns:
            self.needed += names["completion"] + names["prompt"] + names["rejected"]

    def read(self, row: Row) -> Conversation | None:
        """None for a row that says it is not to be learnt."""
        fields = self.columns.of(row)
        self._check_for_preferences(fields)
        if self._is_unwanted(fields):
            return None
        asked, given = self._turns_of(fields)
        if not given and not asked:
            return Conversation(row, turns=[], tools=[], variables={}, learnt=frozenset())
        conversation = self.conversation(fields, asked, given)
        fields.note_unused()
        return conversation

    def conversation(self, fields: Fields, asked: list[Any], given: list[Any]) -> Conversation:
        """From the turns that only ask and the others, with what the row's other columns add to them."""
        row = fields.row
        before = self._history(fields)
        context = range(len(before), len(before) + len(asked))
        given = [*before, *asked, *given]
        if len(given) > MOST_TURNS:
            raise row.error(f"{len(given):,} turns are more than the limit of {MOST_TURNS:,}", "split the conversation")
        places = [Row(f"{row.where}, turn {number}", turn) for number, turn in enumerate(given, start=1)]
        read = [read_turn(place, self.columns.names) for place in places]
        # The history is what was said earlier, and the system turn still opens the conversation.
        if before and read[len(before)].turn["role"] in ("system", "developer"):
            read.insert(0, read.pop(len(before)))
            context = range(context.start + 1, context.stop)
        self._place_images([each.turn for each in read], fields)

        replies = [number for number, each in enumerate(read) if each.turn["role"] == "assistant"]
        if replies:
            self._add_reasoning(read[replies[-1]].turn, fields)
        if self._learn != "all":
            replies = [number for number in replies if number not in context]
        if self._learn == "last":
            replies = replies[-1:]
        system = self._system_turn(fields, read[0].turn)
        shift = len(system)
        conversation = Conversation(
            row,
            turns=[*system, *(each.turn for each in read)],
            tools=read_tools(fields.take("tools"), row),
            variables=self._variables(fields),
            learnt=frozenset(number + shift for number in replies if not read[number].masked),
            masked=frozenset(number + shift for number, each in enumerate(read) if each.masked),
            converted=any(each.converted for each in read),
            other_keys=tuple((number + shift, key) for number, each in enumerate(read) for key in each.other_keys),
        )
        self._note_empty_turns(conversation)
        return conversation

    def _place_images(self, turns: list[Turn], fields: Fields) -> None:
        if any(IMAGE in turn for turn in turns):
            fix = "remove the images, or train a vision-language model with objective=lm model.task=image_text_to_text"
            raise fields.row.error("a turn has an image, and this run reads text alone", fix)

    def _check_for_preferences(self, fields: Fields) -> None:
        named_answer = self._named_turns or self.columns.chosen.get("completion")
        if not named_answer and not is_empty(fields.peek("rejected")):
            cause = f"it has a column '{fields.column('rejected')}', so it is a preference pair and no plain chat"
            fix = "to learn the preferred answers alone, name their column, as in data.column=chosen"
            if isinstance(fields.row.find("chosen"), Mapping | str) and (turns := fields.column("messages")):
                fix = f"to learn the preferred answers, set data.columns.prompt={turns} data.columns.completion=chosen"
            raise fields.row.error(cause, f"train on pairs with objective=dpo or objective=reward; {fix}")

    def _is_unwanted(self, fields: Fields) -> bool:
        where, label = fields.row.where, fields.peek("label")
        if label is None and fields.peek("weight") is None:
            return False
        # A label of 0 or 1 may as well be a class, so it is a verdict only if the user says so.
        is_verdict = "label" in self.columns.chosen or str(label).strip().lower() in ("true", "false")
        if is_verdict and truth(label) is not None:
            if not truth(fields.take("label")):
                self._findings.add(f"rows whose '{fields.column('label')}' is false are left out", where)
                return True
        elif truth(label) is False:
            column = fields.column("label")
            advice = f"if 0 marks a bad answer, leave those out with data.columns.label={column}"
            self._findings.add(f"rows whose '{column}' is 0 are learnt like the others", where, advice)
        if truth(fields.peek("weight")) is not None and not truth(fields.take("weight")):
            self._findings.add(f"rows whose '{fields.column('weight')}' is 0 are left out", where)
            return True
        return False

    def _turns_of(self, fields: Fields) -> tuple[list[Any], list[Any]]:
        """The turns that only ask, and the others."""
        row = fields.row
        has_turns = not is_empty(fields.peek("messages")) and not self._named_pair
        if fields.has_columns and not has_turns and not self._named_turns:
            if fields.peek("completion") is not None:
                return self._request(fields), self._as_turns(fields.take("completion"), "assistant", fields)
            if fields.column("messages") is None or self._named_pair:
                raise self._no_conversation(fields)
        turns = fields.require("messages")
        if self._named_turns and fields.peek("prompt") is not None and self._is_only_an_answer(turns, row):
            return self._request(fields), self._as_turns(turns, "assistant", fields)
        turns = row.unquoted(turns, fields.column("messages") or "messages")
        if not isinstance(turns, list):
            raise row.error(f"the conversation is {shown(turns)}, not a list of turns", TURN_FIX)
        return [], turns

    def _is_only_an_answer(self, value: Any, row: Row) -> bool:
        """TRL keeps the prompt of `chosen` either inside it, or in a column of its own."""
        if isinstance(value, str) and not spells_turns(value):
            return True
        turns = row.unquoted(value, "messages")
        if not isinstance(turns, list) or not turns:
            return False
        return read_turn(Row(f"{row.where}, turn 1", turns[0]), self.columns.names).turn["role"] == "assistant"

    def _no_conversation(self, fields: Fields) -> Exception:
        row = fields.row
        if (column := fields.column("completion")) is not None:
            return row.error(f"'{column}' is null, not text", "give the row an answer, or remove it")
        if fields.column("prompt") is not None or self._named_pair:
            wanted = (*self.columns.names["completion"], "completion")[0]
            cause = f"no column '{wanted}' among {shown(list(row.value), 200)}"
            return row.error(cause, "name the column of the answers with data.columns.completion=NAME")
        fix = "name the turns with data.column=NAME, or a pair with data.columns.prompt and data.columns.completion"
        return missing_column(row.where, "messages", list(row.value), fix)

    def _request(self, fields: Fields) -> list[Any]:
        row, column = fields.row, fields.column("prompt")
        if "prompt" not in self.columns.chosen and row.find("completion") is not None and row.find("prompt"):
            column = match_column(row.value, ["prompt"], row.where)
        if column is None and ("prompt" in self.columns.chosen or fields.column("input") is None):
            wanted = self.columns.chosen.get("prompt") or "prompt"
            raise missing_column(row.where, wanted, list(row.value), "name it with data.columns.prompt=NAME")
        prompt = None if column is None else fields.take_column(column)
        if isinstance(prompt, list) or (isinstance(prompt, str) and spells_turns(prompt)):
            return self._as_turns(prompt, "user", fields)
        asked = "" if prompt is None else checked_text(prompt, row, "the request")
        is_prompt = column is not None and match_column([column], ["prompt"], row.where) is not None
        parts = [asked]
        for part in ("input", "context"):
            value = fields.peek(part)
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "\n\n".join(value)
            if isinstance(value, int | float):
                value = str(value)
            if isinstance(value, str):
                fields.take(part)
                # A column named `prompt` is often the finished text, with its input already in it.
                if not is_prompt or value not in asked:
                    parts.append(value)
        return self._as_turns("\n\n".join(filter(None, parts)), "user", fields, is_text=True)

    def _as_turns(self, value: Any, role: str, fields: Fields, is_text: bool = False) -> list[Any]:
        if not is_text and isinstance(value, str) and spells_turns(value):
            value = fields.row.unquoted(value, "prompt" if role == "user" else "completion")
        if isinstance(value, list):
            return value
        names = self.columns.names
        if isinstance(value, Mapping) and match_column(value, names["role"], fields.row.where):
            return [value]
        return [{names["role"][0]: role, names["content"][0]: value}]

    def _history(self, fields: Fields) -> list[Any]:
        history = _parsed(fields, "history")
        if history is None:
            return []
        turns = []
        for item in as_list(history):
            if isinstance(item, Mapping):
                turns.append(item)
            elif isinstance(item, list | tuple) and len(item) == 2:
                turns += self._as_turns(item[0], "user", fields) + self._as_turns(item[1], "assistant", fields)
            else:
                fix = "write it as [[QUESTION, ANSWER], ...], or leave it out with data.columns.history=null"
                raise fields.row.error(f"'history' holds {shown(item)}, which is no turn and no pair of turns", fix)
        return turns

    def _system_turn(self, fields: Fields, first: Turn) -> list[Turn]:
        """A system turn that the conversation has itself comes before the column, which is then named as unused."""
        system = fields.peek("system")
        if not isinstance(system, str) or is_empty(system):
            return []
        if first["role"] in ("system", "developer"):
            if first["content"].strip() == system.strip():
                fields.take("system")
            return []
        return [{"role": "system", "content": checked_text(fields.take("system"), fields.row, "'system'")}]

    def _add_reasoning(self, answer: Turn, fields: Fields) -> None:
        reasoning = fields.peek("reasoning")
        has_its_own = answer.get("reasoning_content") or "</think>" in answer["content"]
        if isinstance(reasoning, str) and not is_empty(reasoning) and not has_its_own:
            answer |= dict.fromkeys(REASONING_KEYS, checked_text(fields.take("reasoning"), fields.row, "'reasoning'"))

    def _variables(self, fields: Fields) -> dict[str, Any]:
        variables = _parsed(fields, "chat_template_kwargs")
        if variables is None:
            return {}
        if not isinstance(variables, Mapping):
            fix = 'write it as {"enable_thinking": false}'
            raise fields.row.error(f"'chat_template_kwargs' is {shown(variables)}, not a mapping", fix)
        return {name: value for name, value in variables.items() if value is not None}

    def _note_empty_turns(self, conversation: Conversation) -> None:
        where = conversation.row.where
        for number, turn in enumerate(conversation.turns):
            if not is_empty(turn["content"]) or turn.get("tool_calls"):
                continue
            if turn["role"] == "user":
                self._findings.add("a question is empty", where)
            elif number in conversation.learnt:
                advice = "remove those rows unless that is meant"
                self._findings.add("an answer is empty, which teaches the model to say nothing", where, advice)


def _parsed(fields: Fields, part: str) -> Any:
    """The value of an optional column that a table holds as JSON text, or None if it is empty."""
    value = fields.take(part)
    return None if is_empty(value) else fields.row.unquoted(value, part)


def spells_turns(text: str) -> bool:
    """A table's cell holds turns as JSON. An answer may be JSON too, such as `[{"from": "Ayr", "to": "Brill"}]`."""
    return bool(_OPENS_LIKE_TURNS.match(text) and _NAMES_A_SPEAKER.search(text) and _HAS_CONTENT.search(text))
