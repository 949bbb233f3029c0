"""A task -> its encoder, and a source of its rows."""

from collections.abc import Iterator, Sequence

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.processed.classifiers import LabelledImages, LabelledTexts, TaggedWords
from launcher.data.processed.encoder import TaskEncoder
from launcher.data.processed.image_chats import ImageChats
from launcher.data.processed.row_files import RowFiles
from launcher.data.processed.rows import ProcessedRows
from launcher.data.processed.source import ProcessedSource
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


def is_processed(config: Config, source: SourceConfig) -> bool:
    """Of a config that has its task. A vision-language model reads plain text and tokens as any causal LM does."""
    return config.model.task in ENCODERS and (config.model.task != tasks.IMAGE_TEXT or source.kind == "chat")


def open_processed(config: Config, source: SourceConfig, key: str) -> ProcessedSource:
    """`key` is the config key of the source's path, for messages."""
    problems: list[Problem] = []
    with collect(problems):
        files = files_of(config, source, key)
    with collect(problems):
        encoder = ENCODERS[config.model.task](config, source)
    refuse(problems)
    rows = ProcessedRows(encoder, files, key)
    if key == "data.validation_path":
        return ProcessedSource(rows.for_validation())
    unread = [name for name in (*PROCESSED_KEYS, *CHAT_KEYS, "long_rows") if name not in ("processor", *encoder.keys)]
    return ProcessedSource(rows, list(unused_keys(config, source, unread)))


def files_of(config: Config, source: SourceConfig, key: str) -> RowFiles:
    task = config.model.task
    if task != tasks.IMAGE_TEXT and source.kind != "text":
        fix = "leave data= out, or give the model's own arguments with data._target_"
        raise RequestError(Problem("data", f"model.task={task} does not read data={source.kind}", fix))
    if not source.path and task != tasks.MASKED_LM:
        raise RequestError(Problem(key, f"model.task={task} has no default data", f"add {key}=PATH"))
    return RowFiles(source, key, by_class=task == tasks.IMAGE_CLASSIFICATION)


def unused_keys(config: Config, source: SourceConfig, names: Sequence[str]) -> Iterator[str]:
    defaults = DataConfig()
    for name in names:
        if getattr(source if hasattr(source, name) else config.data, name) != getattr(defaults, name):
            rows = "data._target_" if config.data._target_ else "rows of this kind"
            yield f"data.{name} is not used, since it is not for {rows}"
