"""Everything that can be known to be wrong before a rank starts."""

from collections.abc import Callable
from dataclasses import replace

from launcher.config import Config
from launcher.errors import Problem, collect, refuse
from launcher.jobs.checked_data import data_now
from launcher.jobs.fit import check_fit, warn_of_bubble
from launcher.jobs.folder import folder_of, folder_problems
from launcher.jobs.layout import Layout, layout_problems
from launcher.topology import Topology, resolve_topology


def check(config: Config, problems: list[Problem], find_layout: Callable[[Config], Layout]) -> Layout:
    """The layout, or a `RequestError` with `problems` and all others that can be found."""
    problems = [*problems, *folder_problems(folder_of(config))]
    topology: Topology | None = None
    with collect(problems):
        layout = find_layout(config)
        topology = layout.topology()
        problems += layout_problems(layout)
    if topology is None:
        with collect(problems):
            topology = resolve_topology(config.parallel)
    # With a wrong preset we would be checking the default one, and report problems that the user does not have.
    known = not config.bench.enabled and not any(
        problem.key in ("model", "data", "model.path", "data.path") for problem in problems
    )
    if config.script:
        from launcher.api.checks import script_problems

        problems += script_problems(config)
    # A script may make its own model, which only its ranks can check.
    if topology and known and (not config.script or config.model.path or config.model._target_):
        from launcher.jobs.revision import freeze_revision
        from launcher.training.preflight import preflight

        with collect(problems):
            freeze_revision(config)
        if problems:  # Nobody should wait for a download of weights to hear of a misspelt key.
            config = replace(config, model=replace(config.model, pretrained=False))
        with collect(problems):
            blueprint = preflight(config, topology)
            if not problems:
                check_fit(layout, blueprint)
                layout = replace(layout, data=data_now(config, blueprint.vocab_size))
    refuse(problems)
    if not config.bench.enabled:
        warn_of_bubble(layout)
    return layout
