"""The three keys that say how long a run is."""

from collections.abc import Iterator, Sequence

from launcher.config.schema import Config
from launcher.config.schema.train import TrainConfig
from launcher.errors import Problem

LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")


def in_steps(steps: int) -> dict[str, int | None]:
    """The keys that make a run this long, whatever it was before."""
    return {"train.steps": steps, "train.epochs": None, "train.tokens": None}


def uncounted_key(config: Config) -> str | None:
    """The key that stands in for `train.steps`, until a look at the data has turned it into steps."""
    if config.train.epochs is not None:
        return "train.epochs"
    return "train.tokens" if config.train.tokens is not None else None


def known_steps(config: Config) -> int | None:
    return None if uncounted_key(config) else config.train.steps


def length_problems(config: Config, overrides: Sequence[str]) -> Iterator[Problem]:
    """`overrides` show that `train.steps` was given where its value is the default."""
    train = config.train
    about_steps = [word for word in overrides if word.lstrip("+~").partition("=")[0] == "train.steps"]
    is_typed = bool(about_steps) and not about_steps[-1].startswith("~")
    steps = train.steps if is_typed or train.steps != TrainConfig.steps else None
    values = zip(LENGTH_KEYS, (steps, train.epochs, train.tokens), strict=True)
    given = {key: value for key, value in values if value is not None}
    if len(given) > 1:
        said = " and ".join(f"{key}={value}" for key, value in given.items())
        dropped = " or ".join(f"'~{key}'" if key == "train.steps" else f"{key}=null" for key in given)
        fix = f"give only one; one that a config file sets is taken out with {dropped}"
        yield Problem(list(given)[-1], f"{said} each say how long the run is", fix)
