"""A microbatch's costs without a trace of its own, for a search to rule layouts out by.

They come from the trace of one whole row under the same tensor parallelism. What each axis that moves tokens adds to
that is scaled from traces of that axis alone, on two or four ranks.
"""

from launcher.config import Config
from launcher.config.changes import changed
from launcher.planning.cost_tracker import Cost
from launcher.planning.microbatch import Microbatch, with_recomputed
from launcher.planning.model import Model
from launcher.topology import Degrees
from launcher.topology.axes import TOKEN_AXES, WEIGHT_AXES, axes_that_split, traffic_of
from launcher.topology.traffic import bus_factor


def scaled_costs(model: Model, config: Config, degrees: Degrees, device: str) -> Microbatch:
    if type(config.train.recompute) is int:
        plain, again = (changed(config, {"train.recompute": on}) for on in (False, True))
        return with_recomputed(*(scaled_costs(model, one, degrees, device) for one in (plain, again)))
    one_row, rows = changed(config, {"train.micro_batch": 1}), config.train.micro_batch / degrees.size(*TOKEN_AXES)
    traced = model.microbatch(one_row, degrees.keeping(WEIGHT_AXES), device)
    costs = {place: _scaled(cost, rows, is_layer=isinstance(place, int)) for place, cost in traced.items()}
    share = rows / degrees.size(*WEIGHT_AXES)
    for axis in axes_that_split("tokens", "experts"):
        if degrees.size(axis) == 1:
            continue
        for kind in set(model.kinds):
            calls, sent, moved = _added_by(axis, degrees.size(axis), kind, model, one_row, device)
            if sent:
                costs[kind].calls[axis], costs[kind].sent_bytes[axis] = calls, sent * share
            costs[kind].moved_bytes += max(0, moved) * share
    return costs


def _scaled(cost: Cost, rows: float, is_layer: bool) -> Cost:
    # The loss is taken in chunks, and the embedding's gradient does not grow with the tokens.
    passing = (cost.peak_bytes - cost.kept_bytes) * (rows if is_layer else min(1, rows))
    return Cost(
        matmul_flops=cost.matmul_flops * rows,
        attention_flops=cost.attention_flops * rows,
        moved_bytes=cost.moved_bytes * rows,
        operators=cost.operators,
        calls=dict(cost.calls),
        sent_bytes={kind: count * rows for kind, count in cost.sent_bytes.items()},
        kept_bytes=cost.kept_bytes * rows,
        peak_bytes=cost.kept_bytes * rows + passing,
        linear_bytes=cost.linear_bytes * rows,
        overlapped_bytes={kind: count * rows for kind, count in cost.overlapped_bytes.items()},
    )


def _added_by(axis: str, ranks: int, kind: int, model: Model, config: Config, device: str) -> list[float]:
    """A layer's calls, bytes sent and bytes moved, for as many tokens on a rank as a row has."""
    alone = model.microbatch(config, Degrees(), device)[kind]

    def traced(size: int) -> list[float]:
        degrees = Degrees(**{axis: size}).keeping([axis])
        cost, parts = model.microbatch(config, degrees, device)[kind], degrees.size(*TOKEN_AXES)
        moved = cost.moved_bytes * parts - alone.moved_bytes
        return [cost.calls.get(axis, 0), cost.sent_bytes.get(axis, 0) * parts, moved]

    calls, sent, moved = on_two = traced(2)
    if traffic_of(axis) == "ring" and ranks > 2:
        # Each further rank adds a turn.
        return [two + (four - two) * (ranks - 2) / 2 for two, four in zip(on_two, traced(4), strict=True)]
    return [calls, sent * bus_factor("all_to_all", ranks) / bus_factor("all_to_all", 2), moved]
