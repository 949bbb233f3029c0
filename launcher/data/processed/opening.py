"""A task -> its encoder, and a source of its rows."""

from collections.abc import Iterator

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.processed.classifiers import LabelledImages, LabelledTexts, TaggedWords
from launcher.data.processed.encoder import TaskEncoder
from launcher.data.processed.image_chats import ImageChats
from launcher.data.processed.row_files import RowFiles
from launcher.data.processed.source import ProcessedRows
from launcher.data.processed.speech import Transcripts
from launcher.data.processed.texts import MaskedTexts, TextsWithTargets
from launcher.data.sources import CHAT_KEYS
from launcher.errors import Problem, RequestError, collect, refuse

ENCODERS: dict[str | None, type[TaskEncoder]] = {
    tasks.IMAGE_TEXT: ImageChats,
    tasks.SEQUENCE_CLASSIFICATION: LabelledTexts,
    tasks.TOKEN_CLASSIFICATION: TaggedWords,
    tasks.IMAGE_CLASSIFICATION: LabelledImages,
    tasks.MASKED_LM: MaskedTexts,
    tasks.SEQ2SEQ: TextsWithTargets,
    tasks.SPEECH: Transcripts,
}
PROCESSED_KEYS = ("processor", "augment", "mask_probability", "workers", "media_dir")
"""The keys of `data` that mean nothing to a causal LM."""


def open_processed(config: Config, source: SourceConfig, key: str, vocab_size: int) -> ProcessedRows:
    """`key` is the config key of the source's path, for messages."""
    problems: list[Problem] = []
    with collect(problems):
        files = files_of(config, source, key)
    with collect(problems):
        encoder = ENCODERS[config.model.task](config, source, vocab_size)
    refuse(problems)
    rows = ProcessedRows(encoder, files, key)
    if key == "data.validation_path":
        return rows.for_validation()
    unread = [name for name in (*PROCESSED_KEYS, *CHAT_KEYS, "long_rows") if name not in ("processor", *encoder.keys)]
    for note in unused_keys(config, source, unread):
        rows.report = rows.report.with_warning(note)
    return rows


def files_of(config: Config, source: SourceConfig, key: str) -> RowFiles:
    task = config.model.task
    kind = "chat" if task == tasks.IMAGE_TEXT else "text"
    if source.kind != kind:
        cause = f"model.task={task} does not read data={source.kind}"
        fix = "use data=chat" if kind == "chat" else "leave data= out, or give the model's arguments with data._target_"
        raise RequestError(Problem("data", cause, fix))
    if not source.path and task != tasks.MASKED_LM:
        raise RequestError(Problem(key, f"model.task={task} has no default data", f"add {key}=PATH"))
    return RowFiles(source, key, by_class=task == tasks.IMAGE_CLASSIFICATION)


def unused_keys(config: Config, source: SourceConfig, names: list[str] | tuple[str, ...]) -> Iterator[str]:
    defaults = DataConfig()
    for name in names:
        if getattr(source if hasattr(source, name) else config.data, name) != getattr(defaults, name):
            yield f"data.{name} is not used, since it is not for model.task={config.model.task or tasks.CAUSAL_LM}"
