"""The learning rate of each step."""

import math

from launcher.config import Config


def learning_rate(config: Config, step: int) -> float:
    """The rate of `step`, counted from 1. A decay would reach `final_ratio` one step after the last."""
    schedule, steps, peak = config.lr_schedule, config.train.steps, config.optim.lr
    warmup = schedule.warmup_steps or math.ceil(schedule.warmup_ratio * steps)
    if step <= warmup:
        return peak * step / warmup
    if schedule.name == "constant":
        return peak
    start = warmup
    if schedule.name == "wsd":
        start = max(start, steps - math.ceil(schedule.decay_fraction * steps))
    progress = min(1.0, max(0, step - 1 - start) / max(1, steps - start))
    remaining = (1 + math.cos(math.pi * progress)) / 2 if schedule.name == "cosine" else 1 - progress
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * remaining)
