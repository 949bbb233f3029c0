"""What the rows say of the model, which must be known before it is built: its classes, and whether it sees images."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.cache import cache_root, cached
from launcher.data.columns import Columns, Fields, is_empty
from launcher.data.conversations import ConversationReader
from launcher.data.findings import Findings
from launcher.data.processed.classes import choose_classes, labels_in
from launcher.data.processed.classifiers import ClassEncoder
from launcher.data.processed.encoder import header_of
from launcher.data.processed.opening import ENCODERS, files_of
from launcher.data.processed.row_files import RowFiles
from launcher.data.tool_calls import Turn
from launcher.data.turns import IMAGE
from launcher.errors import Problem, RequestError

KeyedSource = tuple[SourceConfig, str]
"""With the config key of its path."""


def find_classes(config: Config, sources: Sequence[KeyedSource], own: Sequence[str]) -> list[str]:
    """`own` are the classes of the head that the model comes with."""
    found = [_labels_of(config, source, key) for source, key in sources]
    classes = choose_classes(found, own)
    if len(classes) < 2:
        cause = f"all rows have the label {classes[0]!r}" if classes else "there are no rows with a label"
        fix = "name other data, or all classes with model.labels=[A,B,...]"
        raise RequestError(Problem(sources[0][1], cause, fix))
    return classes


def holds_images(config: Config, sources: Sequence[KeyedSource]) -> bool:
    """What is wrong with a source is left for those checks to say that report all problems together."""
    for source, key in sources:
        with suppress(RequestError):
            if source.kind == "chat" and _has_an_image(config, source, key):
                return True
    return False


def _labels_of(config: Config, source: SourceConfig, key: str) -> dict[str, Any]:
    encoder, files = ENCODERS[config.model.task], files_of(config, source, key)
    assert issubclass(encoder, ClassEncoder)
    columns = Columns(encoder.usual, source, Findings())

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
