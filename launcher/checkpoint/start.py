"""Where a run starts, by `checkpoint.resume` and by what `run.dir` holds."""

from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoint.folders import CHECKPOINTS, candidates, published
from launcher.config.schema import Config
from launcher.errors import Problem, RequestError


@dataclass(frozen=True)
class ResumePoint:
    paths: list[Path]
    """Checkpoints to try, newest first. With none, the run starts anew."""
    is_own: bool = False
    weights_only: bool = False


def find_start(config: Config) -> ResumePoint:
    settings = config.checkpoint
    own = published(Path(config.run.dir, CHECKPOINTS)) if config.run.dir else []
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
