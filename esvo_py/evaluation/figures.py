"""The report's charts, as the plain JSON that plotly.js takes. Its Python side would slow every run."""

from collections.abc import Mapping
from html import escape
from itertools import cycle
from typing import Any

import numpy as np

from esvo_py.data import Array, State
from esvo_py.evaluation.outcome import MAX_PATH_POINTS, Outcome

Figure = dict[str, Any] | None  # None where there is nothing to show
Runs = Mapping[str, Outcome]  # by the name in the legend

BLUE, GREY, GREEN, PINK, RED, BLACK = "#1668dc", "#8b95a5", "#2e9e5b", "#e0218a", "#d9412b", "#1c2430"
RUN_COLOURS = BLUE, "#e8820c", GREEN, "#8e44ad", RED, "#0fa3b1"
STATE_COLOURS = {State.WAITING: GREY, State.TRACKING: GREEN, State.HOLDING: BLUE, State.LOST: RED}
# For each curve of quality.csv: its title, and how a stretch is thinned so that its worst value stays.
QUALITY_CURVES: dict[str, tuple[str, np.ufunc]] = {
    "inlier_share": ("inlier share", np.fmin),
    "residual_px": ("residual (px)", np.fmax),
    "landmarks": ("landmarks", np.fmin),
    "position_sigma_m": ("sigma (m)", np.fmax),
}


def paths(runs: Runs) -> Figure:
    """From above, with each start marked. One run also shows its places and loops."""
    if not (traces := _lines(runs, "scatter", "xy")):
        return None
    first = next(iter(runs.values()))
    marks = ("places", first.places, GREEN, 5), ("loops", first.loops[:, 0], PINK, 9)
    for name, points, colour, size in marks if len(runs) == 1 else ():
        if len(points):
            marker = {"color": colour, "size": size}
            traces.append({"mode": "markers", "name": name, "marker": marker, "x": points[:, 0], "y": points[:, 1]})
    x, y, _ = (f"{name} (m)" for name in first.axes)
    return _figure([*traces, _starts(runs, "scatter", "xy")], 480, xaxis=_axis(x), yaxis=_axis(y, scaleanchor="x"))


def cloud(outcome: Outcome) -> Figure:
    """The map and the path in 3D."""
    points, runs = outcome.points, {"estimate": outcome}
    if not len(points):
        return None
    low, high = np.percentile(points, (1, 99), axis=0)
    x, y, z = points[(np.abs(points - (low + high) / 2) <= 0.6 * (high - low)).all(1)].T  # strays would shrink the view
    marker = {"size": 1.2, "color": z, "colorscale": "Viridis"}
    traces = [{"type": "scatter3d", "mode": "markers", "name": "map", "x": x, "y": y, "z": z, "marker": marker}]
    if len(outcome.path):
        traces += [*_lines(runs, "scatter3d", "xyz"), _starts(runs, "scatter3d", "xyz")]
    axes = {f"{shown}axis": _axis(f"{name} (m)", nticks=6) for shown, name in zip("xyz", outcome.axes)}
    scene = {"aspectmode": "data", "camera": {"eye": {"x": -1.7, "y": -1.1, "z": 1.4}}, **axes}
    return _figure(traces, 480, scene=scene, margin=dict.fromkeys("lrtb", 0))


def errors(runs: Runs) -> Figure:
    """The distance from the truth over time."""
    start = min((outcome.rows[0, 0] for outcome in runs.values() if outcome.comparison), default=None)
    traces = [
        _curve(pair.t - start, 100 * pair.errors_m, np.fmax, colour, name=escape(name))
        for (name, outcome), colour in zip(runs.items(), cycle(RUN_COLOURS))
        if (pair := outcome.comparison)
    ]
    axes = {"xaxis": _axis("s from the first pose"), "yaxis": _axis("cm", rangemode="tozero")}
    return _figure(traces, 240, **axes) if traces else None


