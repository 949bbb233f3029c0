"""Model FLOPs utilisation, where the hardware's peak is known."""

from launcher.comm.hardware import find_hardware
from launcher.models.flops import flops_per_token
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer


class Mfu(Callback):
    def __init__(self, ranks_per_node: int) -> None:
        self._ranks_per_node = ranks_per_node
        self._seconds_at_peak: float | None = None

    def on_start(self, trainer: Trainer) -> None:
        config, groups = trainer.config, trainer.groups
        if config.model.input_shape:
            return  # FLOPs are counted by the token.
        peak = find_hardware(config, groups.device).peak_flops(trainer.job.dtype, self._ranks_per_node)
        if peak and (flops := flops_per_token(trainer.blueprint, config.data.seq_len)):
            tokens = config.train.global_batch * config.data.seq_len
            self._seconds_at_peak = tokens * flops / (peak * groups.topology.world)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._seconds_at_peak:
            metrics["mfu"] = self._seconds_at_peak / metrics["step_seconds"]
