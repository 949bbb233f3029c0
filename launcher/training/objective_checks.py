"""Why an objective cannot be trained with this model, this teacher or this engine."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from transformers import AutoTokenizer

from launcher.config import Config
from launcher.errors import Problem, RequestError
from launcher.models import hub
from launcher.models.blueprint import Blueprint
from launcher.objectives.base import Objective
from launcher.objectives.lm import Classifying, LanguageModelling
from launcher.plugin import lay_out
from launcher.topology import Degrees
from launcher.training.teacher import teacher_config

TEACHER = "objective.teacher"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def for_task(objective: Objective, blueprint: Blueprint) -> Objective:
    """A classifier's default objective also counts its accuracy."""
    classifies = blueprint.labels is not None and blueprint.labels.is_a_class and not blueprint.parts.head
    return Classifying() if classifies and type(objective) is LanguageModelling else objective


def objective_problems(
    objective: Objective, config: Config, degrees: Degrees, blueprint: Blueprint
) -> Iterator[Problem]:
    if type(objective) is LanguageModelling:
        return
    if not blueprint.trace.reads_tokens:
        yield Problem(
            "objective",
            f"it needs a model that reads tokens from left to right, and the task is {blueprint.task}",
            "use objective=lm, with loss._target_",
        )
    elif blueprint.inputs and (objective.teacher or objective.needs_reference):
        yield Problem("objective", "its teacher or reference would not see the images", "use objective=lm")
    elif config.loss._target_:
        yield Problem("loss._target_", f"{type(objective).__name__} does not use it", "leave it out")
    elif objective.teacher and not blueprint.parts.body:
        yield Problem("model", "its head cannot be run in chunks beside a teacher's", "use a transformers model")
    elif objective.teacher and not lay_out(blueprint.plan, config, degrees).leaves_forward_early:
        cause = f"{config.engine.name} cannot run the head in chunks, which keeps the teacher's logits small"
        yield Problem("engine", cause, "leave engine out: the default one takes the same degrees")


def teacher_blueprint(config: Config, path: str, student: Blueprint) -> Blueprint:
    """Raises unless a token id means the same to both models."""
    try:
        teacher = Blueprint(teacher_config(config, path).model, trains=False)
    except RequestError as error:
        raise RequestError(*map(of_teacher, error.problems)) from error
    fix = "use a teacher with the student's tokenizer"
    size, its_size = (blueprint.trace.logits.shape[-1] for blueprint in (student, teacher))
    if size != its_size:
        if its_size > size:
            fix += f"; if only their padding differs, grow the student with model.config.vocab_size={its_size}"
        cause = f"its vocabulary has {its_size:,} words, and the student's {size:,}"
        raise RequestError(Problem(TEACHER, cause, fix))
    student_words = _words(config.model.tokenizer or config.model.path, config.model.revision, config)
    teacher_words = _words(path, None, config)
    for index in sorted(student_words.keys() & teacher_words.keys()):
        if student_words[index] != teacher_words[index]:
            its, ours = teacher_words[index], student_words[index]
            cause = f"its vocabulary has {its!r} as token {index}, and the student's {ours!r}"
            raise RequestError(Problem(TEACHER, cause, fix))
    if not teacher.parts.body:
        raise RequestError(Problem(TEACHER, "its head cannot be run in chunks", "use a teacher of another family"))
    return teacher


def of_teacher(problem: Problem) -> Problem:
    key = TEACHER if problem.key.startswith("model") else problem.key
    return replace(problem, key=key, cause=f"for the teacher, {problem.cause}")


def _words(path: str | None, revision: str | None, config: Config) -> dict[int, str]:
    """Nothing for a model with no tokenizer, which trains on token ids."""
    with suppress(RequestError):
        folder = hub.description_folder(path, revision) if path and path != "bytes" else None
        if folder and any((folder / name).exists() for name in _TOKENIZER_FILES):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
            return {index: word for word, index in tokenizer.get_vocab().items()}
    return {}
