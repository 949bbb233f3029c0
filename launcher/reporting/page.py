"""From runs to the page's cards. Whatever a run lacks is left out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.resources import files
from statistics import fmean, median
from typing import Any

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from launcher.config.changes import changed
from launcher.config.length import known_steps
from launcher.config.schema.planning import HardwareConfig
from launcher.errors import RequestError
from launcher.reporting import charts
from launcher.reporting.runs import Json, ReportedRun
from launcher.tables import format_seconds, format_size
from launcher.topology import Degrees
from launcher.topology.axes import FILL_AXIS, LAYER_AXIS

_CURVES = {"loss": "Loss", "grad_norm": "Gradient norm", "tokens_per_second": "Throughput (tokens/s)"}
_MOST_NODES, _MOST_DETAILED = 16, 12


@dataclass
class Card:
    """A plot, a table or the rank grid."""

    title: str
    figure: Any = None
    rows: list[list[str]] = field(default_factory=list)
    """The first is the header."""
    grid: list[tuple[str, list[Json]]] = field(default_factory=list)
    note: str = ""
    wide: bool = False


@dataclass
class PageSection:
    title: str
    cards: list[Card]
    figures: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    config: str = ""


def render(title: str, runs: Sequence[ReportedRun], is_sweep: bool) -> str:
    plans = _plans(runs)
    if is_sweep:
        details = [_section(run, plan, curves=False) for run, plan in zip(runs, plans, strict=True) if run.metrics]
        sections = [PageSection(title, list(_sweep_cards(runs, plans))), *details[:_MOST_DETAILED]]
    else:
        sections = [_section(runs[0], plans[0], curves=True)]
    template = (files("launcher.reporting") / "page.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(template)
    return page.render(title=title, sections=sections, plotly=get_plotlyjs())


def _plans(runs: Sequence[ReportedRun]) -> list[Json | None]:
    """For the ranks and the device that each run had. A model that is not on this machine cannot be planned."""
    plans: list[Json | None] = [None] * len(runs)
    if not any(run.topology for run in runs):
        return plans
    # These import torch, which a page without plans does not need.
    from launcher.hardware import find_hardware
    from launcher.planning.advice import quietly
    from launcher.planning.model import Model
    from launcher.planning.plan import Nodes, make_plan

    models: dict[str, Model] = {}
    for number, run in enumerate(runs):
        if run.config and run.names_its_model and (topology := run.topology):
            start = run.starts[-1]
            settled = {f"parallel.{axis}": size for axis, size in vars(topology.degrees).items()}
            # Memory depends on the device that the run had, whatever its profile assumed.
            config = replace(changed(run.config, settled), hardware=HardwareConfig(device=start["device"]))
            with suppress(RequestError), quietly():
                nodes = Nodes(find_hardware(config), topology.world, start["ranks_per_node"])
                # A `Model` keeps traces, which depend on more of the config than the model's section. The points
                # of a sweep over rates or seeds share one.
                sections = (config.model, config.data, config.loss, config.objective, config.plugins, config.engine)
                key = repr((sections, replace(config.optim, lr=0.0), replace(config.train, seed=0)))
                model = models[key] = models.get(key) or Model(config)
                plans[number] = make_plan(config, nodes, model).document()
    return plans


def _figures(run: ReportedRun) -> dict[str, str]:
    figures = {"status": run.status}
    if run.config and run.config.script:
        figures["script"] = run.config.script
    if run.config and run.names_its_model:
        figures["model"] = (not run.config.model.type and run.config.model.path) or run.config.model.name
    if run.topology:
        figures["layout"] = str(run.topology.degrees)
    if run.metrics:
        total = run.config and known_steps(run.config)
        figures["steps"] = f"{run.metrics[-1]['step']:,}" + (f" of {total:,}" if total else "")
    shown = (
        ("loss", "loss", lambda values: f"{values[-1]:.4f}"),
        ("val loss", "val_loss", lambda values: f"{values[-1]:.4f}"),
        ("tokens/s", "tokens_per_second", lambda values: f"{median(values):,.0f}"),
        ("step time", "step_seconds", lambda values: format_seconds(median(values))),
        ("MFU", "mfu", lambda values: f"{median(values):.1%}"),
        ("peak memory", "peak_memory_bytes", lambda values: format_size(max(values))),
    )
    for name, key, show in shown:
        if key in ("loss", "val_loss") and run.ended_without(key):
            figures[name] = "not finite"
        elif values := run.series(key)[1]:
            figures[name] = show(values)
    return figures


def _section(run: ReportedRun, plan: Json | None, curves: bool) -> PageSection:
    cards = list(_curves(run)) if curves else []
    if peak := run.peak_memory_bytes:
        note = "No plan could be made for this run here."
        if plan:
            note = f"Planned {format_size(plan['peak_memory_bytes'])}, measured {format_size(peak)}: "
            note += f"the plan is {plan['peak_memory_bytes'] / peak - 1:+.1%} off."
        cards.append(Card("Memory against the plan", charts.memory(peak, plan), note=note))
    if run.measured:
        note = f"Step {run.measured['step']}. Waiting for a slower rank counts as communication, or as the bubble."
        cards.append(Card("Where a step's time goes", charts.rank_times(run), note=note))
    if run.topology:
        cards.append(_grid(run))
    if run.measured and any(rank["sent_bytes"] for rank in run.measured["ranks"]):
        cards.append(Card("Traffic of the mean rank in a step", rows=_traffic(run.measured["ranks"], plan)))
    if run.starts:
        cards.append(_restarts(run))
    return PageSection(run.name, cards, _figures(run), run.error, run.config_text)


def _curves(run: ReportedRun) -> Iterator[Card]:
    restarts = [start["step"] for start in run.starts[1:]]
    keys = dict.fromkeys(key for line in run.metrics for key in line)
    held_out = [key for key in keys if key.startswith(("val", "eval")) and "loss" in key]
    for key, title in _CURVES.items():
        if key in keys:
            names = [key, *held_out] if key == "loss" else [key]
            series = [(name, *run.series(name)) for name in names]
            yield Card(title, charts.lines(series, restarts, from_zero=key != "loss"))


def _sweep_cards(runs: Sequence[ReportedRun], plans: Sequence[Json | None]) -> Iterator[Card]:
    figures = [_figures(run) | ({"error": run.error.partition("\n")[0]} if run.error else {}) for run in runs]
    columns = list(dict.fromkeys(name for one in sorted(figures, key=len, reverse=True) for name in one))
    rows = [[run.name, *(one.get(name, "") for name in columns)] for run, one in zip(runs, figures, strict=True)]
    more = f"The first {_MOST_DETAILED} runs are shown in detail below. `launch report RUN_DIR` draws any other."
    yield Card("Runs", rows=[["run", *columns], *rows], wide=True, note=more if len(runs) > _MOST_DETAILED else "")
    ran = [(run, plan) for run, plan in zip(runs, plans, strict=True) if run.series("peak_memory_bytes")[1]]
    if ran:
        for key, title in _CURVES.items():
            yield Card(title, charts.lines([(run.name, *run.series(key)) for run, _ in ran], from_zero=key != "loss"))
        measured = [int(run.series("peak_memory_bytes")[1][-1]) for run, _ in ran]
        planned = [plan["peak_memory_bytes"] if plan and run.peak_memory_bytes else None for run, plan in ran]
        yield Card("Memory against the plan", charts.memory_of_sweep([run.name for run, _ in ran], measured, planned))


def _grid(run: ReportedRun) -> Card:
    topology, per_node = run.topology, run.starts[-1]["ranks_per_node"]
    assert topology is not None
    axes = [axis for axis, size in vars(topology.degrees).items() if size > 1]
    coloured = LAYER_AXIS if LAYER_AXIS in axes else next(iter(axes), FILL_AXIS)
    nodes, grid = -(-topology.world // per_node), []
    for node in range(min(nodes, _MOST_NODES)):
        cells = []
        for rank in range(node * per_node, min(topology.world, (node + 1) * per_node)):
            at = topology.coordinates(rank)
            colour = charts.COLOURS[at[coloured] % len(charts.COLOURS)]
            cells.append({"rank": rank, "at": [f"{axis} {at[axis]}" for axis in axes], "colour": colour})
        host = f" ({run.measured['ranks'][node * per_node]['host']})" if run.measured else ""
        grid.append((f"node {node}{host}", cells))
    note = f"Coloured by {coloured}."
    if nodes > _MOST_NODES:
        note += f" The first {_MOST_NODES} of {nodes:,} nodes."
    return Card("Rank grid", grid=grid, note=note)


def _traffic(ranks: Sequence[Json], plan: Json | None) -> list[list[str]]:
    rows = [["group", "sent", "planned", "waited"]]
    for kind in sorted({kind for rank in ranks for kind in rank["sent_bytes"]}):
        sent, waited = (fmean(rank[key].get(kind, 0) for rank in ranks) for key in ("sent_bytes", "waited_seconds"))
        planned = format_size(plan["groups"][kind]["bytes_per_step"]) if plan and kind in plan["groups"] else ""
        rows.append([kind, format_size(sent), planned, format_seconds(waited)])
    return rows


def _restarts(run: ReportedRun) -> Card:
    rows = [["start", "time (UTC)", "after step", "layout"]]
    for number, start in enumerate(run.starts, start=1):
        when = datetime.fromtimestamp(start["time"], UTC).strftime("%Y-%m-%d %H:%M:%S")
        rows.append([str(number), when, f"{start['step']:,}", str(Degrees(**start["degrees"]))])
    note = "A dotted line in the plots marks each restart." if len(run.starts) > 1 else "The run was never restarted."
    return Card("Restarts", rows=rows, note=note)
