"""The training loop of one rank: connect, resume, step, and save."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from launcher.comm.groups import connect
from launcher.config import Config
from launcher.errors import refuse
from launcher.placement import Placement
from launcher.shards.model_plan import ModelPlan
from launcher.topology import resolve_degrees
from launcher.training.blueprints import blueprint_of
from launcher.training.breakdown import Breakdown
from launcher.training.callback import Callback, Metrics
from launcher.training.checkpointing import Checkpointing
from launcher.training.custom_callbacks import custom_callbacks
from launcher.training.evaluation import Evaluation
from launcher.training.metrics import MetricsFile
from launcher.training.mfu import Mfu
from launcher.training.preflight import model_problems
from launcher.training.profiling import Profiling
from launcher.training.tracking import Tracking
from launcher.training.trainer import Trainer, group_kinds

log = logging.getLogger(__name__)


def train(
    config: Config, placement: Placement, callbacks: Sequence[Callback] = (), plan: ModelPlan | None = None
) -> Metrics:
    """Train to `train.steps`, or until a callback stops the run. Returns the last step's metrics."""
    kinds = group_kinds(config, resolve_degrees(config.parallel, placement.world))
    with connect(config, placement, kinds) as groups, ExitStack() as cleanup:
        blueprint = blueprint_of(config, plan=plan)
        if plan and blueprint.plan is not plan:
            log.warning("the model's code differs from what the launch checked, so its cuts were searched again")
            refuse(model_problems(config, groups.degrees, blueprint))
        trainer = Trainer(config, groups, blueprint=blueprint)
        loop = Loop(trainer, placement, cleanup, callbacks)
        metrics: Metrics = {}
        while trainer.step < trainer.config.train.steps and not trainer.stopping:
            metrics = loop.step(trainer.train_step)
            loop.record(metrics)
        loop.end()
        return metrics or (loop.metrics_file.last() if groups.rank == 0 else {})


class Loop:
    """Resumes a trainer, and runs the callbacks around its steps. `cleanup` closes them."""

    def __init__(self, trainer: Trainer, placement: Placement, cleanup: ExitStack, last: Sequence[Callback]) -> None:
        self._trainer = trainer
        config, run_dir = trainer.config, Path(trainer.config.run.dir or ".")
        self._evaluation = Evaluation()
        self.checkpointing, self.metrics_file = Checkpointing(run_dir, self._evaluation), MetricsFile(run_dir)
        cleanup.callback(self.checkpointing.close)
        self.checkpointing.resume(trainer)
        measures = [Mfu(placement.local_world), Breakdown(run_dir, placement.local_world), Profiling(run_dir)]
        self._measuring = [*measures, self._evaluation, *custom_callbacks(config)]
        self._recording = [self.metrics_file, Tracking(run_dir), self.checkpointing, *last]
        self._callbacks = self._measuring + self._recording
        # Those of `last` watch over the rank, so they start ahead of anything that takes long.
        self._start(last, cleanup)
        self.checkpointing.prepare_reference(trainer)
        if trainer.stopping:  # A stop signal has cut the scoring short.
            for callback in last:
                callback.on_step(trainer, {})
        self._start([callback for callback in self._callbacks if callback not in last], cleanup)

    def _start(self, callbacks: Sequence[Callback], cleanup: ExitStack) -> None:
        for callback in callbacks:
            cleanup.callback(callback.close)
            callback.on_start(self._trainer)

    def step(self, train_step: Callable[[], Metrics]) -> Metrics:
        """Take a step, and let the callbacks add to its metrics."""
        # Here, and not at the start: the ranks are supervised by now, and a script has loaded its weights.
        before = self._evaluation.before_step(self._trainer)
        with ExitStack() as step:
            for callback in self._callbacks:
                step.enter_context(callback.around_step(self._trainer))
            metrics = train_step() | before
        for callback in self._measuring:
            callback.on_step(self._trainer, metrics)
        return metrics

    def record(self, metrics: Metrics) -> None:
        """Write the last step's metrics, and its checkpoint if one is due."""
        for callback in self._recording:
            callback.on_step(self._trainer, metrics)

    def end(self) -> None:
        # A callback that fails or dawdles at the end must not cost the last checkpoint.
        for callback in (*self._recording, *self._measuring):
            callback.on_end(self._trainer)
