"""Preference rows -> the tokens of each chosen row and then of its rejected one, as TRL's `DPOTrainer` makes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.config.schema.data import SourceConfig
from launcher.data.arrays import Ints
from launcher.data.chat import ChatEncoder
from launcher.data.columns import Columns, Fields, is_empty
from launcher.data.conversations import CHAT_COLUMNS, Conversation, ConversationReader, spells_turns
from launcher.data.corpus import EncodedRow
from launcher.data.dataset import IGNORED, Tokens
from launcher.data.encoders import TokenEncoder, check_tokenizer_fits, checked_text
from launcher.data.findings import Findings
from launcher.data.pairs import why_incomparable
from launcher.data.rendering import OTHER_TEMPLATE, render
from launcher.data.replies import ReplyFinder
from launcher.data.rows import PAIR_FIX, Row, missing_column, shown
from launcher.data.template import TemplateError
from launcher.data.tokenizer import Tokenizer

SIDES = ("chosen", "rejected")
_SIDE_COLUMNS = {"chosen": ("chosen", "chosen_response", "response_chosen"), "rejected": CHAT_COLUMNS["rejected"]}
_ONLY_IN_CHATS = ("input", "context", "system", "history", "tools", "chat_template_kwargs", "role", "content")
_PAIR_COLUMNS = {
    **_SIDE_COLUMNS,
    # ShareGPT's pairs have their prompt where its chats have their turns.
    "prompt": tuple(dict.fromkeys(["prompt", *CHAT_COLUMNS["prompt"], *CHAT_COLUMNS["messages"]])),
    **{part: CHAT_COLUMNS[part] for part in _ONLY_IN_CHATS},
}


class PairReader(ConversationReader):
    def __init__(self, source: SourceConfig, findings: Findings) -> None:
        self.columns = Columns(_PAIR_COLUMNS, source, findings)
        self.needed = self.columns.names["chosen"] or ("chosen",)
        self._learn, self._findings = "assistant", findings

    def conversations(self, fields: Fields, answers: list[Any]) -> tuple[list[Conversation], int]:
        """The two whole conversations, and how many turns of each are the prompt."""
        row = fields.row
        sides = [self._as_turns(answer, "assistant", fields) for answer in answers]
        bare = [not turns or self._is_only_an_answer(turns, row) for turns in sides]
        if bare[0] != bare[1] and not _holds_turns(fields.peek("prompt")):
            fix = "write both as answers to a 'prompt', or both as whole conversations"
            raise row.error(f"'{SIDES[bare.index(False)]}' is a whole conversation, and the other only an answer", fix)
        if all(bare) and fields.column("prompt") is None and fields.column("input") is None:
            fix = "name it with data.columns.prompt=NAME; if each text holds its own prompt, use data=text"
            raise row.error(f"the answers have no column 'prompt' among {shown(list(row.value), 200)}", fix)
        if all(bare) or _holds_turns(fields.peek("prompt")):
            asked = self._request(fields)
            if not all(turns[: len(asked)] == asked for turns in sides):
                both = [self.conversation(fields, asked, turns) for turns in sides]
                return both, len(both[0].turns) - len(sides[0])
        both = [self.conversation(fields, [], turns) for turns in sides]
        shared = _prompt_length(both[0].turns, both[1].turns)
        if any(turn["content"] == fields.peek("prompt") for turn in both[0].turns[:shared]):
            fields.take("prompt")
        return both, shared


class PairEncoder(ChatEncoder):
    """Turns go through the chat template. Plain texts are joined as they are, but `data=chat` makes turns of them."""

    _reader_class = PairReader
    _reader: PairReader

    def __init__(self, tokenizer: Tokenizer, source: SourceConfig, vocab_size: int) -> None:
        super().__init__(tokenizer, source, vocab_size)
        self._is_chat = source.kind == "chat"

    def identity(self) -> object:
        return ["pairs", self._is_chat, super().identity()]

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        for row in rows:
            fields = self._reader.columns.of(row)
            answers = _take_sides(fields)
            if any(map(holds_token_ids, answers)):
                raise row.error("the pair holds token ids, not text or turns", "use data=tokens")
            if self._is_chat or any(map(_holds_turns, [fields.peek("prompt"), *answers])):
                conversations, shared = self._reader.conversations(fields, answers)
                if not shared:
                    self.findings.add("the two conversations share no prompt, so all of each is scored", row.where)
                sides = [self._from_turns(conversation, shared) for conversation in conversations]
            else:
                sides = self._from_texts(fields, answers)
            fields.note_unused()
            # A token may span the prompt's end. The answers start where either row first departs from the prompt.
            start = min(_shared_length(prompt, whole) for prompt, whole in sides)
            pair = []
            for _, input_ids in sides:
                check_tokenizer_fits(input_ids, self._vocab_size, row, self._tokenizer)
                pair.append(Tokens(input_ids, np.where(np.arange(len(input_ids)) < start, IGNORED, input_ids)))
            yield from _if_comparable(pair, row, self.findings)

    def _from_texts(self, fields: Fields, answers: list[Any]) -> list[tuple[Ints, Ints]]:
        """For each side, the tokens of the prompt alone and those of the whole row."""
        row = fields.row
        texts = [checked_text(answer, row, f"'{side}'") for side, answer in zip(SIDES, answers, strict=True)]
        if fields.peek("prompt") is not None:
            prompt = checked_text(fields.take("prompt"), row, "the prompt")
        else:
            shared = _prompt_length(*texts)
            # A blank belongs to the word that follows it.
            if texts[0][:shared].endswith(" ") and texts[0][shared] != texts[1][shared]:
                shared -= 1
            prompt, texts = texts[0][:shared], [text[shared:] for text in texts]
        if any(map(is_empty, texts)):
            self.findings.add("an answer is empty", row.where, "remove those rows unless that is meant")
        if self._tokenizer.is_bytes:
            alone, *wholes = self._tokenizer.encode([prompt, *(prompt + text for text in texts)])
        else:
            loaded = self._tokenizer.loaded
            end = loaded.eos_token or ""
            encoded = loaded([prompt, *(prompt + text.removesuffix(end) + end for text in texts)], verbose=False)
            alone, *wholes = (np.array(ids, np.int64) for ids in encoded["input_ids"])
        return [(alone, whole) for whole in wholes]

    def _from_turns(self, conversation: Conversation, shared: int) -> tuple[Ints, Ints]:
        """The tokens of the first `shared` turns with the generation prompt, and those of all turns."""
        row = conversation.row
        if len(conversation.turns) == shared:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        if any(number >= shared for number in conversation.masked):
            self.findings.add("a turn's weight is not used, since all that follows the prompt is scored", row.where)
        if self._tokenizer.is_bytes:
            opened = [*conversation.turns[:shared], {"role": "assistant", "content": ""}]
            return self._as_bytes(replace(conversation, turns=opened))[0][:-1], self._as_bytes(conversation)[0]
        conversation = replace(conversation, learnt=frozenset(n for n in conversation.learnt if n >= shared))
        rendering = render(self._template_for(conversation), conversation)
        rendering.check_replies_are_written()
        self._note_omissions(rendering)
        replies = list(ReplyFinder(rendering.template, rendering.spans, rendering.render).replies(frozenset()))
        self._count_stops([reply.stop for reply in replies[-1:]], row)
        try:
            asked = rendering.conversation.turns[:shared]
            prompt = rendering.render(asked, add_generation_prompt=True) if asked else ""
        except TemplateError as error:
            fix = "change the row to suit the template, or set data.chat_template=FILE"
            raise row.error(f"the chat template fails on the prompt alone: {error}", fix) from error
        if not rendering.spans.text.startswith(prompt):
            what = "the chat template writes the prompt differently once it is answered, so scoring starts there"
            self.findings.add(what, row.where, OTHER_TEMPLATE)
        alone, whole = self._tokenizer.encode([prompt, rendering.spans.text])
        return alone, whole


class TokenPairEncoder(TokenEncoder):
    """`{"chosen": ROW, "rejected": ROW}`, where each is a row of `data=tokens`."""

    def __init__(self, source: SourceConfig, vocab_size: int, numbers: tuple[str, ...]) -> None:
        outer = {part: name for part, name in source.columns.items() if part in SIDES}
        inner = {part: name for part, name in source.columns.items() if part not in SIDES}
        super().__init__(replace(source, columns=inner), vocab_size, numbers)
        self._sides = Columns(_SIDE_COLUMNS, replace(source, column=None, columns=outer), self.findings)
        self.columns = self._sides.names["chosen"] or ("chosen",)

    def identity(self) -> object:
        return ["pairs", self._sides.chosen, super().identity()]

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        for row in rows:
            fields, pair = self._sides.of(row), []
            for side, value in zip(SIDES, _take_sides(fields), strict=True):
                is_cell = isinstance(value, str) and value.lstrip().startswith(("{", "["))
                given = row.unquoted(value, side) if is_cell else value
                if isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], Mapping)):
                    raise row.error(f"'{side}' holds text or turns, not token ids", "use data=text or data=chat")
                pair.append(self._encode(Row(f"{row.where}, '{side}'", given)).tokens())
            fields.note_unused()
            yield from _if_comparable(pair, row, self.findings)


def holds_token_ids(side: Any) -> bool:
    if isinstance(side, Mapping):
        return "input_ids" in side
    return hasattr(side, "tolist") or (isinstance(side, list | tuple) and bool(side) and type(side[0]) is int)


def _take_sides(fields: Fields) -> list[Any]:
    row = fields.row
    if not fields.has_columns:
        raise row.error(f"{shown(row.value)} has no columns 'chosen' and 'rejected'", PAIR_FIX)
    for side in SIDES:
        if fields.column(side) is None:
            raise missing_column(row.where, side, list(row.value))
        if fields.peek(side) is None:
            raise row.error(f"'{fields.column(side)}' is null", "give the row both answers, or remove it")
    return [fields.take(side) for side in SIDES]


def _if_comparable(pair: list[Tokens], row: Row, findings: Findings) -> Iterator[EncodedRow]:
    if why := why_incomparable(*pair):
        findings.add(f"pairs with nothing to compare are left out: {why}", row.where)
    else:
        yield from map(EncodedRow.of, pair)


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list | Mapping) or (isinstance(value, str) and spells_turns(value))


def _shared_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def _prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """An implicit prompt is the characters or turns that both open with. It leaves each at least one."""
    most = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((at for at in range(most) if chosen[at] != rejected[at]), most)
