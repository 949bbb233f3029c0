"""Rows from a dataset on the hub. It is streamed, so that the tokens are the only copy on disk."""

import re
from collections.abc import Generator
from itertools import islice
from pathlib import Path

from launcher.config.schema.data import SourceConfig
from launcher.data.files import not_found
from launcher.data.formats import FORMATS, suffix_of
from launcher.data.progress import progress
from launcher.data.rows import Row
from launcher.data.tables import table_row, undecoded
from launcher.errors import Problem, RequestError, first_line

_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SLICE = re.compile(r"([^\[]+)\[(-?\d+%?)?:(-?\d+%?)?\]")
_OFFLINE = re.compile("Connect|Offline|Timeout|Proxy")


def hub_id(typed: str) -> str | None:
    """The dataset that a path which matches no file may stand for. A mistyped file name is not sent to the hub."""
    if typed.startswith(_PREFIX):
        return typed.removeprefix(_PREFIX)
    path = Path(typed)
    return typed if _HUB_ID.fullmatch(typed) and suffix_of(path) not in FORMATS and not path.parent.exists() else None


def hub_rows(name: str, source: SourceConfig, key: str) -> Generator[Row, None, None]:
    import datasets

    sliced = _SLICE.fullmatch(source.split)
    split, *edges = sliced.groups() if sliced else (source.split, None, None)
    number = 0
    try:
        rows = datasets.load_dataset(name, source.subset, split=split, revision=source.revision, streaming=True)
        size = getattr((rows.info.splits or {}).get(split), "num_examples", None) or None
        first, last = (_row_at(edge, size, name) for edge in edges)
        total = size if last is None else last
        with progress(f"Tokenising {name}", total and total - (first or 0)) as advance:
            for number, columns in islice(enumerate(undecoded(rows), start=1), first, last):
                advance(1)
                yield table_row(f"{name}, row {number}", columns, rows.features)
    except RequestError:
        raise
    except Exception as error:
        raise _explained(error, name, key, number) from error


def _row_at(edge: str | None, size: int | None, name: str) -> int | None:
    """One end of a slice such as `train[:10%]`."""
    if edge is None:
        return None
    if edge.isdigit():
        return int(edge)
    if size is None:
        cause = f"{name} does not say how many rows it has, so '{edge}' cannot be worked out"
        raise RequestError(Problem("data.split", cause, "count rows from the start, as in train[:1000]"))
    row = round(int(edge[:-1]) * size / 100) if edge.endswith("%") else int(edge)
    return max(size + row, 0) if edge.startswith("-") else row


def _explained(error: Exception, name: str, key: str, rows_read: int) -> RequestError:
    said = first_line(error)
    status = getattr(getattr(error, "response", None), "status_code", None)
    download = f"`hf download {name} --repo-type dataset --local-dir FOLDER`, and set {key}=FOLDER"
    if rows_read:
        cause = f"the hub dataset {name} broke off after row {rows_read}: {said}"
        fix = f"start again; on a poor connection, fetch it first with {download}"
    elif status == 429 or "Too Many Requests" in said:
        cause, fix = f"the hub has had too many requests from here: {said}", "wait, or log in with `hf auth login`"
    elif "is a gated" in str(error) or type(error).__name__ == "GatedRepoError":
        cause, fix = f"the hub dataset {name} is gated", "ask for access on its page, then run `hf auth login`"
    elif any(_OFFLINE.search(kind.__name__) for kind in type(error).__mro__):
        cause = f"no file matches {name}, and the hub cannot be reached: {said}"
        fix = f"where there is a network, run {download}"
    elif isinstance(error, ValueError):
        cause = f"the hub dataset {name}: {' '.join(str(error).strip().splitlines()[:3]) or said}"
        fix = "check data.subset and data.split against the dataset's page"
    else:
        return not_found(name, key, f", and the hub gave no such dataset ({said})")
    return RequestError(Problem(key, cause, fix))
