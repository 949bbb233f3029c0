"""What the checkpoint commands share: their flags and the progress bar."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from launcher.checkpoint.destination import Destination
from launcher.checkpoint.stream import DEFAULT_MEMORY, LEAST_MEMORY, Stream
from launcher.config.paths import local_path
from launcher.tables import format_size

_UNITS = ("", "K", "M", "G", "T")


def folder(text: str) -> Path:
    return local_path(text)


def add_output_flags(parser: ArgumentParser) -> None:
    parser.add_argument("dest", type=folder, metavar="DEST", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier output at DEST")
    parser.add_argument(
        "--max-memory",
        type=_size,
        default=DEFAULT_MEMORY,
        metavar="SIZE",
        help="the most memory for tensors, such as 64MiB (default: 512MiB)",
    )


def destination(flags: Namespace) -> Destination:
    return Destination(flags.dest, flags.overwrite)


@contextmanager
def streaming(title: str, memory: int = DEFAULT_MEMORY) -> Iterator[Stream]:
    """A stream that shows a bar on a terminal."""
    console = Console(stderr=True)
    columns = (title, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield Stream(memory, lambda done, total: bar.update(task, completed=done, total=total))


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])(I?)(B?)", text.strip().upper())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size with a unit, such as 64MiB or 2GB")
    base = 1000 if match[4] and not match[3] else 1024
    nbytes = int(float(match[1]) * base ** _UNITS.index(match[2]))
    if nbytes < LEAST_MEMORY:
        raise ArgumentTypeError(f"it should be at least {format_size(LEAST_MEMORY)}")
    return nbytes
