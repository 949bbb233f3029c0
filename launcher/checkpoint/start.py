"""Where a run starts, by `checkpoint.resume` and by what `run.dir` holds."""

from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoint.folders import CHECKPOINTS, candidates, first_whole, open_whole, published, step_of
from launcher.checkpoint.manifest import Checkpoint
from launcher.config.schema import Config
from launcher.errors import Problem, RequestError


@dataclass(frozen=True)
class ResumePoint:
    paths: list[Path]
    """Checkpoints to try, newest first. With none, the run starts anew."""
    is_own: bool = False
    weights_only: bool = False

    def open_newest(self) -> Checkpoint:
        """The first of `paths` that is whole. It is left to the ranks to warn of damaged ones, as they load."""
        return first_whole(self.paths, open_whole, warn=lambda _: None)


def find_start(config: Config) -> ResumePoint:
    settings = config.checkpoint
    own = published(Path(config.run.dir, CHECKPOINTS)) if config.run.dir else []
    if settings.rollback is not None:
        own = _up_to(settings.rollback, own, config)
    if own and settings.resume is None:
        cause = f"null asks for a new run, and {config.run.dir} already holds {CHECKPOINTS}/{own[0].name}"
        raise RequestError(Problem("checkpoint.resume", cause, "set another run.dir, or checkpoint.resume=auto"))
    if own:
        return ResumePoint(own, is_own=True)
    if settings.resume in ("auto", None):
        if settings.weights_only:
            cause = "there is no checkpoint to take the weights from"
            raise RequestError(Problem("checkpoint.weights_only", cause, "name one with checkpoint.resume=PATH"))
        return ResumePoint([])
    try:
        return ResumePoint(candidates(Path(settings.resume).expanduser()), weights_only=settings.weights_only)
    except RequestError as error:
        (problem,) = error.problems
        raise RequestError(Problem("checkpoint.resume", f"{problem.key}: {problem.cause}", problem.fix)) from None


def _up_to(step: int, own: list[Path], config: Config) -> list[Path]:
    """What a rollback leaves of the run's checkpoints. Step 0 needs none."""
    steps = [step_of(path) for path in own]
    if step and step not in steps:
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        fix = f"name one that it has, such as {', '.join(map(str, nearest))}" if steps else "name the run with run.dir"
        raise RequestError(Problem("checkpoint.rollback", f"{config.run.dir} has no checkpoint of step {step}", fix))
    return [path for path in own if step_of(path) <= step]
