"""Chats with images. What is learnt is found in the text, before the processor writes out each image's tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.arrays import Ints
from launcher.data.chat import ChatEncoder, MaskedChat
from launcher.data.conversations import CHAT_COLUMNS
from launcher.data.dataset import IGNORED, Chat
from launcher.data.processed.attachments import attachment_of
from launcher.data.processed.encoder import Item, PlacedRow, TaskEncoder
from launcher.data.processed.image_turns import ImageTurnReader
from launcher.data.processed.images import decode_image
from launcher.data.processed.records import RowRecord
from launcher.data.sources import CHAT_KEYS
from launcher.data.turns import IMAGE
from launcher.errors import first_line
from launcher.tables import plural

_MOST_REMEMBERED_CHARACTERS = 1 << 27


class _LabelledChat(NamedTuple):
    input_ids: Ints
    labels: Ints
    images_end: int
    """The place after the last image's last token."""


class _ChatsAsText(ChatEncoder):
    _reader_class = ImageTurnReader

    def records(self, rows: Iterable[PlacedRow]) -> Iterator[RowRecord]:
        for row, folder in rows:
            conversation = self._reader.read(row)
            if conversation is None:
                continue
            if not conversation.turns:
                self.findings.add("empty rows are left out", row.where)
                continue
            images = [image for turn in conversation.turns for image in turn.get(IMAGE, ())]
            attachments = [attachment_of(image, row, folder) for image in images]
            yield RowRecord(row.where, {"chat": self._through_template(conversation)}, attachments)


