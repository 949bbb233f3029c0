"""What a rank sends in a step, on which group. A collective counts as the bytes that a ring would send."""

from launcher.planning.case import Case
from launcher.planning.costs import FP32, RankLoad, Transfer
from launcher.topology.axes import traffic_of

# The count of tokens, and then the figures with each rank's peak memory: two small all-reduces of 8-byte numbers.
_FIGURES, _METRICS_CALLS = 8, 2


def rank_transfers(case: Case, load: RankLoad) -> list[Transfer]:
    transfers = []
    for place, count in load.runs:
        cost = case.microbatch[place]
        for kind, sent in cost.sent_bytes.items():
            hidden, beside = cost.overlapped_bytes.get(kind, 0), "backward"
            if traffic_of(kind) == "ring":
                hidden, beside = sent, "attention"
            for part, cover in ((sent - hidden, None), (hidden, beside)):
                if part:
                    transfers.append(Transfer(kind, count * cost.calls[kind] * part / sent, count * part, True, cover))
    for costs in case.costs:
        transfers += costs.transfers(load)
    metrics = 8 * (_FIGURES + case.degrees.world) * case.bus_factor("all_reduce", "world")
    transfers.append(Transfer("world", _METRICS_CALLS, metrics + FP32 * case.shared_elements(load), False))
    return [transfer for transfer in transfers if transfer.sent_bytes]
