"""A script's connection to the other ranks."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from launcher.api.model import FrozenModel, ParallelModel
from launcher.api.script import Preempted, ScriptRank, this_rank
from launcher.comm import groups as comm
from launcher.config import Config
from launcher.config.changes import changed
from launcher.config.checks import batch_problems
from launcher.config.keys import choose_from
from launcher.config.length import in_steps
from launcher.config.schema.parallel import ParallelConfig
from launcher.errors import Problem, refuse
from launcher.objectives.base import Objective
from launcher.topology import GROUP_KINDS, Degrees, Topology, resolve_degrees
from launcher.topology.axes import SAME_ROWS_AXES
from launcher.topology.grid import GRID_AXES
from launcher.training.trainer import group_kinds

Rows = TypeVar("Rows")
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_NEUTRAL = {"max": -torch.inf, "min": torch.inf}
_log = logging.getLogger(__name__)
_last_block_ended_at = 0


@contextmanager
def connect(*, groups: Sequence[str] = (), **degrees: int) -> Iterator["Run"]:
    """Make the process groups. Leaving the block saves the model and shuts them down, and they can be made again.

    `degrees`, such as `sharding=2`, replace all the degrees of the config. `groups` names kinds of group to make
    beside those of the axes, such as `dp_sep`.
    """
    rank = this_rank()
    if dist.is_initialized():
        raise RuntimeError("process groups exist already: leave the last launcher.connect(), and make none yourself")
    config = _with_degrees(rank.config, degrees)
    refuse(Problem(kind, "is no group", choose_from(kind, GROUP_KINDS)) for kind in groups if kind not in GROUP_KINDS)
    layout = resolve_degrees(config.parallel, rank.placement.world)
    refuse(batch_problems(config, layout.data_parallel_size))
    kinds = {*asdict(layout), *groups, *group_kinds(config, layout)}
    leaving: BaseException | None = None
    with comm.connect(config, rank.placement, kinds) as made, ExitStack() as cleanup:
        run = Run(replace(rank, config=config), made, cleanup)
        try:
            yield run
        except (Preempted, SystemExit) as error:
            if getattr(error, "code", None):
                raise
            leaving = error
        run._end()  # noqa: SLF001 (ours, and private only to the script)
    if leaving:
        raise leaving


class Run:
    """One rank's view of the run. All ranks call `parallelize` and `reduce` together."""

    def __init__(self, rank: ScriptRank, groups: comm.Groups, cleanup: ExitStack) -> None:
        self._rank, self._groups, self._cleanup = rank, groups, cleanup
        self._model: ParallelModel | None = None
        self.config: Config = rank.config
        """The composed config. The script's own settings are in `config.script_args`."""
        self.rank: int = groups.rank
        self.device: torch.device = groups.device
        self.topology: Topology = groups.topology
        """Its `world`, `degrees`, `coordinates(rank)` and `groups(kind)` are public."""

    def group(self, kind: str) -> ProcessGroup:
        """This rank's group of an axis, of `world`, or of a kind that was named to `connect`."""
        return self._groups.world if kind == "world" else self._groups[kind]

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The same groups as a mesh, whose dims are always dp, pp, sharding, sep and mp."""
        topology = self.topology
        grid = torch.empty([getattr(topology.degrees, axis) for axis in GRID_AXES], dtype=torch.int)
        for rank in range(topology.world):
            grid[tuple(topology.coordinates(rank)[axis] for axis in GRID_AXES)] = rank
        groups = [self.group(axis) for axis in GRID_AXES]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=GRID_AXES)

    def my_slice(self, batch: Rows) -> Rows:
        """This rank's share of a global batch: of a tensor, a list or a range, or of each value of a mapping."""
        rows: Any = batch
        if isinstance(rows, Mapping):
            return {name: self.my_slice(values) for name, values in rows.items()}  # type: ignore[return-value]
        readers = self.topology.degrees.data_parallel_size
        share, rest = divmod(len(rows), readers)
        if rest:
            raise ValueError(f"{len(rows)} rows cannot be shared evenly by the {readers} ranks that read other samples")
        first = share * self.topology.data_parallel_rank(self.rank)
        return rows[first : first + share]

    def reduce(self, value: float | Tensor, op: Literal["sum", "mean", "max", "min"] = "sum") -> Tensor:
        """Combine a value that each rank has taken from its slice. Each slice counts once, however many ranks hold it.

        The result is in float64, on the CPU.
        """
        if op not in _OPERATIONS:
            raise ValueError(f"op is {op!r}: {choose_from(op, list(_OPERATIONS))}")
        result = torch.as_tensor(value, dtype=torch.float64).detach().cpu().contiguous().clone()
        if any(self._groups.at[axis] for axis in SAME_ROWS_AXES):
            result.fill_(_NEUTRAL.get(op, 0.0))
        dist.all_reduce(result, _OPERATIONS[op], group=self._groups.control)
        return result / self.topology.degrees.data_parallel_size if op == "mean" else result

    def parallelize(
        self,
        model: nn.Module | str | None = None,
        *,
        objective: Objective | None = None,
        example: Mapping[str, Any] | None = None,
    ) -> ParallelModel:
        """Cut a model for this layout, and resume it from the run's newest checkpoint if there is one.

        `model` is one that every rank has made alike, which is taken apart; or a hub id or a folder, of which each
        rank reads only its share; or None for the model of the config. `objective` takes the place of the config's.

        `example` is one row of the model's keyword arguments, the same on every rank, with `labels` and no batch dim.
        An image-text model and a module that takes named tensors need it, unless the config names their data.
        """
        if self._model is not None:
            raise RuntimeError("a run trains one model, and parallelize was called before; see parallelize_frozen")
        self._model = ParallelModel(self._rank, self._groups, self._cleanup, model, objective, example)
        if self._model.step < _last_block_ended_at:
            cause = f"the last connect() did not save step {_last_block_ended_at}, as checkpoint.enabled is false"
            _log.warning("%s, so this model starts at step %d; call model.save() to go on", cause, self._model.step)
        self.config = changed(self.config, in_steps(self._model.total_steps))
        return self._model

    def parallelize_frozen(self, model: nn.Module | str | None = None) -> FrozenModel:
        """Cut a further model for this layout, such as a reference, which only runs forward."""
        return FrozenModel(self._rank, self._groups, model)

    def _end(self) -> None:
        global _last_block_ended_at
        if self._model is not None:
            _last_block_ended_at = self._model.step
            self._model._end()  # noqa: SLF001 (ours, and private only to the script)


def _with_degrees(config: Config, degrees: dict[str, int]) -> Config:
    axes = list(asdict(Degrees()))
    refuse(
        Problem(f"connect({axis}={degree!r})", "is not an axis with its degree", choose_from(axis, axes))
        for axis, degree in degrees.items()
        if axis not in axes or not isinstance(degree, int) or degree < 1
    )
    if not degrees:
        return config
    chosen: dict[str, Any] = {axis: degrees.get(axis, getattr(ParallelConfig(), axis)) for axis in axes}
    return replace(config, parallel=replace(config.parallel, **chosen))
