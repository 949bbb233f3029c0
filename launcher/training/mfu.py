"""Model FLOPs utilisation, where the hardware's peak is known."""

from launcher.hardware import find_hardware
from launcher.training.callback import Callback, Metrics
from launcher.training.trainer import Trainer


class Mfu(Callback):
    def __init__(self, ranks_per_node: int) -> None:
        self._ranks_per_node = ranks_per_node
        self._peak_flops: float | None = None

    def on_start(self, trainer: Trainer) -> None:
        hardware = find_hardware(trainer.config, trainer.groups.device, self._ranks_per_node)
        self._peak_flops = hardware.peak_flops(trainer.job.dtype, self._ranks_per_node)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._peak_flops and trainer.flops:
            at_peak = trainer.flops / (self._peak_flops * trainer.groups.topology.world)
            metrics["mfu"] = at_peak / metrics["step_seconds"]
