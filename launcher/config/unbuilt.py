"""Settings that the schema has and this version cannot honour yet."""

from collections.abc import Iterator

from launcher.config.schema import Config
from launcher.errors import Problem


def unbuilt_problems(config: Config) -> Iterator[Problem]:
    switched_on = {
        "cluster=slurm": config.cluster.name == "slurm",
        "data.validation_path": config.data.validation_path is not None,
        "checkpoint.every": config.checkpoint.every is not None,
        "checkpoint.keep": config.checkpoint.keep is not None,
        "checkpoint.resume": config.checkpoint.resume not in ("auto", None),
    }
    yield from (Problem(key, "is not built yet", "leave it out") for key, on in switched_on.items() if on)
