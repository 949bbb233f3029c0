"""From what the ranks of a replay found to the first module that differs, and where it ran."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from launcher.shards.model_plan import parents
from launcher.verification.culprit import LOSS
from launcher.verification.sketches import GRADIENT, OUTPUT, TERM

TAKE_FILE = "replay.json"
PARAMETER = "parameter's gradient"
Json = dict[str, Any]
_SHOWN = 4


class ReplayLimits(NamedTuple):
    """Relative errors."""

    output: float
    gradient: float
    parameter: float
    loss: float
    spared: float = 0.0
    """The share of tokens that may be further off, because they magnify rounding or have gone to other experts."""


def limits_for(dtypes: Iterable[str], has_experts: bool, tolerance: float | None, same_layout: bool) -> ReplayLimits:
    """Those of the coarser type. They are a few times the errors that right layouts give; see docs/verify.md."""
    kinds = set(dtypes)
    if kinds == {"float32"}:
        limits = ReplayLimits(1e-4, 1e-4, 1e-4, 1e-4)
    else:
        spared = 0.25 if has_experts else 0.05
        if same_layout and len(kinds) == 1:  # Both takes round alike, and a fault may touch only a few tokens.
            spared = 0.0
        is_coarse = has_experts or "bfloat16" in kinds
        limits = (
            ReplayLimits(0.1, 0.25, 0.2, 0.01, spared) if is_coarse else ReplayLimits(0.02, 0.05, 0.05, 0.002, spared)
        )
    return ReplayLimits(tolerance, tolerance, tolerance, tolerance, limits.spared) if tolerance else limits


class Difference(NamedTuple):
    kind: str
    name: str
    error: float
    limit: float
    first_rank: int | None
    """The rank of the first take that this one was compared with."""
    rank: int
    unspared: float = 0.0
    """The error with no token left out, where `error` leaves some out."""

    @property
    def is_inexact(self) -> bool:
        return bool(self.error or self.unspared)

    @property
    def fails(self) -> bool:
        return self.error > self.limit


def _in_step_order(order: Sequence[str]) -> Callable[[Difference], tuple[int, int, bool]]:
    """Outputs going forward, then their gradients going backward, then the parameters' likewise."""
    index = {name: number for number, name in enumerate(order)}

    def key(difference: Difference) -> tuple[int, int, bool]:
        name, kind = difference.name, difference.kind
        at = next((index[one] for one in (name, *parents(name)) if one in index), -1)
        return (0, at, kind == OUTPUT) if kind in (TERM, OUTPUT) else (1 if kind == GRADIENT else 2, -at, False)

    return key


def earliest(differences: Sequence[Difference], order: Sequence[str]) -> list[Difference]:
    """What is worth sending of a rank's: those at its first failure, its first of any size, and each kind's worst."""
    key = _in_step_order(order)
    failed = [one for one in differences if one.fails]
    first = min(map(key, failed), default=None)
    kept = [one for one in failed if key(one) == first]
    kept += sorted((one for one in differences if one.is_inexact), key=key)[:1]
    for kind in {one.kind for one in differences}:
        kept.append(max((one for one in differences if one.kind == kind), key=lambda one: one.error))
    return list(dict.fromkeys(kept))


def judge_takes(first: Json, second: Json, losses: Sequence[float | None]) -> Json:
    limits = ReplayLimits(**second["limits"])
    differences, key = [Difference(**one) for one in second["differences"]], _in_step_order(second["order"])
    errors: dict[str, float] = {}
    for one in sorted(differences, key=key):
        kind = OUTPUT if one.kind == TERM else one.kind
        errors[kind] = max(errors.get(kind, 0.0), one.error)
    if losses[0] is not None and losses[1] is not None:
        errors[LOSS] = abs(losses[1] - losses[0]) / (abs(losses[0]) or 1.0)
    inexact = min((one for one in differences if one.is_inexact), key=key, default=None)
    verdict: Json = {"ok": True, "errors": errors, "first_inexact": inexact and inexact.name}
    verdict |= {"first_module": None, "departure": None, "hosts": [], "ran_on": None, "suspect": None}
    failed = sorted((one for one in differences if one.fails), key=lambda one: (key(one), -one.error))
    loss_fails = errors.get(LOSS, 0.0) > limits.loss
    if not failed and not loss_fails:
        return verdict

    worst = failed[0] if failed else None
    # A fault also reaches other ranks, but more faintly.
    alike = [one for one in failed if worst and key(one) == key(worst) and one.error >= worst.error / 2]
    if worst and (worst.kind in (TERM, OUTPUT) or not loss_fails):
        module, departure = _describe(worst, [name for name in second["order"] if name in second["stage_of"]])
    else:
        module, departure = LOSS, f"the modules' outputs agree, and the loss is off by {errors[LOSS]:.1e}"
    pairs = [(_seat(first, one.first_rank, module), _seat(second, one.rank, module)) for one in alike]
    ran_on = {take: _distinct(pair[side] for pair in pairs) for side, take in enumerate(("first", "second"))}
    hosts = list(dict.fromkeys(seat["host"] for seat in (*ran_on["second"], *ran_on["first"])))
    found = {"first_module": module, "departure": departure, "hosts": hosts, "ran_on": ran_on}
    return verdict | found | {"ok": False, "suspect": _common_device(pairs)}


def _describe(worst: Difference, watched: list[str]) -> tuple[str, str]:
    name, off = worst.name, f"is off by {worst.error:.1e}, where {worst.limit:g} is allowed"
    if worst.kind == PARAMETER:
        cause = "any rank that adds to it may be the cause"
        return name.rpartition(".")[0] or name, f"the activations agree, but the gradient of {name} {off}; {cause}"
    if worst.kind == GRADIENT:
        # A module returns after those inside it, and passes their gradient on as it is.
        later = [one for one in watched[watched.index(name) + 1 :] if one not in parents(name)]
        source = later[0] if later else LOSS
        return source, f"the gradient that reaches {name} from {source} {off}; all outputs and later gradients agree"
    return name, f"the output of {name} {off}; every output before it agrees"


def _seat(take: Json, rank: int | None, module: str) -> Json | None:
    """Where `module` ran for this rank's tokens. A gradient may have come from the next stage."""
    if rank is None:
        return None
    seat = take["seats"][rank]
    seat = take["seats"][seat["pipeline"][take["stage_of"].get(module, seat["stage"])]]
    return {field: seat[field] for field in ("rank", "name", "host", "device")}


def _distinct(seats: Iterable[Json | None]) -> list[Json]:
    return list({seat["rank"]: seat for seat in seats if seat}.values())


def _common_device(pairs: Sequence[tuple[Json | None, Json | None]]) -> Json | None:
    """The one device that has a part in every disagreement, and on both sides. Two takes alone cannot say more."""
    devices = [[(seat["host"], seat["device"]) if seat else () for seat in pair] for pair in pairs]
    sides = [set(side) for side in zip(*devices, strict=True)]
    common = set.intersection(*map(set, devices), *sides) - {()} if devices else set()
    return dict(zip(("host", "device"), common.pop(), strict=True)) if len(common) == 1 else None


def seat_lines(ran_on: Json) -> list[str]:
    lines = []
    for take, seats in ran_on.items():
        lines += [f"  {take} take: {seat['name']} on {seat['host']} ({seat['device']})" for seat in seats[:_SHOWN]]
        if rest := seats[_SHOWN:]:
            hosts = ", ".join(dict.fromkeys(seat["host"] for seat in rest))
            lines.append(f"  {take} take: {len(rest)} more ranks, on {hosts}")
    return lines
