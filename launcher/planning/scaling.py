"""A microbatch's costs without a trace of its own, for a search to rule layouts out by."""

from launcher.comm.meter import bus_factor
from launcher.config import Config
from launcher.config.changes import changed
from launcher.planning.fakes import Cost
from launcher.planning.microbatch import Microbatch, with_recomputed
from launcher.planning.model import Model
from launcher.topology import Degrees
from launcher.training.job import compute_dtype


def scaled_costs(model: Model, config: Config, degrees: Degrees, device: str) -> Microbatch:
    """From the trace of one whole sequence under the same mp, with the traffic of sep, cp and ep added by formula."""
    if type(config.train.recompute) is int:
        plain, again = (changed(config, {"train.recompute": on}) for on in (False, True))
        return with_recomputed(*(scaled_costs(model, one, degrees, device) for one in (plain, again)))
    traced = model.microbatch(changed(config, {"train.micro_batch": 1}), Degrees(mp=degrees.mp), device)
    scale = config.train.micro_batch / (degrees.sep * degrees.cp)
    share, forwards = scale * model.tokens / degrees.mp, 2 if config.train.recompute is True else 1
    size = share * compute_dtype(config.train.precision, device).itemsize
    costs = {}
    for place, one in traced.items():
        # The loss is taken in chunks, and the embedding's gradient does not grow with the tokens.
        passing = (one.peak_bytes - one.kept_bytes) * (scale if isinstance(place, int) else min(1, scale))
        kept, sent = one.kept_bytes * scale, {kind: count * scale for kind, count in one.sent_bytes.items()}
        work = (one.matmul_flops * scale, one.attention_flops * scale, one.moved_bytes * scale, one.operators)
        costs[place] = Cost(*work, dict(one.calls), sent, kept, kept + passing, one.linear_bytes * scale)
        costs[place].overlapped_bytes = {kind: count * scale for kind, count in one.overlapped_bytes.items()}
        if isinstance(place, int):
            _add_traffic(costs[place], model.widths[place], degrees, size, forwards)
            costs[place].moved_bytes += (forwards + 1) * share * _copied_bytes(model.widths[place], degrees)
    return costs


def _copied_bytes(widths: tuple[int, int, int], degrees: Degrees) -> int:
    """What sep's regrouping and the ring's merging move for a token in a pass: a little less than traces show."""
    queries, keys, _ = widths
    ring = 20 * queries + degrees.cp * (14 * queries + 28 * keys)
    return 30 * queries * (degrees.sep > 1) + ring * (degrees.cp > 1)


def _add_traffic(cost: Cost, widths: tuple[int, int, int], degrees: Degrees, size: float, forwards: int) -> None:
    """`size` is the bytes of one element of width, over all the rank's tokens."""
    queries, keys, routed = widths
    passes = forwards + 1
    turns = passes * (degrees.cp - 1) + degrees.cp * (degrees.cp > 1)
    traffic = {
        "sep": (2 * passes, passes * 2 * (queries + keys) * bus_factor("all_to_all", degrees.sep)),
        "cp": (turns, turns * 2 * keys),
        "ep": (2 * passes + 1, passes * 2 * routed * bus_factor("all_to_all", degrees.ep)),
    }
    for kind, (calls, elements) in traffic.items():
        if elements:
            cost.calls[kind], cost.sent_bytes[kind] = calls, elements * size
