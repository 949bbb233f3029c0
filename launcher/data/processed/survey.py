"""What the rows say of the model, which must be known before it is built: its classes, and whether it sees images."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.config import tasks
from launcher.config.changes import changed
from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.cache import cache_root, cached
from launcher.data.columns import Columns, Fields, is_empty
from launcher.data.conversations import ConversationReader
from launcher.data.findings import Findings, listed
from launcher.data.mixture import training_sources
from launcher.data.processed.classes import NAME_CLASSES, choose_classes, class_names, labels_in
from launcher.data.processed.classifiers import ClassEncoder
from launcher.data.processed.encoder import ANSWERS, header_of
from launcher.data.processed.opening import ENCODERS, files_of
from launcher.data.processed.row_files import RowFiles
from launcher.data.tool_calls import Turn
from launcher.data.turns import IMAGE
from launcher.errors import Problem, RequestError
from launcher.models.tasks import described, saved_task
from launcher.objectives.base import objective_class


def with_classes(config: Config) -> Config:
    """With `model.config.id2label`, if a classifier reads files and the request does not name its classes."""
    model, data = config.model, config.data
    if model.task not in tasks.CLASSIFIERS or not (data.path or data.mixture) or "id2label" in model.config:
        return config
    values, count = described(model), model.config.get("num_labels")
    own = class_names(values) if saved_task(values) == model.task else []
    if count == 1 or (count is None and len(own) == 1):
        return config
    sources = training_sources(data)
    found = [_labels_of(config, source, key) for source, key in sources]
    classes = choose_classes(found, own if count in (None, len(own)) else [], count if isinstance(count, int) else 2)
    if len(classes) < 2:
        cause = f"all rows have the label {classes[0]!r}" if classes else "there are no rows with a label"
        raise RequestError(Problem(sources[0][1] if sources else "data", cause, f"name other data; {NAME_CLASSES}"))
    if count not in (None, len(classes)):
        cause = f"is {count}, and the data has {len(classes):,} classes: {listed(classes)}"
        fix = f"leave it out, or make a script's model with num_labels={len(classes)}; {NAME_CLASSES}"
        raise RequestError(Problem("model.config.num_labels", cause, fix))
    names = {str(number): name for number, name in enumerate(classes)}
    return changed(config, {"model.config": model.config | {"id2label": names}})


def files_are_of(task: str, config: Config) -> bool:
    """Whether the rows hold what the task has beyond text: an image in any, or a label or a target in the first.

    What is wrong with a source is left to the checks that report all problems together.
    """
    data = config.data
    if (
        task not in ENCODERS
        or not (data.path or data.mixture)
        or objective_class(config.objective).rows_per_example > 1
    ):
        return False
    with suppress(RequestError):
        for given, key in training_sources(data):
            # Those checks look at this folder only once the task is known to have files.
            source = replace(given, media_dir=None)
            if task == tasks.IMAGE_TEXT and source.kind == "chat" and _has_an_image(config, source, key):
                return True
            if task != tasks.IMAGE_TEXT and source.kind == "text" and _has_an_answer(task, source, key):
                return True
    return False


def _has_an_answer(task: str, source: SourceConfig, key: str) -> bool:
    columns = Columns(ENCODERS[task].usual, source, Findings())
    with closing(RowFiles(source, key).rows(header_of(columns), Findings())) as rows:
        return any(columns.of(row).column(part) for row, _ in islice(rows, 1) for part in ANSWERS)


def _labels_of(config: Config, source: SourceConfig, key: str) -> dict[str, Any]:
    encoder, files = ENCODERS[config.model.task], files_of(config, source, key)
    assert issubclass(encoder, ClassEncoder)
    columns = Columns(encoder.usual, source, Findings(), fixed=ANSWERS)

    def survey(_: Path) -> dict[str, Any]:
        with closing(files.rows(header_of(columns), Findings())) as rows:
            return labels_in((row, label) for row, _ in rows for label in encoder.labels(columns.of(row)))

    return _once(config, files, [config.model.task, columns.chosen], survey)


class _ImageSpotter(ConversationReader):
    has_image = False

    def _place_images(self, turns: list[Turn], fields: Fields) -> None:
        self.has_image = any(IMAGE in turn for turn in turns) or not is_empty(fields.peek("images"))


def _has_an_image(config: Config, source: SourceConfig, key: str) -> bool:
    files, reader = RowFiles(source, key), _ImageSpotter(source, Findings())

    def survey(_: Path) -> dict[str, Any]:
        with closing(files.rows(reader.needed, Findings())) as rows:
            for row, _folder in rows:
                reader.read(row)
                if reader.has_image:
                    break
        return {"has_image": reader.has_image}

    return _once(config, files, [tasks.IMAGE_TEXT, reader.columns.chosen], survey)["has_image"]


def _once(config: Config, files: RowFiles, key: object, survey: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    return cached(cache_root(config.data.cache_dir), ["survey", files.identity(), key], survey)[1]
