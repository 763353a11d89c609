"""report.html. Figures go to plotly.js as plain JSON, since building them in Python would slow every run."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import cv2
import numpy as np

from esvo_py.data import Array, State
from esvo_py.errors import ResultsError
from esvo_py.evaluation.outcome import MAX_PATH_POINTS, Outcome, depth_image, load_outcome, surface_image
from esvo_py.io.results import REPORT, SUMMARY, replacing

BLUE, GREY, GREEN, PINK = "#1668dc", "#8b95a5", "#2e9e5b", "#e0218a"
STATE_COLOURS = dict(zip((state.value for state in State), (GREY, GREEN, BLUE, "#d9412b")))
OUR_MARK = b'<meta name="generator" content="esvo_py">'


def write_report(
    folder: Path,
    truth: Array | None = None,
    alignment: str = "se3",
    depth_figures: Mapping[str, str] | None = None,
    path: Path | None = None,
) -> None:
    """Shows what is in `folder`, against the TUM rows `truth` where they overlap. Only an older report is replaced."""
    path = path or folder / REPORT
    if path.exists():
        with path.open("rb") as earlier:
            if OUR_MARK not in earlier.read(1000):
                raise ResultsError(f"{path} exists and is not a report of esvo's; name another file with --report")
    outcome = load_outcome(folder, truth, alignment)
    summary = outcome.summary
    try:
        findings = _table("Findings", ((f["kind"], f["message"]) for f in summary.get("findings", ())), wide=True)
        run = [_states(summary), _stages(summary), _table("Run", _facts(outcome))]
        run.append(_table("Settings", summary.get("settings", {}).items()))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ResultsError(f"{folder / SUMMARY} is not as esvo writes it; move it away") from None
    sections = [
        findings,
        _path(outcome),
        _map(outcome),
        _table("Trajectory error", outcome.score.describe().items() if outcome.score else ()),
        _errors(outcome),
        _table("Depth error", (depth_figures or {}).items(), wide=True),
        _moments(outcome),
        *run,
    ]
    page = Template(files(__package__).joinpath(REPORT).read_text("utf-8"))
    title = escape(str(summary.get("recording", folder.name)))
    before, after = page.substitute(title=title, sections="\n".join(sections), plotly="\0").rsplit("\0", 1)
    with replacing(path) as file:
        file.write(before.encode(errors="replace"))
        file.write(files("plotly").joinpath("package_data/plotly.min.js").read_bytes())
        file.write(after.encode())


def _section(title: str, body: str, wide: bool = False) -> str:
    return f'<section class="{"wide" * wide}"><h2>{title}</h2>{body}</section>' if body else ""


def _table(title: str, rows: Iterable[tuple[Any, Any]], wide: bool = False) -> str:
    cells = "".join(f"<tr><th>{escape(str(name))}</th><td>{escape(str(value))}</td></tr>" for name, value in rows)
    return _section(title, cells and f"<table>{cells}</table>", wide)


def _figure(title: str, traces: list[dict[str, Any]], height: int, **layout: Any) -> str:
    layout = {
        "height": height,
        "margin": {"l": 60, "r": 10, "t": 30, "b": 45},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        **layout,
    }
    text = json.dumps({"data": traces, "layout": layout}, default=lambda array: array.astype(float).round(4).tolist())
    text = text.replace("<", "\\u003c")  # nothing in it can end the script
    return _section(title, f'<div></div><script class="figure" type="application/json">{text}</script>')


def _axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "zeroline": False, **more}


def _facts(outcome: Outcome) -> Iterator[tuple[str, Any]]:
    summary = outcome.summary
    if "duration_s" in summary:
        yield "Duration", f"{summary['duration_s']:.2f} s"
    yield "Poses", len(outcome.rows)
    yield from ((name.title(), summary["slam"][name]) for name in ("places", "loops") if summary.get("slam"))
    yield from ((f"Time {state}", f"{seconds:.2f} s") for state, seconds in summary.get("state_seconds", {}).items())
    yield from ((f"Dropped: {what}", count) for what, count in summary.get("dropped", {}).items())


def _lines(outcome: Outcome, kind: str, axes: str) -> list[dict[str, Any]]:
    paths = ("truth", outcome.true_path, GREY, 5), ("estimate", outcome.path, BLUE, 2 if axes == "xy" else 5)
    return [
        {"type": kind, "mode": "lines", "name": name, "line": {"color": colour, "width": width}, **dict(zip(axes, p.T))}
        for name, p, colour, width in paths
        if len(p)
    ]


def _path(outcome: Outcome) -> str:
    lines = _lines(outcome, "scatter", "xy")
    marks = ("places", outcome.places, GREEN, 5), ("loops", outcome.loops[:, 0], PINK, 9)
    for name, points, colour, size in (mark for mark in marks if len(mark[1])):
        marker = {"color": colour, "size": size}
        lines.append({"mode": "markers", "name": name, "marker": marker, "x": points[:, 0], "y": points[:, 1]})
    return _figure("Path from above", lines, 480, xaxis=_axis("m"), yaxis=_axis("m", scaleanchor="x")) if lines else ""


def _map(outcome: Outcome) -> str:
    points = outcome.points
    if not len(points):
        return ""
    low, high = np.percentile(points, (1, 99), axis=0)
    x, y, z = points[(np.abs(points - (low + high) / 2) <= 0.6 * (high - low)).all(1)].T  # strays would shrink the view
    marker = {"size": 1.2, "color": z, "colorscale": "Viridis"}
    cloud = {"type": "scatter3d", "mode": "markers", "name": "map", "x": x, "y": y, "z": z, "marker": marker}
    scene = {"aspectmode": "data", "camera": {"eye": {"x": -1.5, "y": -0.9, "z": 1.2}}}
    traces = [cloud, *_lines(outcome, "scatter3d", "xyz")]
    return _figure("Map (drag to turn)", traces, 480, scene=scene, margin=dict.fromkeys("lrtb", 0))


def _moments(outcome: Outcome) -> str:
    figures = ""
    for t, surface, depth in outcome.moments:
        coloured, key = depth_image(depth)
        for_page = (
            b64encode(cv2.imencode(".png", image)[1].data).decode() for image in (surface_image(surface), coloured)
        )
        images = "".join(f'<img alt="" src="data:image/png;base64,{png}">' for png in for_page)
        figures += f"<figure>{images}<figcaption>{t - outcome.moments[0][0]:.2f} s; {key}</figcaption></figure>"
    return _section("Left time surface and depth", figures, wide=True)


def _errors(outcome: Outcome) -> str:
    if not outcome.comparison:
        return ""
    t, errors = outcome.comparison.t, outcome.comparison.errors_m
    starts = np.arange(0, len(t), -(-len(t) // MAX_PATH_POINTS))
    worst = np.maximum.reduceat(errors, starts)  # thinning must not hide a spike
    line = {"x": t[starts] - outcome.rows[0, 0], "y": 100 * worst, "mode": "lines", "line": {"color": BLUE}}
    axes = {"xaxis": _axis("s from the first pose"), "yaxis": _axis("cm", rangemode="tozero")}
    return _figure("Position error", [line], 240, **axes)


def _states(summary: Mapping[str, Any]) -> str:
    if not summary.get("states"):
        return ""
    times, names = map(np.array, zip(*summary["states"]))
    starts = times - times[0]
    lengths = np.diff(starts, append=max(starts[-1], summary.get("duration_s", 0)))
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": state,
            "marker": {"color": colour, "line": {"color": colour, "width": 1}},
        }
        | {"base": starts[names == state], "x": lengths[names == state], "y": [state] * int(sum(names == state))}
        for state, colour in STATE_COLOURS.items()
    ]
    return _figure("States", bars, 240, barmode="overlay", showlegend=False, xaxis=_axis("s"))


def _stages(summary: Mapping[str, Any]) -> str:
    seconds = summary.get("stage_seconds")
    if not seconds:
        return ""
    bars = {"type": "bar", "x": [escape(name) for name in seconds], "y": [*seconds.values()], "marker": {"color": BLUE}}
    return _figure("Time per stage", [bars], 240, yaxis=_axis("s"))
