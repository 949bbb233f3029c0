"""Conversations -> tokens, with labels on what the assistant says, through the token that stops it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema.data import SourceConfig
from launcher.data.arrays import Ints
from launcher.data.conversations import Conversation, ConversationReader
from launcher.data.corpus import CorpusShape, EncodedRow
from launcher.data.dataset import IGNORED, Chat
from launcher.data.encoders import Encoder, check_tokenizer_fits
from launcher.data.findings import Findings
from launcher.data.rendering import OTHER_TEMPLATE, Rendering, render
from launcher.data.replies import Reply, ReplyFinder
from launcher.data.rows import Row
from launcher.data.streams import open_text
from launcher.data.template import Template
from launcher.data.tokenizer import Tokenizer
from launcher.errors import Problem, RequestError

Mask = NDArray[np.bool_]

_MOST_REMEMBERED_KEYS = 1000


class MaskedChat(NamedTuple):
    text: str
    input_ids: Ints
    offsets: Ints
    """The characters at which each token starts and ends."""
    loss_mask: Mask


class ChatEncoder(Encoder):
    shape: CorpusShape = "rows"
    _reader_class = ConversationReader

    def __init__(self, tokenizer: Tokenizer, source: SourceConfig, vocab_size: int) -> None:
        self.findings = Findings()
        self._reader = self._reader_class(source, self.findings)
        self.columns = self._reader.needed
        self._tokenizer, self._vocab_size, self._learn = tokenizer, vocab_size, source.learn
        self._own_template = _read_template(source.chat_template, tokenizer) if source.chat_template else None
        self._today = _read_date(source.chat_date)
        self._templates: dict[str, Template] = {}
        self._rows_by_template: Counter[str] = Counter()
        self._stops: Counter[str] = Counter()
        self._keys_read: dict[tuple[str, str, str], bool] = {}

    def identity(self) -> object:
        settings = [self._reader.columns.chosen, self._own_template, self._learn, self._today]
        return ["chat", settings, self._tokenizer.identity(), self._vocab_size]

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        for row in rows:
            conversation = self._reader.read(row)
            if conversation is None:
                continue
            if not conversation.turns:
                yield EncodedRow(np.empty(0, np.int64))
                continue
            if self._tokenizer.is_bytes:
                input_ids, loss_mask = self._as_bytes(conversation)
            else:
                _, input_ids, _, loss_mask = self._through_template(conversation)
            check_tokenizer_fits(input_ids, self._vocab_size, row, self._tokenizer)
            yield EncodedRow(input_ids, np.where(loss_mask, input_ids, IGNORED))

    def finish(self) -> None:
        self._reader.columns.check_all_seen("role", "content")

    def chat(self) -> Chat | None:
        if not self._rows_by_template:
            return None
        ((source, _),) = self._rows_by_template.most_common(1)
        stops = [stop for stop, _ in self._stops.most_common() if stop not in self._templates[source].inner_marks]
        return Chat(source, self._tokenizer.loaded.convert_tokens_to_ids(stops))

    def _template_for(self, conversation: Conversation) -> Template:
        """A tokenizer may have one template for conversations with tools, and one for the others."""
        loaded = self._tokenizer.loaded
        try:
            source = loaded.get_chat_template(self._own_template, conversation.tools or None)
        except ValueError:
            fix = "use an instruct model's tokenizer (model.tokenizer=ID), or a template file (data.chat_template=FILE)"
            cause = f"the tokenizer {self._tokenizer.name} has no chat template"
            raise RequestError(Problem("data=chat", cause, fix)) from None
        if source not in self._templates:
            self._templates[source] = Template(loaded, source, self._today)
        self._rows_by_template[source] += 1
        return self._templates[source]

    def _through_template(self, conversation: Conversation) -> MaskedChat:
        rendering = render(self._template_for(conversation), conversation)
        rendering.check_replies_are_written()
        self._note_omissions(rendering)
        finder = ReplyFinder(rendering.template, rendering.spans, rendering.render)
        if rendering.template.has_generation_tags and self._learn != "all":
            return self._by_tags(rendering, finder)
        learnt, text = conversation.learnt, rendering.spans.text
        everything = self._learn == "all"
        # Under data.learn=all the mask is made from the replies that are not learnt, so those need exact starts.
        exact = frozenset(range(len(conversation.turns))) - learnt if everything else learnt
        replies = list(finder.replies(exact))
        if replies and replies[-1].lacks and replies[-1].turn in learnt:
            last, stop = replies[-1], rendering.template.mark.findall(replies[-1].lacks)[-1]
            text += last.lacks
            replies[-1] = last._replace(end=len(text), stop=stop)
            what = f"the chat template ends a reply only by opening the next turn, so {stop} is added after the last"
            self.findings.add(what, conversation.row.where)
        input_ids, offsets = self._tokenised(text)
        wanted = [reply for reply in replies if reply.turn in learnt]
        # A template may join two turns of the assistant's, and then only the second has to stop.
        joined = {reply.start for reply in wanted if reply.start < reply.end}
        stops = [reply.stop for reply in wanted if reply.stop or reply.end not in joined]
        self._count_stops(stops, conversation.row)
        if everything:
            unwanted = _covered(offsets, [(reply.start, reply.end) for reply in replies if reply.turn not in learnt])
            masked = [(start, end) for start, end, part in rendering.spans.in_order if part.turn in conversation.masked]
            return MaskedChat(text, input_ids, offsets, ~(unwanted | _covered(offsets, masked)))
        loss_mask = _covered(offsets, [(reply.start, reply.end) for reply in wanted])
        return MaskedChat(text, input_ids, offsets, loss_mask)

    def _by_tags(self, rendering: Rendering, finder: ReplyFinder) -> MaskedChat:
        """The template's `{% generation %}` tags say what is learnt, in the turns that the row wants learnt."""
        conversation = rendering.conversation
        input_ids, offsets = self._tokenised(rendering.spans.text)
        replies = list(finder.replies(frozenset()))
        unwanted = [(reply.floor, reply.ceiling) for reply in replies if reply.turn not in conversation.learnt]
        loss_mask = _covered(offsets, rendering.tagged, empty_tokens=False) & ~_covered(offsets, unwanted)
        self._note_untagged(rendering, offsets, loss_mask)
        stops = [_tagged_stop(reply, offsets, loss_mask) for reply in replies if reply.turn in conversation.learnt]
        self._count_stops(stops, conversation.row)
        return MaskedChat(rendering.spans.text, input_ids, offsets, loss_mask)

    def _tokenised(self, text: str) -> tuple[Ints, Ints]:
        """The tokens, and the characters at which each starts and ends."""
        encoded = self._tokenizer.loaded(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            fix = "use one that has a tokenizer.json"
            raise RequestError(Problem("model.tokenizer", "it cannot say which characters a token covers", fix))
        return np.array(encoded["input_ids"], np.int64), np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2)

    def _note_untagged(self, rendering: Rendering, offsets: Ints, loss_mask: Mask) -> None:
        conversation, token_ends = rendering.conversation, np.ascontiguousarray(offsets[:, 1])
        for start, end, part in rendering.spans.in_order:
            if part.turn not in conversation.learnt:
                continue
            first, last = np.searchsorted(token_ends, [start, end], side="right")
            if first < last and not loss_mask[first:last].any():
                what = f"a reply's {part.kind} is not learnt, as it is outside the template's {{% generation %}} tags"
                self.findings.add(what, conversation.row.where)

    def _count_stops(self, stops: Sequence[str | None], row: Row) -> None:
        self._stops.update(filter(None, stops))
        if None in stops:
            advice = "end each reply with {{ eos_token }} in the chat template, inside any {% generation %} tags"
            self.findings.add("a reply is learnt with no special token to stop it", row.where, advice)

    def _note_omissions(self, rendering: Rendering) -> None:
        conversation = rendering.conversation
        for what in rendering.omissions():
            self.findings.add(f"the chat template leaves out {what}", conversation.row.where, OTHER_TEMPLATE)
        for number, key in conversation.other_keys:
            kind = (rendering.template.source, conversation.turns[number]["role"], key)
            if kind not in self._keys_read and len(self._keys_read) < _MOST_REMEMBERED_KEYS:
                self._keys_read[kind] = rendering.reads_key(number, key)
            if not self._keys_read.get(kind):
                self.findings.add(f"the key {key!r} of a turn is not used", conversation.row.where)

    def _as_bytes(self, conversation: Conversation) -> tuple[Ints, Mask]:
        """The `bytes` tokenizer writes a turn as its role, a colon, a space, its content and a line end."""
        row, everything = conversation.row, self._learn == "all"
        data, loss_mask = bytearray(), bytearray()
        unwritten = [key for _, key in conversation.other_keys] + list(conversation.variables)
        if conversation.tools:
            unwritten.append("tools")
        for number, turn in enumerate(conversation.turns):
            if turn.get("tool_calls"):
                raise row.error("the `bytes` tokenizer has no way to write tool calls", "set model.tokenizer")
            if turn.get("reasoning_content"):
                unwritten.append("reasoning")
            role, content = f"{turn['role']}: ".encode(), f"{turn['content']}\n".encode()
            is_learnt = number in conversation.learnt or (everything and number not in conversation.masked)
            data += role + content
            loss_mask += bytes([everything]) * len(role) + bytes([is_learnt]) * len(content)
        for name in unwritten:
            self.findings.add(f"the `bytes` tokenizer leaves out {name!r}", row.where, "set model.tokenizer")
        return np.frombuffer(data, np.uint8).astype(np.int64), np.frombuffer(loss_mask, bool)


