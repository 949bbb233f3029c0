"""How a command ends early: a wrong request (exit 2), a failed run (exit 1), or a signal (exit 128 + its number)."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a request: the config key or file, why, and what to do."""

    key: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}\n  fix: {self.fix}"


class RequestError(Exception):
    """The config, the layout or an input file is wrong."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RunError(Exception):
    """The run failed, and the message says why without a traceback."""


class Stopped(BaseException):
    """The run was asked to stop before its last step. `saved` is whether the ranks ended in good order."""

    def __init__(self, number: int, saved: bool) -> None:
        super().__init__(number, saved)
        self.number = number
        self.saved = saved


def refuse(problems: Iterable[Problem]) -> None:
    """Raise all of `problems` together, if there are any."""
    if distinct := list(dict.fromkeys(problems)):
        raise RequestError(*distinct)


@contextmanager
def collect(problems: list[Problem]) -> Iterator[None]:
    """Add a `RequestError` to `problems` instead of raising it, so that later checks still run."""
    try:
        yield
    except RequestError as error:
        problems.extend(error.problems)


def first_line(error: BaseException) -> str:
    """Another library's error in short, for the cause of a `Problem`."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
