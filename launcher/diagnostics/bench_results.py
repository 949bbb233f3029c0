"""From each rank's times to bandwidths, findings and a hardware profile."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml

from launcher.config.schema.planning import BenchConfig
from launcher.hardware import Hardware
from launcher.planning.links import latency_steps, spread
from launcher.topology import Topology
from launcher.topology.traffic import bus_factor

PROFILE = Path("presets", "hardware", "measured.yaml")
# Messages up to the first size measure latency, and those from the second size measure bandwidth.
_SHOWS_LATENCY, _SHOWS_BANDWIDTH = 2**16, 2**23
Json = dict[str, Any]


def summarise(ranks: Sequence[Json], bench: BenchConfig, topology: Topology, ranks_per_node: int) -> Json:
    """Each of `ranks` has its `host`, its kernels' `rates`, and `seconds` by (group, operation, bytes)."""
    groups: Json = {}
    for kind, operation, size in ranks[0]["seconds"]:
        if kind not in groups:
            if kind == "world":
                count, together = len(ranks), ranks_per_node
            else:
                count, together = spread(topology, kind, ranks_per_node)
            link = "intra_node" if together == count else "inter_node"
            groups[kind] = {"ranks": count, "ranks_on_a_node": together, "link": link, "operations": {}}
        # As nccl-tests does by default, the mean over the ranks.
        seconds = fmean(rank["seconds"][kind, operation, size] for rank in ranks)
        algorithm = size / seconds / 1e9
        bus = algorithm * bus_factor(operation, groups[kind]["ranks"])
        row = {"bytes": size, "microseconds": seconds * 1e6, "algorithm_gbps": algorithm, "bus_gbps": bus}
        groups[kind]["operations"].setdefault(operation, []).append(row)
    missed = list(_missed(groups, bench))
    return {
        "ok": not missed,
        "world": topology.world,
        "degrees": asdict(topology.degrees),
        "groups": groups,
        "rates": {name: median(rank["rates"][name] for rank in ranks) for name in ranks[0]["rates"]},
        "missed": missed,
        "slow": list(_slow(ranks, groups, topology, bench.slow_ratio)),
    }


def _missed(groups: Json, bench: BenchConfig) -> Iterator[str]:
    for kind, group in groups.items():
        least, most = (limits.get(kind, limits.get("default")) for limits in (bench.min_gbps, bench.max_microseconds))
        for operation, rows in group["operations"].items():
            if least is not None and (bus := rows[-1]["bus_gbps"]) < least:
                yield f"{kind} {operation} reaches {bus:.3g} GB/s, below bench.min_gbps, {least:g}"
            if most is not None and (latency := rows[0]["microseconds"]) > most:
                yield f"{kind} {operation} takes {latency:,.0f} us, above bench.max_microseconds, {most:g}"
    for kind in sorted({*bench.min_gbps, *bench.max_microseconds} - groups.keys()):
        if kind != "default":
            yield f"{kind} has a threshold, and this layout has no {kind} group of several ranks to hold to it"
        elif not groups:
            yield "there is a default threshold, and one rank has no collective to hold to it"


def _slow(ranks: Sequence[Json], groups: Json, topology: Topology, ratio: float) -> Iterator[str]:
    """A collective is as slow on all its ranks, so traffic can only single out a group. Kernels single out a rank."""
    for name, what in (("matmul_tflops", "a matmul"), ("memory_gbps", "a pass over memory")):
        for rank, times in _outliers([1 / one["rates"][name] for one in ranks], ratio):
            yield f"{topology.describe(rank)} on {ranks[rank]['host']} takes {times:.1f}x the others' time for {what}"
    for kind in sorted(groups.keys() - {"world"}):
        key = (kind, "all_reduce", groups[kind]["operations"]["all_reduce"][-1]["bytes"])
        members = topology.groups(kind)
        for index, times in _outliers([fmean(ranks[r]["seconds"][key] for r in group) for group in members], ratio):
            hosts = ", ".join(dict.fromkeys(ranks[rank]["host"] for rank in members[index]))
            yield f"the {kind} group {members[index]} on {hosts} takes {times:.1f}x the others' time to all-reduce"


def _outliers(seconds: list[float], ratio: float) -> Iterator[tuple[int, float]]:
    # The slowest is left out of the median, so that one of two can stand out.
    usual = median(sorted(seconds)[:-1] or seconds)
    yield from ((index, time / usual) for index, time in enumerate(seconds) if time > ratio * usual)


def save_profile(results: Json, hardware: Hardware, ranks_per_node: int, folder: Path) -> Path:
    """What was measured, over what was assumed. A link that no group crossed keeps its assumed figures."""
    share = hardware.share(ranks_per_node)
    measured = {name: rate / share for name, rate in results["rates"].items()}
    measured["op_microseconds"] = results["rates"]["op_microseconds"] * min(1, share)
    for link in ("intra_node", "inter_node"):
        groups = [group for group in results["groups"].values() if group["link"] == link]
        if not groups:
            continue
        # Between nodes, the group with the fewest ranks on a node shows what one network card does.
        groups.sort(key=lambda group: group["ranks_on_a_node"])
        group = groups[-1] if link == "intra_node" else groups[0]
        rows = group["operations"]["all_reduce"]
        cores = min(1, share) if hardware.device == "cpu" else 1
        if rows[-1]["bytes"] >= _SHOWS_BANDWIDTH:
            users = cores if link == "intra_node" else group["ranks_on_a_node"]
            measured[f"{link}_gbps"] = rows[-1]["bus_gbps"] / users
        if rows[0]["bytes"] <= _SHOWS_LATENCY:
            measured[f"{link}_microseconds"] = rows[0]["microseconds"] / latency_steps(group["ranks"])
    profile = asdict(hardware) | measured | {"name": "measured"}
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in profile.items()}
    path = folder / PROFILE
    path.parent.mkdir(parents=True, exist_ok=True)
    header = f"# Measured by `launch bench`: {', '.join(measured)}.\n"
    path.write_text(header + yaml.safe_dump(rounded, sort_keys=False))
    return path
