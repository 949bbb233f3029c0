"""A callback of your own: log the perplexity, and stop once the loss is low enough. From this folder:

launch callbacks.stop._target_=target_loss.StopAt callbacks.stop.loss=5.0 parallel.dp=2
"""

import math

import launcher


class StopAt(launcher.Callback):
    def __init__(self, loss: float) -> None:
        self.loss = loss

    def on_step(self, trainer: launcher.Trainer, metrics: launcher.Metrics) -> None:
        metrics["perplexity"] = math.exp(metrics["loss"])
        if metrics["loss"] < self.loss:
            trainer.stopping = True