class ImageChats(TaskEncoder):
    usual = CHAT_COLUMNS
    parts = ("tokenizer", "image_processor")
    keys = ("long_rows", "workers", "media_dir", *CHAT_KEYS)
    attached = "image"

    def __init__(self, config: Config, source: SourceConfig) -> None:
        super().__init__(config, source)
        self._as_text = _ChatsAsText(self.processor, source, self.vocab_size)
        self.findings = self._as_text.findings
        self._expansions: dict[tuple[tuple[int, int], ...], list[str]] = {}
        """What stands for each image of a row, by their sizes. It spares most rows the processor before launch."""
        self._remembered = 0

    def identity(self) -> object:
        return [super().identity(), self._as_text.identity()]

    def header(self) -> tuple[str, ...]:
        return self._as_text.columns

    def records(self, rows: Iterable[PlacedRow]) -> Iterator[RowRecord]:
        return self._as_text.records(rows)

    def finish(self) -> None:
        self._as_text.finish()

    def chat(self) -> Chat | None:
        return self._as_text.chat()

    def measure(self, record: RowRecord) -> None:
        chat: MaskedChat = record.values["chat"]
        images = [decode_image(attachment, record) for attachment in record.attachments]
        self._check_placeholders(chat.text, record)
        input_ids, labels, images_end = self._labelled(chat, images, record)
        self.check_fits(input_ids, record)
        if len(input_ids) > self.seq_len:
            self.note_long(record)
        if images_end > self.seq_len and not record.is_dropped:
            cause = f"its images end at token {images_end:,}, so data.seq_len={self.seq_len} would cut them"
            fix = f"use data.seq_len={len(input_ids)} or more, smaller images (data.processor), or data.long_rows=drop"
            raise record.error(cause, fix)
        input_ids, labels = input_ids[: self.seq_len], labels[: self.seq_len]
        if not record.is_dropped and (labels[1:] == IGNORED).all():
            record.notes.append(("rows have nothing to learn from", ""))
        record.values = {"text": chat.text, "input_ids": input_ids.tolist(), "labels": labels.tolist()}

    def item(self, record: RowRecord, random: RandomState, is_training: bool) -> Item:
        images = [decode_image(attachment, record) for attachment in record.attachments]
        processed = self._process(record.values["text"], images, record)
        whole, kept = processed["input_ids"].shape[1], len(record.values["input_ids"])
        if processed["input_ids"][0, : self.seq_len].tolist() != record.values["input_ids"]:
            fix = "install the same transformers on every node, and delete the data's cache"
            raise record.error("the processor gives other tokens than when the data was checked", fix)
        of_images = self.processor.whole.image_processor.model_input_names
        item = {"labels": np.array(record.values["labels"], np.int64)}
        for name, tensor in processed.items():
            is_per_token = name not in of_images and name.endswith(("_ids", "_mask")) and tensor.shape[:2] == (1, whole)
            item[name] = (tensor[0, :kept] if is_per_token else tensor).numpy()
        return item

    def _check_placeholders(self, text: str, record: RowRecord) -> None:
        processor, images = self.processor.whole, len(record.attachments)
        others = [getattr(processor, f"{kind}_token", None) for kind in ("video", "audio")]
        for token in filter(None, [*others, getattr(self.processor.loaded, "image_token", None)]):
            if str(token) != self._placeholder and str(token) in text:
                raise record.error(f"its text spells {token}, which the model keeps for other inputs", "remove it")
        count = text.count(self._placeholder) if self._placeholder else images
        if count > images:
            cause = (
                f"it has {plural(images, 'image')}, and {self._placeholder} stands in its text {plural(count, 'time')}"
            )
            raise record.error(cause, "remove it from the turns, or name the column of images with data.columns.images")
        if count < images:
            fix = "put the images in the user's turns, or use a template that writes them (data.chat_template=FILE)"
            raise record.error(f"the chat template writes {count} of its {plural(images, 'image')}", fix)

    @property
    def _placeholder(self) -> str:
        return str(getattr(self.processor.whole, "image_token", None) or "")

    def _labelled(self, chat: MaskedChat, images: list[Any], record: RowRecord) -> _LabelledChat:
        sizes = tuple(image.size for image in images)
        if sizes in self._expansions:
            return self._expanded(chat, self._expansions[sizes])
        processed = self._process(chat.text, images, record, return_text_replacement_offsets=True)
        input_ids = processed["input_ids"][0].numpy()
        told = (processed.get("text_replacement_offsets") or [[]])[0]
        expansions = [each["replacement"] for each in told] or [self._placeholder] * len(images)
        if self._placeholder or not images:
            labelled = self._expanded(chat, expansions)
            if np.array_equal(labelled.input_ids, input_ids):
                if self._remembered < _MOST_REMEMBERED_CHARACTERS and (told or not images):
                    self._expansions[sizes] = expansions
                    self._remembered += sum(map(len, expansions))
                return labelled
        return _by_common_ending(chat, input_ids, record)

    def _expanded(self, chat: MaskedChat, expansions: list[str]) -> _LabelledChat:
        """A token is learnt if it covers the same characters as one that was, and none of an image's."""
        places = list(re.finditer(re.escape(self._placeholder), chat.text)) if expansions else []
        ends = [place.end() for place in places]
        gains = [0, *accumulate(len(expansion) - len(self._placeholder) for expansion in expansions)]

        def moved(character: int) -> int:
            return character + gains[bisect_right(ends, character)]

        remaining = iter(expansions)
        text = re.sub(re.escape(self._placeholder), lambda _: next(remaining), chat.text) if places else chat.text
        encoded = self.processor.loaded(text, return_offsets_mapping=True, verbose=False, **self._options(text))
        input_ids, offsets = np.array(encoded["input_ids"], np.int64), encoded["offset_mapping"]
        learnt = {(moved(start), moved(end)) for start, end in chat.offsets[chat.loss_mask].tolist()}
        loss_mask = np.array([offset in learnt for offset in offsets])
        token_starts, token_ends = np.array(offsets).T
        in_image = np.zeros(len(input_ids), bool)
        for place in places:
            in_image |= (token_ends > moved(place.start())) & (token_starts < moved(place.end()))
        images_end = int(np.flatnonzero(in_image).max(initial=-1)) + 1
        return _LabelledChat(input_ids, np.where(loss_mask & ~in_image, input_ids, IGNORED), images_end)

    def _options(self, text: str) -> dict[str, bool]:
        """Those with which the processor's own `apply_chat_template` calls it."""
        first = self.processor.loaded.bos_token
        return {"add_special_tokens": False} if first and text.startswith(first) else {}

    def _process(self, text: str, images: list[Any], record: RowRecord, **more: Any) -> Any:
        options = self._options(text) | more
        try:
            return self.processor.whole(text=text, images=[images] if images else None, return_tensors="pt", **options)
        except Exception as error:  # The processor is the model's own code.
            cause = f"the processor fails on it: {first_line(error)}"
            raise record.error(cause, "check its images and data.processor, or remove the row") from error


def _by_common_ending(chat: MaskedChat, input_ids: Ints, record: RowRecord) -> _LabelledChat:
    """For a processor that does not say what it wrote for an image. It leaves what follows the last one as it was."""
    shared = len(commonprefix([chat.input_ids[::-1].tolist(), input_ids[::-1].tolist()]))  # noqa: RUF071 (these are tokens)
    before, images_end = len(chat.input_ids) - shared, len(input_ids) - shared
    if chat.loss_mask[:before].any():
        cause = "some of what is learnt comes before an image, and this processor does not say where it puts those"
        raise record.error(cause, "put the images in the first turn, or use data.learn=last")
    loss_mask = np.concatenate([np.zeros(images_end, bool), chat.loss_mask[before:]])
    return _LabelledChat(input_ids, np.where(loss_mask, input_ids, IGNORED), images_end)
