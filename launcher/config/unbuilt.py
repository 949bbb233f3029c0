"""Settings that the schema has and this version cannot honour yet."""

from collections.abc import Iterator

from launcher.config.schema import Config
from launcher.errors import Problem


def unbuilt_problems(config: Config) -> Iterator[Problem]:
    switched_on = {
        "data.validation_path": config.data.validation_path is not None,
    }
    yield from (Problem(key, "is not built yet", "leave it out") for key, on in switched_on.items() if on)
