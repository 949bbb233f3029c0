"""Hydra's part in a launch: composing, its callbacks, and its sweepers."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from launcher.compat.hydra import Callbacks
from launcher.compat.patching import patched
from launcher.config import Config, from_hydra, hydra_errors
from launcher.config.changes import changed
from launcher.config.hydra_setup import CONFIG_NAME
from launcher.config.limits import sweep_size_problems
from launcher.config.overrides import parse
from launcher.config.paths import output_problems
from launcher.errors import Problem, RequestError, refuse
from launcher.start import hydra_submitit

Point = tuple[Sequence[str], DictConfig]


class SweepLauncher(Launcher):
    """Composes each batch of points that the sweeper asks for, and hands it to the task function whole."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._loader, self._run_points, self._config = hydra_context.config_loader, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        points = []
        for number, overrides in enumerate(job_overrides, start=initial_job_idx):
            composed = self._loader.load_sweep_config(self._config, list(overrides))
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = number
            points.append((overrides, composed))
        losses = self._run_points(points)
        return [_returned(composed, loss) for (_, composed), loss in zip(points, losses, strict=True)]


class App:
    """One command line, composed."""

    def __init__(self, loader: ConfigLoader, flags: Namespace, problems: list[Problem]) -> None:
        hydra_submitit.register()
        self._loader = loader
        self._name = flags.config_name or CONFIG_NAME
        overrides = [*flags.overrides, "hydra.mode=MULTIRUN"] if flags.multirun else flags.overrides
        try:
            with hydra_errors():
                self.composed = loader.load_configuration(self._name, overrides, RunMode.MULTIRUN)
        except RequestError as error:
            refuse([*problems, *error.problems])
        self.sweeps = self.composed.hydra.mode == RunMode.MULTIRUN

    @property
    def sweep_folder(self) -> Path:
        with hydra_errors():
            named = str(self.composed.hydra.sweep.dir)
        refuse(output_problems("hydra.sweep.dir", named))
        return Path(named).resolve()

    @contextmanager
    def running(self) -> Iterator[None]:
        callbacks = Callbacks(self.composed)
        callbacks.on_run_start(config=self.composed, config_name=self._name)
        yield
        callbacks.on_run_end(config=self.composed, config_name=self._name, job_return=_returned(self.composed, None))

    def sweep(self, run_points: Callable[[list[Point]], list[float]]) -> None:
        """Let Hydra's sweeper choose the points. `run_points` takes a batch of them and returns their losses."""
        master, plugins, launcher = self.composed, Plugins.instance(), SweepLauncher()
        if master.hydra.runtime.choices["hydra/sweeper"] == "basic":
            in_files = [f"{key}={values}" for key, values in (master.hydra.sweeper.params or {}).items()]
            grid = {override.key_or_group: override for override in map(parse, [*in_files, *_overrides(master)])}
            refuse(sweep_size_problems(list(grid.values())))
        callbacks = Callbacks(master)
        context = HydraContext(self._loader, callbacks)
        launcher.setup(hydra_context=context, task_function=run_points, config=master)
        callbacks.on_multirun_start(config=master, config_name=self._name)
        with hydra_errors():
            # Hydra loads launchers only from `hydra_plugins`, where every other Hydra program would import ours too.
            with patched(plugins, "instantiate_launcher", lambda *_, **__: launcher):
                sweeper = plugins.instantiate_sweeper(config=master, hydra_context=context, task_function=run_points)
            sweeper.sweep(arguments=_overrides(master))
        callbacks.on_multirun_end(config=master, config_name=self._name)


def config_of(composed: DictConfig, problems: list[Problem], in_sweep: bool) -> Config:
    """The config, with `run.dir` set to an absolute path."""
    hydra = composed.hydra
    with hydra_errors():
        output = Path(str(hydra.sweep.dir), str(hydra.sweep.subdir)) if in_sweep else Path(str(hydra.run.dir))
        if not in_sweep:
            problems += output_problems("hydra.run.dir", str(hydra.run.dir))
    with read_write(hydra.runtime), open_dict(hydra.runtime):
        hydra.runtime.output_dir = str(output.absolute())
    HydraConfig.instance().set_config(composed)  # For `${hydra:...}` in the config.
    config = from_hydra(composed, problems)
    keys = {"run.dir": str(Path(config.run.dir or output).expanduser().resolve())}
    keys |= hydra_submitit.cluster_keys(hydra, config.cluster, problems)
    if hydra.job.chdir:
        problems.append(Problem("hydra.job.chdir", "would change what relative paths mean", "leave it false"))
    return changed(config, keys)


@contextmanager
def hydra_job(composed: DictConfig, task: Callable[..., Any]) -> Iterator[None]:
    """What Hydra does around a job: `hydra.job.env_set`, and its callbacks."""
    HydraConfig.instance().set_config(composed)
    callbacks, returned = Callbacks(composed), _returned(composed, None)
    with env_override(job_variables(composed)):
        callbacks.on_job_start(config=composed, task_function=task)
        try:
            yield
        except Exception as error:
            returned.status, returned.return_value = JobStatus.FAILED, error
            raise
        finally:
            callbacks.on_job_end(config=composed, job_return=returned)


def job_variables(composed: DictConfig) -> dict[str, str]:
    HydraConfig.instance().set_config(composed)  # For `${hydra:...}` in the values.
    return {str(name): str(value) for name, value in composed.hydra.job.env_set.items()}


def _returned(composed: DictConfig, loss: float | None) -> JobReturn:
    return JobReturn(_overrides(composed), composed, composed, str(Path.cwd()), "launch", JobStatus.COMPLETED, loss)


def _overrides(composed: DictConfig) -> list[str]:
    return [str(word) for word in OmegaConf.to_container(composed.hydra.overrides.task) or ()]
