"""The fastest layouts that fit, best first.

There can be a million, and tracing one takes a good part of a second. So each is first judged roughly and with
optimism, and only those that come to the top of the heap are looked at more closely: a set of degrees, then each way
to run it with costs scaled from a related trace, then that way with a trace of its own.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from launcher.config import Config
from launcher.errors import Problem, RequestError, refuse
from launcher.planning.advice import quietly
from launcher.planning.case import Case
from launcher.planning.model import Model
from launcher.planning.plan import Nodes, Plan, changed, layout_problems, make_plan
from launcher.planning.scaling import scaled_costs
from launcher.planning.space import AXES, SEARCHED, Choice, Space, value_of
from launcher.topology import Degrees, resolve_topology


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
        self._order, self._listed = count(), Counter[Degrees]()
        with quietly():
            ways = {degrees: list(self._space.choices(degrees)) for degrees in self._space.degrees()}
            ways = {degrees: choices for degrees, choices in ways.items() if choices}
            # A list of one layout's many variants would say little.
            self._most_alike = max(2, -(-self.config.tune.top // max(1, len(ways))))
            for degrees, choices in ways.items():
                self.valid += len(choices) * len(self._space.savings(degrees))
                self._push(self._least_seconds(degrees, choices), partial(self._open_degrees, degrees, choices))
            while self._heap and len(self.candidates) < self.config.tune.top:
                heapq.heappop(self._heap)[2]()
        if not self.candidates and not self.smallest:
            self._refuse()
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
        config = changed(self.config, {"parallel.pp": degrees.pp} | choice)
        costs = scaled_costs(self.model, config, degrees, self.nodes.hardware.device)
        return Plan(Case(self.model, self.nodes.hardware, config, degrees, self.nodes.ranks_per_node, costs))

    def _least_seconds(self, degrees: Degrees, choices: list[Choice]) -> float:
        """The step with no bubble, and with the fewest microbatches."""
        fewest = max(choices, key=lambda choice: choice["train.micro_batch"])
        seconds = self._rough(degrees, fewest | self._space.savings(degrees)[0]).seconds
        return seconds.compute + sum(seconds.communication.get(kind, 0) for kind in ("mp", "sep", "cp", "ep"))

    def _open_degrees(self, degrees: Degrees, choices: list[Choice]) -> None:
        savings = self._space.savings(degrees)
        for choice in choices:
            rough = self._rough(degrees, choice | savings[0])
            self._push(rough.seconds.total, partial(self._open_choice, degrees, choice, savings))

    def _open_choice(self, degrees: Degrees, choice: Choice, savings: list[Choice]) -> None:
        if self._listed[degrees] >= self._most_alike:
            return
        for number, saving in enumerate(reversed(savings)):
            rough = self._rough(degrees, choice | saving)
            if rough.fits:
                self._push(rough.seconds.total, partial(self._trace, degrees, choice | saving))
            elif number == 0 and rough.peak_bytes > 1.25 * rough.capacity_bytes:
                self._drop(Candidate(self._values(degrees, choice | saving), rough), len(savings))
                return
            else:
                self._drop(Candidate(self._values(degrees, choice | saving), rough))

    def _trace(self, degrees: Degrees, choice: Choice) -> None:
        if self._listed[degrees] >= self._most_alike:
            return
        values = self._values(degrees, choice)
        with suppress(RequestError):  # Each axis is valid alone, but an engine may refuse the mix.
            candidate = Candidate(values, make_plan(changed(self.config, values), self.nodes, self.model))
            if candidate.plan.fits:
                self._push(candidate.plan.seconds.total, partial(self._accept, candidate))
            else:
                self._drop(candidate)

    def _accept(self, candidate: Candidate) -> None:
        if self._listed[degrees := candidate.plan.case.degrees] < self._most_alike:
            self._listed[degrees] += 1
            self.candidates.append(candidate)

    def _drop(self, candidate: Candidate, layouts: int = 1) -> None:
        self.too_large += layouts
        if self.smallest is None or candidate.plan.peak_bytes < self.smallest.plan.peak_bytes:
            self.smallest = candidate

    def _refuse(self) -> None:
        degrees = resolve_topology(replace(self.config.parallel, dp="auto"), self.nodes.world).degrees
        refuse(layout_problems(self.config, degrees, self.model))
        kept = " ".join(f"{key}={value_of(self.config, key)}" for key in sorted(self.fixed))
        cause = (
            f"no layout on {self.nodes.world} ranks has {kept} and train.global_batch={self.config.train.global_batch}"
        )
        raise RequestError(Problem("parallel", cause, "fix fewer keys, or change cluster.nodes or the batch"))
