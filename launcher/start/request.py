"""What a user asked for, on its way to the checks."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.cluster.launch import Learnt
from launcher.config import Config
from launcher.config.changes import changed
from launcher.errors import Problem


@dataclass(frozen=True)
class Request:
    """A config with `run.dir` set, what is wrong with it so far, and the command line that it came from."""

    asked: Config
    problems: Sequence[Problem] = ()
    argv: Sequence[str] = ()
    folder_key: str = "run.dir"
    """The key that makes `argv` write to the same place again, and its value if that is not `run.dir`."""
    folder_value: str | None = None
    learnt: Learnt = field(default_factory=dict)

    @cached_property
    def config(self) -> Config:
        return changed(self.asked, self.learnt)

    def learning(self, keys: Learnt) -> Self:
        return replace(self, learnt=self.learnt | keys)

    def with_problems(self, *problems: Problem) -> Self:
        return replace(self, problems=[*self.problems, *problems])

    @property
    def resume(self) -> str:
        """The command that continues the run."""
        dropped = (f"{self.folder_key}=", "checkpoint.resume=null", "checkpoint.rollback=")
        words = [word for word in self.argv if not word.lstrip("+").startswith(dropped)]
        if self.asked.checkpoint.resume is None:
            words.append("checkpoint.resume=auto")
        folder = self.folder_value or self.config.run.dir
        if self.folder_value and not re.fullmatch(r"[\w/.-]+", self.folder_value, re.ASCII):
            folder = QuotedString(self.folder_value, Quote.single).with_quotes()  # Hydra's own keys need its quotes.
        return shlex.join(["launch", *words, f"{self.folder_key}={folder}"])
