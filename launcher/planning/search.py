"""The fastest layouts that fit, best first.

There can be a million, and tracing one takes a good part of a second. So each is first judged roughly and with
optimism, and only those that come to the top of the heap are looked at more closely: its time and then its memory
with costs scaled from a related trace, and at last both with a trace of its own.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NoReturn

from launcher.config import Config
from launcher.config.changes import as_overrides, changed, value_of
from launcher.errors import Problem, RequestError, refuse
from launcher.planning.advice import quietly
from launcher.planning.case import Case
from launcher.planning.microbatch import Microbatch
from launcher.planning.model import Model, microbatch_key
from launcher.planning.plan import Nodes, Plan, layout_problems, make_plan
from launcher.planning.scaling import scaled_costs
from launcher.planning.space import DEGREE_KEYS, RECOMPUTING, Space, searched_keys
from launcher.plugin import Overrides
from launcher.topology import Degrees, resolve_topology
from launcher.topology.axes import FILL_AXIS, IN_LAYER_AXES, LAYER_AXIS, STATE_AXIS
from launcher.topology.nodes import is_elastic

_FAR_TOO_LARGE = 1.25


@dataclass(frozen=True)
class Candidate:
    values: Overrides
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
        self._keys = searched_keys()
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

    def _values(self, degrees: Degrees, choice: Overrides) -> Overrides:
        values = {key: getattr(degrees, axis) for axis, key in DEGREE_KEYS.items()} | choice
        same = {key for key, value in values.items() if value == value_of(self.config, key)}
        if degrees.size(STATE_AXIS) == 1:  # Its `auto` gives that by itself.
            same.add(DEGREE_KEYS[STATE_AXIS])
        return {key: values[key] for key in self._keys if key in values and (key in self.fixed or key not in same)}

    def _rough(self, degrees: Degrees, choice: Overrides) -> Plan:
        if (values := tuple(choice.items())) not in self._configs:
            self._configs[values] = changed(self.config, choice)
        config, hardware = self._configs[values], self.nodes.hardware
        if (key := microbatch_key(config, degrees)) not in self._costs:
            self._costs[key] = scaled_costs(self.model, config, degrees, hardware.device)
        return Plan(Case(self.model, hardware, config, degrees, self.nodes.ranks_per_node, self._costs[key]))

    def _push_choices(self, degrees: Degrees, choices: list[Overrides], savings: list[Overrides]) -> None:
        """All wait at the work of the fewest microbatches, which none of them can beat."""
        fewest = max(choices, key=lambda choice: choice["train.micro_batch"])
        seconds = self._rough(degrees, fewest | savings[0]).seconds
        work = seconds.compute + sum(seconds.communication.get(kind, 0) for kind in IN_LAYER_AXES)
        self._push(work, partial(self._add_bubbles, degrees, choices, savings, work))

    def _add_bubbles(self, degrees: Degrees, choices: list[Overrides], savings: list[Overrides], work: float) -> None:
        """Each with the bubble that it would have on equal stages."""
        for choice in choices:
            case = self._rough(degrees, choice | savings[0]).case
            least = case.schedule.seconds([work / case.layout.microbatches] * degrees.size(LAYER_AXIS))
            self._push(least, partial(self._time, degrees, choice, savings))

    def _time(self, degrees: Degrees, choice: Overrides, savings: list[Overrides]) -> None:
        if self._listed[degrees] < self._most_alike:
            rough = self._rough(degrees, choice | savings[0])
            self._push(rough.seconds.total, partial(self._weigh, degrees, choice, savings))

    def _weigh(self, degrees: Degrees, choice: Overrides, savings: list[Overrides]) -> None:
        if self._listed[degrees] >= self._most_alike:
            return
        hopeless: list[Overrides] = []
        for saving in reversed(savings):
            if any(all(_saves_no_more(key, saving[key], other[key]) for key in saving) for other in hopeless):
                self.too_large += 1  # It saves less in every way than one that is far too large.
            elif (rough := self._rough(degrees, choice | saving)).fits:
                self._push(rough.seconds.total, partial(self._trace, degrees, choice | saving))
            else:
                if rough.peak_bytes > _FAR_TOO_LARGE * rough.capacity_bytes:
                    hopeless.append(saving)
                self._drop(degrees, choice | saving, rough)

    def _trace(self, degrees: Degrees, choice: Overrides) -> None:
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

    def _drop(self, degrees: Degrees, choice: Overrides, plan: Plan) -> None:
        self.too_large += 1
        if self.smallest is None or plan.peak_bytes < self.smallest.plan.peak_bytes:
            self.smallest = Candidate(self._values(degrees, choice), plan)

    def _trace_smallest(self) -> None:
        """Its figures were rough, and are about to be shown and built on."""
        if self.smallest is None:
            self._refuse()
        values = self.smallest.values
        self.smallest = Candidate(values, make_plan(changed(self.config, values), self.nodes, self.model))
        if self.smallest.plan.fits:
            self.candidates.append(self.smallest)

    def _refuse(self) -> NoReturn:
        degrees = resolve_topology(
            changed(self.config, {DEGREE_KEYS[FILL_AXIS]: "auto"}).parallel, self.nodes.world
        ).degrees
        refuse(layout_problems(self.config, degrees, self.model, self.nodes.hardware))
        keys = [*sorted(self.fixed), "train.global_batch"]
        if is_elastic(self.config.cluster):
            keys.append("cluster.min_nodes")
        kept = as_overrides({key: value_of(self.config, key) for key in keys})
        cause = f"no layout on {self.nodes.world} ranks has {' '.join(kept)}"
        raise RequestError(Problem("parallel", cause, "fix fewer keys, or change cluster.nodes or the batch"))


def _saves_no_more(key: str, value: Any, other: Any) -> bool:
    if value == other:
        return True
    return RECOMPUTING.index(value) < RECOMPUTING.index(other) if key == "train.recompute" else value < other
