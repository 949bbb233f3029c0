"""When a key is wrong, what else is wrong with a training request, so that one attempt shows it all."""

from launcher.config import Config, ConfigError
from launcher.config.checks import batch_problems
from launcher.data.files import find_files, not_found
from launcher.data.tables import hub_id
from launcher.errors import Problem, collect
from launcher.topology import requested_ranks, resolve_topology


def further_problems(error: ConfigError) -> list[Problem]:
    """Only the quick checks run: nobody should wait for a download to hear of a typo."""
    found = _quick_problems(error.salvaged)
    # A key that is already blamed holds its default, not what the user meant.
    blamed = {word.rstrip("?") for problem in error.problems for word in (problem.key, *problem.fix.split())}
    return [problem for problem in found if problem.key not in blamed]


def _quick_problems(config: Config) -> list[Problem]:
    problems: list[Problem] = []
    with collect(problems):
        topology = resolve_topology(config.parallel, requested_ranks(config))
        problems += batch_problems(config, topology.degrees.readers)
    with collect(problems):
        path = config.data.path
        if path and not find_files(path, config.data.split, "data.path") and not hub_id(path):
            raise not_found(path, "data.path")
    return problems