def _covered(offsets: Ints, spans: Sequence[tuple[int, int]], empty_tokens: bool = True) -> Mask:
    """The tokens that reach into any of `spans`, which are in order.

    Some tokenizers give a blank no width. transformers leaves such a token out at the start of a tagged span.
    """
    if not spans:
        return np.zeros(len(offsets), bool)
    (starts, ends), (span_starts, span_ends) = offsets.T, np.array(spans).T
    nearest = np.minimum(np.searchsorted(span_ends, starts, side="right"), len(spans) - 1)
    reaches_in = ends > span_starts[nearest]
    if empty_tokens:
        reaches_in |= starts >= span_starts[nearest]
    return (starts < span_ends[nearest]) & reaches_in


def _tagged_stop(reply: Reply, offsets: Ints, loss_mask: Mask) -> str | None:
    last_token = np.searchsorted(offsets[:, 0], reply.end) - 1
    return reply.stop if loss_mask[last_token] else None


def _read_template(file: str, tokenizer: Tokenizer) -> str:
    if tokenizer.is_bytes:
        raise RequestError(Problem("data.chat_template", "the `bytes` tokenizer takes none", "set model.tokenizer"))
    with open_text(Path(file).expanduser(), None, lambda _: None) as stream:
        return stream.read()


def _read_date(given: str) -> date:
    try:
        return date.fromisoformat(given)
    except ValueError:
        raise RequestError(Problem("data.chat_date", f"cannot be {given!r}", "write it as 2025-01-31")) from None
