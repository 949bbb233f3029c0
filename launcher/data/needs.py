"""What the run's objective asks of each row of the data."""

from typing import NamedTuple

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.data.task import task_of
from launcher.errors import Problem, RequestError
from launcher.objectives.base import objective_class


class RowNeeds(NamedTuple):
    paired: bool = False
    """Whether a sample is a preference pair: a chosen row and a rejected one."""
    columns: tuple[str, ...] = ()
    """The numbers that each row has beside its tokens."""

    def without_columns(self, key: str, what: str, fix: str) -> RequestError:
        names = ", ".join(map(repr, self.columns))
        return RequestError(Problem(key, f"the objective reads {names} from each row, and {what}", fix))


def row_needs(config: Config) -> RowNeeds:
    """It refuses the settings under which no data could meet them."""
    kind, data = objective_class(config.objective), config.data
    name = config.objective._target_ or f"objective={config.objective.name}"
    if kind.rows_per_example not in (1, 2):
        cause = f"{name} has rows_per_example={kind.rows_per_example}, and data comes as single rows or as pairs"
        raise RequestError(Problem("objective._target_", cause, "use 1 or 2, and put what a group shares in `columns`"))
    if isinstance(kind.columns, str):
        fix = f"write columns = ({kind.columns!r},)"
        raise RequestError(Problem("objective._target_", f"the columns of {name} are one text, not a tuple", fix))
    needs = RowNeeds(kind.rows_per_example == 2, tuple(kind.columns))
    if needs != RowNeeds() and config.model.input_shape:
        cause = f"{name} reads rows of tokens, and a model with model.input_shape takes none"
        raise RequestError(Problem("model.input_shape", cause, "use objective=lm, with loss._target_ for the loss"))
    if needs != RowNeeds() and (task := task_of(config)) not in tasks.TEXT_ONLY:
        cause = f"{name} reads rows of tokens alone, and the task is {task}"
        raise RequestError(Problem("objective", cause, "use objective=lm, with loss._target_ for the loss"))
    if needs.paired and data.pack:
        cause = f"{name} scores each row of a preference pair on its own, so rows cannot share a sample"
        raise RequestError(Problem("data.pack", cause, "set data.pack=false"))
    if needs.columns and data.pack:
        raise needs.without_columns("data.pack", "packing joins rows", "set data.pack=false")
    if needs.paired and not (data.path or data.mixture or data._target_):
        cause = f"{name} trains on preference pairs, and the default text has none"
        raise RequestError(Problem("data.path", cause, "add data.path=FILE, with rows of prompt, chosen and rejected"))
    return needs
