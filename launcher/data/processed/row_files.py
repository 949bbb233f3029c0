"""The rows of one source, each with the folder from which its paths start."""

from collections.abc import Collection, Generator, Sequence
from io import StringIO
from pathlib import Path

from launcher.config.schema.data import SourceConfig
from launcher.data import hub, readers
from launcher.data.cache import digest, identify
from launcher.data.findings import Findings
from launcher.data.formats import suffix_of
from launcher.data.processed.class_folders import find_class_folders
from launcher.data.processed.classes import ClassName
from launcher.data.processed.encoder import PlacedRow
from launcher.data.progress import progress
from launcher.data.rows import Row
from launcher.data.sources import DEFAULT_NAME, default_text, find_source, read_file, unused_file_keys
from launcher.errors import Problem, RequestError


class RowFiles:
    def __init__(self, source: SourceConfig, key: str, by_class: bool = False) -> None:
        """`key` is the config key of the path, for messages. With `by_class`, it may be a folder of images."""
        self._source, self._key, self.name = source, key, source.path or DEFAULT_NAME
        self._by_class = find_class_folders(source, key) if by_class else None
        if self._by_class and (source.column or source.columns):
            cause = f"{source.path} has a folder for each class, and no columns"
            raise RequestError(Problem("data.column" if source.column else "data.columns", cause, "leave it out"))
        if self._by_class:
            self.files, self._notes = self._by_class.images, self._by_class.notes
        else:
            self.files, self._notes = find_source(source, key)
        self._media_dir = Path(source.media_dir).expanduser() if source.media_dir else None
        if self._media_dir and not self._media_dir.is_dir():
            cause = f"there is no folder {source.media_dir}"
            raise RequestError(Problem("data.media_dir", cause, "name the folder from which the rows' paths start"))

    def identity(self) -> object:
        source = self._source
        if self._by_class:
            return [self._by_class.root.absolute(), digest(self.files)]
        if source.path is None:
            return digest(default_text())
        folders = [self._folder_of(file).absolute() for file in self.files or [Path()]]
        if not self.files:
            return [source.path, source.subset, source.split, source.revision, folders]
        return [identify(self.files), list(map(suffix_of, self.files)), source.encoding, source.csv_quotes, folders]

    def notes(self, attached: Collection[str]) -> list[str]:
        """`attached` are the files that the rows name."""
        source, notes = self._source, self._notes
        if self._by_class:
            given = [name for name in ("subset", "revision", "media_dir") if getattr(source, name)]
            return [*notes, *(f"data.{name} is not used, since the folders say all" for name in given)]
        if notes and attached:
            notes = find_source(source, self._key, attached).notes
        return notes if self._key == "data.validation_path" else [*notes, *unused_file_keys(source, self.files)]

    def rows(self, header: Sequence[str], findings: Findings) -> Generator[PlacedRow, None, None]:
        source = self._source
        if self._by_class:
            with progress(f"Checking {self.name}", len(self.files)) as advance:
                for file in self.files:
                    label = ClassName(file.relative_to(self._by_class.root).parts[0])
                    yield Row(str(file), {"image": {"path": file.absolute()}, "label": label}), Path()
                    advance(1)
        elif source.path is None:
            yield from ((row, Path()) for row in readers.text_rows(StringIO(default_text()), Path(DEFAULT_NAME)))
        elif not self.files:
            rows = hub.hub_rows(hub.hub_id(source.path) or source.path, source, self._key)
            yield from ((row, self._folder_of(Path())) for row in rows)
        else:
            with progress(f"Checking {self.name}", sum(file.stat().st_size for file in self.files)) as advance:
                for file in self.files:
                    folder = self._folder_of(file)
                    yield from ((row, folder) for row in read_file(file, source, header, findings, advance))

    def _folder_of(self, file: Path) -> Path:
        return self._media_dir or file.parent
