"""The fastest layouts that fit, best first.

There can be a million, and tracing one takes a good part of a second. So each is first judged roughly and with
optimism, and only those that come to the top of the heap are looked at more closely: its time and then its memory
with costs scaled from a related trace, and at last both with a trace of its own.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NoReturn

from launcher.config import Config
from launcher.config.changes import as_overrides, changed, value_of
from launcher.errors import Problem, RequestError, refuse
from launcher.planning.advice import quietly
from launcher.planning.case import Case
from launcher.planning.microbatch import Microbatch
from launcher.planning.model import Model
from launcher.planning.pipeline import pipeline_seconds
from launcher.planning.plan import Nodes, Plan, layout_problems, make_plan
from launcher.planning.scaling import scaled_costs
from launcher.planning.space import AXES, RECOMPUTING, SEARCHED, Choice, Space
from launcher.topology import Degrees, resolve_topology

_FAR_TOO_LARGE = 1.25


@dataclass(frozen=True)
class Candidate:
    values: Choice
    """The keys that make this layout out of the config that was searched."""
    plan: Plan


@dataclass
class Search:
    config: Config
    nodes: Nodes
    model: Model
    fixed: Collection[str]
    candidates: list[Candidate] = field(default_factory=list)
    valid: int = 0
    """Layouts that could be launched."""
    too_large: int = 0
    """Those that were looked at and do not fit."""
    smallest: Candidate | None = None
    """The one among them that needs least memory."""

    def run(self) -> "Search":
        self._space = Space(self.config, self.nodes, self.model, self.fixed)
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._costs: dict[Any, Microbatch] = {}
        self._configs: dict[Any, Config] = {}
        self._order, self._listed = count(), Counter[Degrees]()
        with quietly():
            ways = {degrees: list(self._space.choices(degrees)) for degrees in self._space.degrees()}
            ways = {degrees: choices for degrees, choices in ways.items() if choices and self._space.savings(degrees)}
            # A list of one layout's many variants would say little.
            self._most_alike = max(2, -(-self.config.tune.top // max(1, len(ways))))
            for degrees, choices in ways.items():
                savings = self._space.savings(degrees)
                self.valid += len(choices) * len(savings)
                self._push_choices(degrees, choices, savings)
            while self._heap and len(self.candidates) < self.config.tune.top:
                heapq.heappop(self._heap)[2]()
            if not self.candidates:
                self._trace_smallest()
        self.candidates.sort(key=lambda candidate: candidate.plan.seconds.total)
        return self

    def _push(self, seconds: float, look_closer: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (seconds, next(self._order), look_closer))

    def _values(self, degrees: Degrees, choice: Choice) -> Choice:
        values = {f"parallel.{axis}": getattr(degrees, axis) for axis in AXES} | choice
        same = {key for key, value in values.items() if value == value_of(self.config, key) and key not in self.fixed}
        # dp is always given, since it settles the number of ranks. `auto` would make a sharding of 1 by itself.
        same |= {"parallel.sharding"} if degrees.sharding == 1 and "parallel.sharding" not in self.fixed else set()
        return {key: values[key] for key in SEARCHED if key in values and key not in same}

    def _rough(self, degrees: Degrees, choice: Choice) -> Plan:
        config = self._config_for(degrees, choice)
        splits = (degrees.mp, degrees.sep, degrees.cp, degrees.ep, config.parallel.sequence_parallel)
        key = (*splits, config.train.micro_batch, config.train.recompute)
        if key not in self._costs:
            self._costs[key] = scaled_costs(self.model, config, degrees, self.nodes.hardware.device)
        hardware, per_node = self.nodes.hardware, self.nodes.ranks_per_node
        return Plan(Case(self.model, hardware, config, degrees, per_node, self._costs[key]))

    def _config_for(self, degrees: Degrees, choice: Choice) -> Config:
        key = (degrees.pp, *choice.items())
        if key not in self._configs:
            self._configs[key] = changed(self.config, {"parallel.pp": degrees.pp} | choice)
        return self._configs[key]

    def _push_choices(self, degrees: Degrees, choices: list[Choice], savings: list[Choice]) -> None:
        """Each at the work of the fewest microbatches, with the bubble that it would have on equal stages."""
        fewest = max(choices, key=lambda choice: choice["train.micro_batch"])
        seconds = self._rough(degrees, fewest | savings[0]).seconds
        work = seconds.compute + sum(seconds.communication.get(kind, 0) for kind in ("mp", "sep", "cp", "ep"))
        for choice in choices:
            parallel = self._config_for(degrees, choice).parallel
            microbatches = self.config.train.global_batch // degrees.data_parallel_size // choice["train.micro_batch"]
            least = pipeline_seconds(parallel, [work / microbatches] * degrees.pp, microbatches)
            self._push(least, partial(self._time, degrees, choice, savings))

    def _time(self, degrees: Degrees, choice: Choice, savings: list[Choice]) -> None:
        if self._listed[degrees] < self._most_alike:
            rough = self._rough(degrees, choice | savings[0])
            self._push(rough.seconds.total, partial(self._weigh, degrees, choice, savings))

    def _weigh(self, degrees: Degrees, choice: Choice, savings: list[Choice]) -> None:
        if self._listed[degrees] >= self._most_alike:
            return
        hopeless: list[Choice] = []
        for saving in reversed(savings):
            if any(all(_saves_no_more(key, saving[key], other[key]) for key in saving) for other in hopeless):
                self.too_large += 1  # It saves less in every way than one that is far too large.
            elif (rough := self._rough(degrees, choice | saving)).fits:
                self._push(rough.seconds.total, partial(self._trace, degrees, choice | saving))
            else:
                hopeless += [saving] * (rough.peak_bytes > _FAR_TOO_LARGE * rough.capacity_bytes)
                self._drop(degrees, choice | saving, rough)

    def _trace(self, degrees: Degrees, choice: Choice) -> None:
        if self._listed[degrees] >= self._most_alike:
            return
        values = self._values(degrees, choice)
        with suppress(RequestError):  # Each axis is valid alone, but an engine may refuse the mix.
            candidate = Candidate(values, make_plan(changed(self.config, values), self.nodes, self.model))
            if candidate.plan.fits:
                self._push(candidate.plan.seconds.total, partial(self._accept, candidate))
            else:
                self._drop(degrees, choice, candidate.plan)

    def _accept(self, candidate: Candidate) -> None:
        if self._listed[degrees := candidate.plan.case.degrees] < self._most_alike:
            self._listed[degrees] += 1
            self.candidates.append(candidate)

    def _drop(self, degrees: Degrees, choice: Choice, plan: Plan) -> None:
        self.too_large += 1
        if self.smallest is None or plan.peak_bytes < self.smallest.plan.peak_bytes:
            self.smallest = Candidate(self._values(degrees, choice), plan)

    def _trace_smallest(self) -> None:
        """Its figures were rough, and are about to be shown and built on."""
        if self.smallest is None:
            self._refuse()
        values = self.smallest.values
        self.smallest = Candidate(values, make_plan(changed(self.config, values), self.nodes, self.model))
        self.candidates += [self.smallest] * self.smallest.plan.fits

    def _refuse(self) -> NoReturn:
        degrees = resolve_topology(replace(self.config.parallel, dp="auto"), self.nodes.world).degrees
        refuse(layout_problems(self.config, degrees, self.model, self.nodes.hardware))
        kept = as_overrides({key: value_of(self.config, key) for key in (*sorted(self.fixed), "train.global_batch")})
        cause = f"no layout on {self.nodes.world} ranks has {' '.join(kept)}"
        raise RequestError(Problem("parallel", cause, "fix fewer keys, or change cluster.nodes or the batch"))


def _saves_no_more(key: str, value: Any, other: Any) -> bool:
    if value == other:
        return True
    return RECOMPUTING.index(value) < RECOMPUTING.index(other) if key == "train.recompute" else value < other