def states(runs: Runs) -> Figure:
    """A bar for each run, coloured by its state over time."""
    bars: dict[str, list[tuple[float, float, str]]] = {state: [] for state in STATE_COLOURS}
    for name, outcome in runs.items():
        if changes := outcome.summary.get("states"):
            starts = np.array([t for t, _ in changes]) - changes[0][0]
            lengths = np.diff(starts, append=max(starts[-1], outcome.summary.get("duration_s", 0))).clip(0)
            for (_, state), start, length in zip(changes, starts, lengths):
                bars[state].append((round(start, 3), round(length, 3), escape(name)))
    traces = [
        {"type": "bar", "orientation": "h", "name": state.value, **dict(zip(("base", "x", "y"), zip(*bars[state])))}
        | {"marker": {"color": colour, "line": {"color": colour, "width": 1}}}  # the line keeps a short bar in view
        for state, colour in STATE_COLOURS.items()
        if bars[state]
    ]
    axes = {"xaxis": _axis("s"), "yaxis": {"type": "category", "automargin": True, "visible": len(runs) > 1}}
    return (
        _figure(traces, max(240, 100 + 30 * len(runs)), barmode="overlay", showlegend=True, **axes) if traces else None
    )


def quality(outcome: Outcome) -> Figure:
    """How well the events bore out each measured pose, and how sure every pose is."""
    rows = outcome.quality
    measured = rows["landmarks"] > 0
    if not measured.any():
        return None
    traces, axes = [], {}
    for number, (field, (title, worst)) in enumerate(QUALITY_CURVES.items(), 1):
        values = np.where(measured | (field == "position_sigma_m"), rows[field], np.nan)
        traces.append(_curve(rows["t"] - rows["t"][0], values, worst, BLUE, name=title, yaxis=f"y{number}"))
        axes[f"yaxis{number}".removesuffix("1")] = _axis(title, rangemode="tozero")
    grid = {"rows": len(traces), "columns": 1, "pattern": "coupled"}
    return _figure(traces, 480, grid=grid, showlegend=False, xaxis=_axis("s"), **axes)


def stages(outcome: Outcome) -> Figure:
    """Processor time."""
    if not (seconds := outcome.summary.get("stage_seconds")):
        return None
    bars = {"type": "bar", "x": [escape(name) for name in seconds], "y": [*seconds.values()], "marker": {"color": BLUE}}
    return _figure([bars], 240, yaxis=_axis("processor s"))


def _figure(traces: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    margin, legend = {"l": 60, "r": 10, "t": 55, "b": 45}, {"orientation": "h", "y": 1, "yanchor": "bottom"}
    return {"data": traces, "layout": {"height": height, "margin": margin, "legend": legend, **layout}}


def _axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "zeroline": False, **more}


def _curve(t: Array, values: Array, worst: np.ufunc, colour: str, **more: Any) -> dict[str, Any]:
    """Thinned to the worst value of each stretch, so that no spike is hidden."""
    starts = np.arange(0, len(t), -(-len(t) // MAX_PATH_POINTS))
    line = {"color": colour, "width": 1.5}
    return {"x": t[starts], "y": worst.reduceat(values, starts), "mode": "lines", "line": line, **more}


def _lines(runs: Runs, kind: str, axes: str) -> list[dict[str, Any]]:
    longest = max(runs.values(), key=lambda outcome: outcome.score.span_s if outcome.score else 0)
    lines = [("truth", longest.true_path, GREY, 5)]
    for (name, outcome), colour in zip(runs.items(), cycle(RUN_COLOURS)):
        lines.append((escape(name), outcome.path, colour, 2 if axes == "xy" else 5))
    return [
        {"type": kind, "mode": "lines", "name": name, "line": {"color": colour, "width": width}, **dict(zip(axes, p.T))}
        for name, p, colour, width in lines
        if len(p)
    ]


def _starts(runs: Runs, kind: str, axes: str) -> dict[str, Any]:
    points = np.concatenate([outcome.path[:1] for outcome in runs.values()])
    marker = {"color": BLACK, "size": 11 if axes == "xy" else 4, "symbol": "diamond"}
    return {"type": kind, "mode": "markers", "name": "start", "marker": marker, **dict(zip(axes, points.T))}
