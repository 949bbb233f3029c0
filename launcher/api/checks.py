"""What can be known to be wrong with a script's run before it starts."""

from collections.abc import Iterator
from pathlib import Path

from launcher.config import Config
from launcher.errors import Problem
from launcher.optim.trial import optimizer_problems
from launcher.training.custom_callbacks import callback_problems
from launcher.training.length import own_batch_problems
from launcher.training.tracking import tracking_problems


def script_problems(config: Config) -> Iterator[Problem]:
    path = Path(str(config.script)).expanduser()
    try:
        compile(path.read_bytes(), path, "exec")
    except OSError as error:
        yield Problem("script", f"cannot read {path}: {error.strerror}", "name a Python file, from the current folder")
    except (SyntaxError, ValueError) as error:
        yield Problem("script", f"{path} is not valid Python: {error}", "correct it, and save it as UTF-8")
    yield from (*optimizer_problems(config.optim), *callback_problems(config), *tracking_problems(config))
    data = config.data
    yield from own_batch_problems(config, has_dataset=bool(data.path or data.mixture or data._target_))
