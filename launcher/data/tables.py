"""Rows through `datasets`: Parquet, Arrow and the hub. It is imported only when there is something to tokenise."""

import glob
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from launcher.config.schema.data import SourceConfig
from launcher.data.files import FORMATS, not_found, suffix_of
from launcher.data.progress import progress
from launcher.data.rows import Row, check_nesting
from launcher.errors import Problem, RequestError

_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def hub_id(typed: str) -> str | None:
    """The dataset that a path which matches no file may stand for. A mistyped file name is not sent to the hub."""
    if typed.startswith(_PREFIX):
        return typed.removeprefix(_PREFIX)
    path = Path(typed)
    return typed if _HUB_ID.fullmatch(typed) and suffix_of(path) not in FORMATS and not path.parent.exists() else None


def table_rows(file: Path, builder: str, on_read: Callable[[int], None]) -> Iterator[Row]:
    from datasets import IterableDataset
    from pyarrow.parquet import read_metadata

    unread = file.stat().st_size
    try:
        if builder == "parquet":
            row_bytes = unread // max(read_metadata(file).num_rows, 1)
            rows = IterableDataset.from_parquet(glob.escape(str(file.absolute())), batch_size=256)
        else:
            row_bytes, rows = 0, IterableDataset.from_file(str(file))
        for number, columns in enumerate(rows, start=1):
            on_read(row_bytes)
            unread -= row_bytes
            yield _row(f"{file}, row {number}", columns)
    except RequestError:
        raise
    except Exception as error:
        cause = f"cannot be read as {builder.title()}: {_first_line(error)}"
        raise RequestError(Problem(str(file), cause, "check that the file is whole")) from error
    on_read(unread)


def hub_rows(name: str, source: SourceConfig, key: str) -> Generator[Row, None, None]:
    """Streamed, so that the tokens are the only copy on disk."""
    import datasets

    number = 0
    try:
        rows = datasets.load_dataset(name, source.subset, split=source.split, revision=source.revision, streaming=True)
        size = getattr((rows.info.splits or {}).get(source.split), "num_examples", None)
        with progress(f"Tokenising {name}", size or None) as advance:
            for number, columns in enumerate(rows, start=1):
                advance(1)
                yield _row(f"{name}, row {number}", columns)
    except RequestError:
        raise
    except ValueError as error:
        fix = "check data.subset and data.split against the dataset's page"
        raise RequestError(Problem(key, f"the hub dataset {name}: {_first_line(error, 3)}", fix)) from error
    except Exception as error:
        if number:
            cause = f"the hub dataset {name} broke off after row {number}: {_first_line(error)}"
            raise RequestError(Problem(key, cause, "check the connection, and start again")) from error
        raise not_found(name, key, f", and the hub gave no such dataset ({_first_line(error)})") from error


def _row(where: str, columns: dict[str, object]) -> Row:
    check_nesting(columns, where)
    return Row(where, columns)


def _first_line(error: Exception, lines: int = 1) -> str:
    return " ".join(str(error).strip().splitlines()[:lines]) or type(error).__name__
