"""Everything that can be known to be wrong before a rank starts.

Modules that need torch are imported late, so that the forkserver can import it meanwhile.
"""

import logging
from dataclasses import replace

from launcher.cluster.launch import Launch
from launcher.cluster.sites import jobs_using
from launcher.cluster.sites.base import Site
from launcher.config.changes import changed, value_of
from launcher.config.checks import unused_settings
from launcher.errors import collect, refuse
from launcher.plugin import plugins_for
from launcher.run.checked_data import data_now
from launcher.run.folder import folder_of, folder_problems, unwritable_problems
from launcher.start.fit import check_fit
from launcher.start.request import Request
from launcher.topology import Topology, resolve_topology

_log = logging.getLogger(__name__)


def check(request: Request, site: Site) -> Launch:
    """The launch, or a `RequestError` with the request's problems and all others that can be found."""
    config, folder = request.config, folder_of(request.config)
    problems = [*request.problems, *site.problems(config), *(jobs_using(folder) or folder_problems(folder))]
    problems += unwritable_problems(folder, saves=config.checkpoint.enabled)
    topology: Topology | None = None
    with collect(problems):
        launch = Launch(request.asked, request.learnt, site.ranks_per_node(config), request.resume)
        topology = launch.topology()
        problems += launch.problems()
    if topology is None:
        with collect(problems):
            topology = resolve_topology(config.parallel)
    if config.checkpoint.mirror and not problems:
        from launcher.start.mirror import prepare_mirror

        prepare_mirror(config, request.asked)
    if config.checkpoint.rollback is not None:
        from launcher.start.resuming import spent_rollback

        config = changed(config, spent_rollback(request.asked, folder))
    if not site.has_devices():
        config = changed(config, {"cluster.device": "cpu", "cluster.backend": "gloo"})
    # With a wrong preset we would be checking the default one, and report problems that the user does not have.
    known = not config.bench.enabled and not any(
        problem.key in ("model", "data", "model.path", "data.path") for problem in problems
    )
    if config.script:
        from launcher.api.checks import script_problems

        problems += script_problems(config)
    # A script may make its own model, which only its ranks can check.
    if topology and known and (not config.script or config.model.path or config.model._target_):
        from launcher.start.length import learn_steps
        from launcher.start.revision import pin_revision
        from launcher.training.preflight import preflight

        with collect(problems):
            commit = pin_revision(config)
            config = changed(config, commit)
        if problems:  # Nobody should wait for a download of weights to hear of a misspelt key.
            config = changed(config, {"model.pretrained": False})
        with collect(problems):
            blueprint = preflight(config, topology)
            if not problems:
                found = {"model.task": blueprint.config.task, "model.config": blueprint.config.config}
                task = {key: value for key, value in found.items() if value != value_of(config, key)}
                launch = launch.learning(commit | task | learn_steps(config, blueprint.vocab_size))
                fallback = check_fit(launch, blueprint, site)
                launch = replace(
                    launch.learning(fallback),
                    data=data_now(config, blueprint.vocab_size),
                    model_plan=blueprint.plan.to_json(),
                    left_open={key: value_of(request.config, key) for key in task | fallback},
                )
    refuse(problems)
    refuse(site.shortages(launch))
    if not config.bench.enabled:
        from launcher.start.resuming import describe_start

        describe_start(changed(launch.config, {"checkpoint.rollback": config.checkpoint.rollback}))
        for warning in unused_settings(launch.config):
            _log.warning("%s", warning)
        for plugin in plugins_for(launch.config, launch.topology().degrees):
            for warning in plugin.warnings():
                _log.warning("%s", warning)
    # The run folder is rolled back once, as it is filled. Restarts and requeues go on from the newest step.
    return launch if launch.config.checkpoint.rollback is None else launch.learning({"checkpoint.rollback": None})
