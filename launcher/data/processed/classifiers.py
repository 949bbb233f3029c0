"""Rows with classes: a text, each word of a text, or an image."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState

from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.columns import Fields, is_empty
from launcher.data.dataset import IGNORED
from launcher.data.encoders import checked_text
from launcher.data.findings import listed
from launcher.data.processed.attachments import attachment_of
from launcher.data.processed.classes import Classes, class_names
from launcher.data.processed.encoder import Item, TaskEncoder, required, text_of
from launcher.data.processed.images import augmented, decode_image
from launcher.data.processed.records import RowRecord
from launcher.data.rows import shown
from launcher.models.tasks import described

_LABEL = ("label", "labels", "class", "category")


class ClassEncoder(TaskEncoder):
    def __init__(self, config: Config, source: SourceConfig) -> None:
        super().__init__(config, source)
        self.names = class_names(described(config.model))
        self.classes = Classes(self.names)

    def identity(self) -> object:
        return [super().identity(), self.names]

    def hints(self) -> list[str]:
        return [f"the classes, from 0: {listed(self.names, 10)}"] if len(self.names) > 1 else []

    @staticmethod
    def labels(fields: Fields) -> list[Any]:
        return [required(fields, "label")]

    def notes(self) -> Iterator[str]:
        return self.classes.notes()


class LabelledTexts(ClassEncoder):
    usual = {  # noqa: RUF012
        "text": ("text", "sentence", "sentence1", "premise", "question1"),
        "text_pair": ("text_pair", "sentence2", "hypothesis", "question2"),
        "label": _LABEL,
    }

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        record, text = RowRecord(fields.row.where, {}), text_of(fields, "text")
        pair = None if is_empty(fields.peek("text_pair")) else text_of(fields, "text_pair")
        label = self.classes.number(required(fields, "label"), fields.row)
        record.values = dict(self.tokenised(record, text=text, text_pair=pair)) | {"labels": label}
        return record


class TaggedWords(ClassEncoder):
    """A word's first token gets its label."""

    usual = {"words": ("tokens", "words"), "label": ("ner_tags", "tags", "labels", "pos_tags")}  # noqa: RUF012

    @staticmethod
    def labels(fields: Fields) -> list[Any]:
        return [tag for tag in _list_of(fields, "label") if tag != IGNORED]

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        row, record = fields.row, RowRecord(fields.row.where, {})
        words = [checked_text(word, row, "a word") for word in _list_of(fields, "words")]
        tags = [tag if tag == IGNORED else self.classes.number(tag, row) for tag in _list_of(fields, "label")]
        if len(words) != len(tags):
            raise row.error(f"it has {len(words)} words and {len(tags)} labels", "give each word one label")
        # As one text, since tokenizers that keep a word's space in its first token get that from a served model too.
        encoded = dict(self.tokenised(record, text=" ".join(words), return_offsets_mapping=True))
        if "offset_mapping" not in encoded:
            raise row.error("the tokenizer cannot say which word a token is of", "use one that has a tokenizer.json")
        ends = np.array(list(accumulate(len(word) + 1 for word in words))) - 1
        labels, labelled = [], set()
        for start, end in encoded.pop("offset_mapping"):
            word = int(np.searchsorted(ends, end))
            is_first = start < end and word not in labelled and end > ends[word] - len(words[word])
            labels.append(tags[word] if is_first else IGNORED)
            if is_first:
                labelled.add(word)
        if len(labelled) < len(words) and not record.notes:
            record.notes.append(("a word has no token, so its label is left out", ""))
        record.values = encoded | {"labels": labels}
        return record


class LabelledImages(ClassEncoder):
    usual = {"image": ("image", "img", "file_name", "image_path", "path", "file"), "label": _LABEL}  # noqa: RUF012
    parts = ("image_processor",)
    keys = ("augment", "workers", "media_dir")
    attached = "image"

    def drawing(self) -> object:
        return [super().drawing(), sorted(self.config.data.augment)]

    def identity(self) -> object:
        return [type(self).__name__, self.columns.chosen, self.names]

    def read(self, fields: Fields, folder: Path) -> RowRecord:
        row, image = fields.row, required(fields, "image")
        label = self.classes.number(required(fields, "label"), row)
        return RowRecord(row.where, {"labels": label}, [attachment_of(image, row, folder)])

    def measure(self, record: RowRecord) -> None:
        decode_image(record.attachments[0], record)

    def item(self, record: RowRecord, random: RandomState, is_training: bool) -> Item:
        image = decode_image(record.attachments[0], record)
        if is_training:
            image = augmented(image, self.config.data.augment, random)
        processed = self.processor.whole(images=[image], return_tensors="pt")
        item = {name: values[0].numpy() for name, values in processed.items()}
        return item | {"labels": np.array(record.values["labels"])}


def _list_of(fields: Fields, part: str) -> list[Any]:
    values = fields.row.unquoted(required(fields, part), str(fields.column(part)))
    if not isinstance(values, list):
        raise fields.row.error(
            f"'{fields.column(part)}' is {shown(values)}, not a list", "give one entry for each word"
        )
    return values
