"""report.html: one page that opens offline, of one run or of several side by side."""

import json
import math
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import ResultsError
from esvo_py.evaluation import figures
from esvo_py.evaluation.outcome import Outcome, depth_image, depth_range, load_outcome, surface_image
from esvo_py.io.results import REPORT, SUMMARY, replacing

OUR_MARK = b'<meta name="generator" content="esvo_py">'
SCALE_LABELS = 5


def write_report(
    folder: Path,
    truth: Array | None = None,
    alignment: str = "se3",
    depth_figures: Mapping[str, str] | None = None,
    path: Path | None = None,
) -> None:
    """Shows what is in `folder`, against the TUM rows `truth` where they overlap."""
    outcome = load_outcome(folder, truth, alignment)
    summary, runs = outcome.summary, {"estimate": outcome}
    with _blaming(folder / SUMMARY):
        sections = [
            _table("Findings", ((f["kind"], f["message"]) for f in summary.get("findings", ())), wide=True),
            _chart("Path from above", figures.paths(runs)),
            _chart("Map (drag to turn)", figures.cloud(outcome)),
            _table("Trajectory error", outcome.score.describe().items() if outcome.score else ()),
            _chart("Position error", figures.errors(runs)),
            _table("Depth error", (depth_figures or {}).items(), wide=True),
            _moments(outcome),
            _chart("Tracking quality", figures.quality(outcome), wide=True),
            _chart("States", figures.states(runs)),
            _chart("Time per stage", figures.stages(outcome)),
            _table("Run", _facts(outcome)),
            _table("Settings", summary.get("settings", {}).items()),
        ]
    _write_page(path or folder / REPORT, str(summary.get("recording") or folder.name), sections)


def write_comparison(
    sources: Sequence[Path], truth: Array | None, alignment: str, scores: Sequence[Sequence[str]], path: Path
) -> None:
    """Shows several folders or TUM files together. `scores` is a table with a row of headings."""
    runs = {str(source): load_outcome(source, truth, alignment) for source in sources}
    with _blaming(f"one of the runs' {SUMMARY}"):
        settings = [outcome.summary.get("settings", {}) for outcome in runs.values()]
        names = dict.fromkeys(name for some in settings for name in some)
        differing = [name for name in names if len({str(some[name]) for some in settings if name in some}) > 1]
        rows = [(run, *(some.get(name, "-") for name in differing)) for run, some in zip(runs, settings)]
        findings = [(run, f["message"]) for run, outcome in runs.items() for f in outcome.summary.get("findings", ())]
        sections = [
            _table("Errors", scores, wide=True),
            _chart("Paths from above", figures.paths(runs), wide=True),
            _chart("Position error", figures.errors(runs)),
            _chart("States", figures.states(runs)),
            _table("Settings that differ", [("Run", *differing), *rows] if differing else (), wide=True),
            _table("Findings", findings, wide=True),
        ]
    _write_page(path, f"{len(runs)} runs", sections)


@contextmanager
def _blaming(summary: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ResultsError(f"{summary} is not as esvo writes it; move it away") from error


def _write_page(path: Path, title: str, sections: list[str]) -> None:
    """Only an older report is replaced."""
    if path.exists():
        with path.open("rb") as earlier:
            if OUR_MARK not in earlier.read(1000):
                raise ResultsError(f"{path} exists and is not a report of esvo's; name another file with --report")
    page = Template(files(__package__).joinpath(REPORT).read_text("utf-8"))
    before, after = page.substitute(title=escape(title), sections="\n".join(sections), plotly="\0").rsplit("\0", 1)
    with replacing(path) as file:
        file.write(before.encode(errors="replace"))
        file.write(files("plotly").joinpath("package_data/plotly.min.js").read_bytes())
        file.write(after.encode())


def _section(title: str, body: str, wide: bool = False) -> str:
    return f'<section class="{"wide" * wide}"><h2>{title}</h2>{body}</section>' if body else ""


def _table(title: str, rows: Iterable[Sequence[Any]], wide: bool = False) -> str:
    body = ""
    for name, *values in rows:
        cells = "".join(f"<td>{escape(str(value))}</td>" for value in values)
        body += f"<tr><th>{escape(str(name))}</th>{cells}</tr>"
    return _section(title, body and f"<table>{body}</table>", wide)


def _chart(title: str, figure: figures.Figure, wide: bool = False) -> str:
    if figure is None:
        return ""
    text = json.dumps(figure, default=_listed)
    text = text.replace("<", "\\u003c")  # nothing in it can end the script
    return _section(title, f'<div></div><script class="figure" type="application/json">{text}</script>', wide)


def _listed(array: Array) -> list[float | None]:
    """To a tenth of a millimetre. JSON has no NaN, and plotly leaves a gap for null."""
    return [value if math.isfinite(value) else None for value in array.astype(float).round(4).tolist()]


def _facts(outcome: Outcome) -> Iterator[tuple[str, Any]]:
    summary = outcome.summary
    if "duration_s" in summary:
        yield "Duration", f"{summary['duration_s']:.2f} s"
    if source := summary.get("calibration", {}).get("source"):
        yield "Calibration", source
    yield "Poses", len(outcome.rows)
    yield from ((name.title(), summary["slam"][name]) for name in ("places", "loops") if summary.get("slam"))
    yield from ((f"Time {state}", f"{seconds:.2f} s") for state, seconds in summary.get("state_seconds", {}).items())
    yield from ((f"Dropped: {what}", count) for what, count in summary.get("dropped", {}).items() if count)


def _moments(outcome: Outcome) -> str:
    """All depth images share one colour scale, which is drawn above them."""
    if not outcome.moments:
        return ""
    near, far = depth_range([moment.depth for moment in outcome.moments])
    labels = "".join(f"<span>{metres:.3g} m</span>" for metres in np.geomspace(near, far, SCALE_LABELS))
    scale = _image(depth_image(np.geomspace(near, far, 256)[None], near, far))
    body = f'<div class="scale">{scale}<div>{labels}</div></div>'
    for t, surfaces, depth in outcome.moments:
        images = "".join(_image(surface_image(surface), "jpeg") for surface in surfaces)
        images += _image(depth_image(depth, near, far))
        body += f"<figure><figcaption>{t - outcome.moments[0].t:.2f} s</figcaption>{images}</figure>"
    cameras = "Left and right time surfaces" if len(outcome.moments[0].surfaces) > 1 else "Left time surface"
    return _section(f"{cameras}, and depth", body, wide=True)


def _image(pixels: Array, kind: str = "png") -> str:
    text = b64encode(cv2.imencode(f".{kind}", pixels)[1].data).decode()
    return f'<img alt="" src="data:image/{kind};base64,{text}">'
