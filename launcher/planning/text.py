"""Plans in words."""

from collections.abc import Sequence

from launcher.config.changes import as_overrides
from launcher.planning.advice import Remedy, remedies
from launcher.planning.memory import Memory
from launcher.planning.plan import Plan
from launcher.planning.search import Search
from launcher.tables import LINK_NAMES, format_seconds, format_size, table


def describe_plan(plan: Plan, advice: Sequence[Remedy]) -> str:
    case, seconds = plan.case, plan.seconds
    config, degrees = case.config, case.degrees
    ranks = "1 rank" if degrees.world == 1 else f"{degrees.world:,} ranks"
    if degrees.world > case.ranks_per_node:
        ranks += f" over {-(-degrees.world // case.ranks_per_node):,} nodes"
    name = config.model.name if config.model.type else config.model.path or config.model.name
    samples = f"sequences of {case.model.tokens:,} tokens" if case.model.tokens > 1 else "samples"
    lines = [
        f"{name} ({case.model.parameters:,} parameters) as {degrees}, on {ranks} of {case.hardware.name}",
        f"a step is {case.layout.microbatches} x {config.train.micro_batch} {samples} on "
        f"each rank, in {case.layout.dtype}",
        "",
        table(["stage", "layers", *Memory._fields, "peak"], _memory_rows(plan), left=2),
        "",
        verdict(plan),
        *(f"  {line}" for line in remedy_lines(plan, advice)),
        "",
    ]
    if plan.sent_bytes:
        rows = [
            [
                kind,
                LINK_NAMES[link.name],
                f"{link.ranks:,}",
                format_size(sent),
                format_seconds(seconds.communication[kind]),
            ]
            for kind, sent in plan.sent_bytes.items()
            for link in [case.link(kind)]
            if kind in seconds.communication
        ]
        lines += [table(["group", "link", "ranks", "a rank sends", "and waits"], rows, left=2), ""]
    mfu = f", MFU {plan.mfu:.1%}" if plan.mfu else ""
    lines.append(f"step: {format_seconds(seconds.total)}, {plan.tokens_per_second:,.0f} tokens/s{mfu} ({shares(plan)})")
    return "\n".join([*lines, *(f"note: {note}" for note in notes(plan))])


def verdict(plan: Plan) -> str:
    peak, capacity = format_size(plan.peak_bytes), format_size(plan.capacity_bytes)
    return f"{'fits' if plan.fits else 'does not fit'}: the peak is {peak}, and a rank can use {capacity}"


def remedy_lines(plan: Plan, advice: Sequence[Remedy]) -> list[str]:
    if not plan.fits and not advice:
        other = "" if plan.case.on_gpu else "plan for GPUs with hardware=h100, "
        return [f"no simple change makes it fit: {other}search with `launch tune`, or shorten data.seq_len"]
    return [f"it fits in {format_size(r.plan.peak_bytes)} with: {' '.join(r.overrides)}" for r in advice]


def reason(plan: Plan, best: Plan) -> str:
    """Why a layout has its place in a search."""
    if plan is best:
        return f"fastest: {shares(plan)}"
    ours, theirs = _parts(plan), _parts(best)
    part = max(ours, key=lambda name: ours[name] - theirs.get(name, 0))
    behind, extra = plan.seconds.total / best.seconds.total - 1, ours[part] - theirs.get(part, 0)
    mine, other = plan.case.config.train.recompute, best.case.config.train.recompute
    cause = f"{format_seconds(extra)} more in {part}"
    if part == "compute" and mine and mine != other and other is not True:
        cause += ", as it recomputes"
    return f"{behind:.1%} slower: {cause}" if behind > 0.0005 else "as fast as the first"


def nothing_fits(search: Search) -> list[str]:
    """What a search found instead, and then what to do."""
    assert search.smallest is not None
    plan, layout = search.smallest.plan, " ".join(as_overrides(search.smallest.values))
    cause = f"none of {search.valid:,} layouts on {search.nodes.world} ranks of {search.nodes.hardware.name} fits"
    sizes = f"needs {format_size(plan.peak_bytes)} of {format_size(plan.capacity_bytes)}"
    more = [f"it fits if you add to that {' '.join(remedy.overrides)}" for remedy in remedies(plan)[:1]]
    return [f"{cause}: the smallest, {layout}, {sizes}", *(more or ["use more nodes, or other hardware"])]


def _parts(plan: Plan) -> dict[str, float]:
    seconds = plan.seconds
    parts = {"compute": seconds.compute, "bubble": seconds.bubble, "optimizer": seconds.optimizer}
    return parts | {f"{kind} traffic": time for kind, time in seconds.communication.items()}


def shares(plan: Plan) -> str:
    """Where the step's time goes, largest first."""
    seconds = plan.seconds
    ranked = sorted(_parts(plan).items(), key=lambda part: -part[1])
    return ", ".join(f"{name} {time / seconds.total:.0%}" for name, time in ranked if time >= 0.005 * seconds.total)


def notes(plan: Plan) -> list[str]:
    case, config = plan.case, plan.case.config
    said = {
        "these are estimates for GPUs, and no GPU has checked the planner": case.on_gpu,
        "speeds are those of a typical CPU; `launch bench` measures this one, and hardware=h100 plans for GPUs": (
            not case.on_gpu and config.hardware.matmul_tflops is None
        ),
        "on CPUs, runtime includes a rough figure for freed memory that the C library keeps": not case.on_gpu,
        "rows are taken to be full; shorter ones take less time and memory": (
            case.model.tokens > 1 and config.data.kind != "text" and not config.data.pack
        ),
        "the router is taken to load its experts evenly": bool(case.model.blueprint.parts.experts),
        "memory is that of uncompiled layers, which usually keep more": config.train.compile,
        "the script is not read: this is the config's model in the built-in loop": bool(config.script),
        "the host memory that parallel.offload takes is not planned": case.on_gpu and config.parallel.offload,
        "engine.config is not read, and its buckets or offloading may change the memory": bool(config.engine.config),
    }
    return [note for note, applies in said.items() if applies]


def _memory_rows(plan: Plan) -> list[list[str]]:
    return [
        [
            str(load.index),
            ",".join(
                f"{span.start}-{span.stop - 1}" if len(span) > 1 else str(span.start) for span in load.layers if span
            ),
            *map(format_size, (*memory, sum(memory))),
        ]
        for load, memory in zip(plan.case.loads, plan.memory, strict=True)
    ]
