"""`profile.steps`: a trace of torch's profiler for each rank and step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from launcher.training.callback import Callback
from launcher.training.trainer import Trainer


class Profiling(Callback):
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "profiles"

    @contextmanager
    def around_step(self, trainer: Trainer) -> Iterator[None]:
        settings, groups, step = trainer.config.profile, trainer.groups, trainer.step + 1
        if step not in settings.steps or (settings.ranks is not None and groups.rank not in settings.ranks):
            yield
            return
        activities = [ProfilerActivity.CPU]
        if groups.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
            yield
        folder = self._folder / f"step_{step}"
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank_{groups.rank}.json.gz"))
