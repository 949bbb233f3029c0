"""A rank's whole life."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from launcher.comm.groups import connect
from launcher.config import Config
from launcher.placement import Placement
from launcher.topology import resolve_degrees
from launcher.training.breakdown import Breakdown
from launcher.training.callback import Callback, Metrics
from launcher.training.checkpointing import Checkpointing
from launcher.training.metrics import MetricsFile
from launcher.training.mfu import Mfu
from launcher.training.profiling import Profiling
from launcher.training.trainer import Trainer, group_kinds


def train(config: Config, placement: Placement, callbacks: Sequence[Callback] = ()) -> Metrics:
    """Train to `train.steps`, or until a callback stops the run. Returns the last step's metrics."""
    run_dir = Path(config.run.dir or ".")
    kinds = group_kinds(config, resolve_degrees(config.parallel, placement.world))
    with connect(config, placement, kinds) as groups, ExitStack() as cleanup:
        trainer = Trainer(config, groups)
        checkpointing = Checkpointing(run_dir)
        cleanup.callback(checkpointing.close)
        checkpointing.resume(trainer)
        metrics_file = MetricsFile(run_dir)
        measures = [Mfu(placement.local_world), Breakdown(run_dir, placement.local_world), Profiling(run_dir)]
        callbacks = [*measures, metrics_file, checkpointing, *callbacks]
        for callback in callbacks:
            cleanup.callback(callback.close)
            callback.on_start(trainer)
        metrics: Metrics = {}
        while trainer.step < config.train.steps and not trainer.stopping:
            with ExitStack() as step:
                for callback in callbacks:
                    step.enter_context(callback.around_step(trainer))
                metrics = trainer.train_step()
            for callback in callbacks:
                callback.on_step(trainer, metrics)
        for callback in callbacks:
            callback.on_end(trainer)
        return metrics or (metrics_file.last() if groups.rank == 0 else {})
