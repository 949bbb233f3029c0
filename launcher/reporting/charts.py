"""The plots."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from launcher.reporting.runs import ReportedRun

GIB = 2**30
# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#7F7F7F", "#C9BC2A")
_TIME_PARTS = {"compute": COLOURS[0], "communication": COLOURS[1], "bubble": "#B8BEC6", "data": COLOURS[2]}
_MOST_POINTS, _MOST_RANKS = 4000, 32


def lines(
    series: Sequence[tuple[str, list[int], list[float]]], restarts: Sequence[int] = (), from_zero: bool = False
) -> Any:
    """Values over steps, with a dotted line where the run was started again."""
    figure = _figure("step", legend=len(series) > 1)
    for number, (name, steps, values) in enumerate(series):
        steps, values = thinned(steps, values)
        style = {"width": 1.6, "dash": ("solid", "dash", "dot")[number // len(COLOURS) % 3]}
        figure.add_scatter(
            x=steps, y=values, name=_text(name), mode="lines+markers" if len(steps) < 12 else "lines", line=style
        )
    for step in sorted(set(restarts)):
        figure.add_vline(step + 0.5, line={"dash": "dot", "color": COLOURS[5], "width": 1})
    return figure.update_yaxes(rangemode="tozero" if from_zero else "normal")


def thinned(steps: list[int], values: list[float]) -> tuple[list[int], list[float]]:
    """Of a long run, the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    array = np.asarray(values)
    stretches = np.array_split(np.arange(len(steps)), _MOST_POINTS // 2)
    kept = sorted({int(at[pick(array[at])]) for at in stretches for pick in (np.argmin, np.argmax)})
    return [steps[index] for index in kept], [values[index] for index in kept]


def memory(measured: int, plan: dict[str, Any] | None) -> Any:
    """The measured peak over each stage's planned one, by part."""
    figure = _figure("GiB").update_layout(barmode="stack").update_yaxes(autorange="reversed", type="category")
    figure.add_bar(y=["measured"], x=[measured / GIB], name="largest rank", orientation="h", marker_color="#30363D")
    if not plan:
        return figure
    stages = plan["stages"]
    names = [f"plan, stage {number}" if len(stages) > 1 else "plan" for number in range(len(stages))]
    for colour, part in zip(COLOURS, stages[0]["memory_bytes"], strict=False):
        sizes = [stage["memory_bytes"][part] / GIB for stage in stages]
        figure.add_bar(y=names, x=sizes, name=part, orientation="h", marker_color=colour)
    return figure


def memory_of_sweep(names: Sequence[str], measured: Sequence[int], planned: Sequence[int | None]) -> Any:
    figure = _figure("GiB").update_yaxes(autorange="reversed", type="category")
    for name, sizes in (("measured", measured), ("planned", planned)):
        figure.add_bar(y=[*map(_text, names)], x=[size and size / GIB for size in sizes], name=name, orientation="h")
    return figure.update_layout(height=max(280, 90 + 30 * len(names)))


def rank_times(run: ReportedRun) -> Any:
    """Of many ranks, those that compute longest and shortest: the first hold all others up."""
    assert run.measured and run.topology
    ranks, topology = run.measured["ranks"], run.topology
    busy = sorted(range(len(ranks)), key=lambda rank: ranks[rank]["compute_seconds"] + ranks[rank]["data_seconds"])
    shown = sorted({*busy[: _MOST_RANKS // 2], *busy[-_MOST_RANKS // 2 :]})
    figure = _figure("seconds").update_layout(barmode="stack", height=max(280, 90 + 20 * len(shown)))
    for part, colour in _TIME_PARTS.items():
        seconds = [ranks[rank][f"{part}_seconds"] for rank in shown]
        figure.add_bar(y=[*map(topology.describe, shown)], x=seconds, name=part, orientation="h", marker_color=colour)
    return figure.update_yaxes(autorange="reversed")


def _figure(x_title: str, legend: bool = True) -> Any:
    axis = {"gridcolor": "#E8EAED", "zeroline": False, "automargin": True}
    return go.Figure(
        layout={
            "template": "none",
            "height": 280,
            "margin": {"l": 50, "r": 12, "t": 8, "b": 40},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "colorway": COLOURS,
            "showlegend": legend,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "hoverlabel": {"namelength": -1},
            "xaxis": axis | {"title": {"text": x_title}},
            "yaxis": axis | {"ticklabelstandoff": 6},
        }
    )


def _text(label: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(label, quote=False)
