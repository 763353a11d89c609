"""`esvo eval`: the errors of one or more runs, or of any TUM file."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

from esvo_py.data import Array
from esvo_py.errors import ResultsError
from esvo_py.evaluation.depth import MAX_DEPTH_M, DepthScore, open_depth, score_depth
from esvo_py.evaluation.outcome import trajectory_file
from esvo_py.evaluation.picture import write_picture
from esvo_py.evaluation.report import write_comparison, write_report
from esvo_py.evaluation.trajectory import ALIGNMENTS, TrajectoryScore, score_trajectory
from esvo_py.evaluation.truth import depth_pairs, true_poses
from esvo_py.io.results import DEPTH, PICTURE, REPORT, SUMMARY, TRAJECTORY, read_poses, read_summary

Scores = dict[str, TrajectoryScore | DepthScore]
# The table of several runs. For each heading: the score, its field, and the factor to the heading's unit.
COLUMNS = {
    "ATE cm": ("trajectory", "ate_m", 100),
    "ATE %": ("trajectory", "ate_percent", 1),
    "Rotation deg": ("trajectory", "rotation_deg", 1),
    "Over 1 s cm": ("trajectory", "rpe_m", 100),
    "Covered %": ("trajectory", "coverage", 100),
    "Median depth cm": ("depth", "median_cm", 1),
    "1PE %": ("depth", "over_1px_percent", 1),
    "Density %": ("depth", "density_percent", 1),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """What to score, and against what."""
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="DIR", help="an output folder or a TUM file; several are compared")
    add("--truth", type=Path, required=True, metavar="PATH", help="a TUM file, a bag, a dataset or a simulated folder")
    add("--align", choices=ALIGNMENTS, default="se3", help="of the trajectory with the truth (default: se3)")
    add("--frame", choices=("rectified", "raw"), default="rectified", help="in which MVSEC or DSEC depth is compared")
    add("--calibration", type=Path, metavar="FILE", help="MVSEC's or DSEC's own, if it is not beside the truth")
    add("--max-depth", type=float, default=MAX_DEPTH_M, metavar="M", help="leave out what is further (default: 50)")
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help="default: DIR/report.html, and none for a TUM file or for several runs",
    )
    add("--picture", type=Path, metavar="PNG", help="also draw the path and the map in one image")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    """Scores whatever both sides have, prints it, and writes the report."""
    if missing := [path for path in args.results if not path.exists()]:
        raise ResultsError(f"{missing[0]} does not exist; check the path")
    if args.picture and (len(args.results) > 1 or (args.picture.exists() and args.picture.name != PICTURE)):
        raise ResultsError(f"--picture takes one run and a new file; found {len(args.results)} and {args.picture}")
    truth = true_poses(args.truth)
    runs = {path: _score(path, truth, args) for path in args.results}
    (first, scores), several = next(iter(runs.items())), len(runs) > 1
    if args.json:
        objects = {path: {"truth": str(args.truth), **_figures(runs[path])} for path in runs}
        print(json.dumps([{"results": str(path), **objects[path]} for path in runs] if several else objects[first]))
    elif several:
        _print_table(_table(runs), f"Against {args.truth}, after {ALIGNMENTS[args.align]}")
    else:
        for name, score in scores.items():
            print(f"{name.capitalize()} against {args.truth}")
            print(*(f"  {label:22}{text}" for label, text in score.describe().items()), sep="\n")

    if args.picture:
        write_picture(first, truth, args.picture)
    report = args.report or (first / REPORT if first.is_dir() and not several else None)
    if report and several:
        write_comparison(list(runs), truth, args.align, _table(runs), report)
    elif report:
        write_report(first, truth, args.align, scores["depth"].describe() if "depth" in scores else None, report)
    if report and not args.json:
        print(f"Report: {report}")


def _score(path: Path, truth: Array | None, args: argparse.Namespace) -> Scores:
    if (path / SUMMARY).exists():
        read_summary(path)  # refuses a newer format
    rows = read_poses(file) if (file := trajectory_file(path)) else None
    scores: Scores = {}
    try:
        if rows is not None and truth is not None:
            scores["trajectory"] = score_trajectory(rows, truth, args.align)
    except ResultsError as error:
        raise ResultsError(f"{path}: {error}") from None
    if (path / DEPTH).exists():
        with open_depth(path / DEPTH) as images:
            if pairs := depth_pairs(images, rows, args.truth, args.calibration, args.frame == "raw"):
                scores["depth"] = score_depth(pairs, args.max_depth)
    if not scores:
        raise ResultsError(
            f"nothing in {path} has a truth in {args.truth}; "
            f"expected {TRAJECTORY} and true poses, or {DEPTH} (from --save-depth) and true depth"
        )
    return scores


def _table(runs: dict[Path, Scores]) -> list[list[str]]:
    """A row of headings, and a row for each run. A column that no run has is left out."""
    columns = {title: about for title, about in COLUMNS.items() if any(about[0] in scores for scores in runs.values())}
    rows = [["Run", *columns]]
    for path, scores in runs.items():
        values = (factor * getattr(scores.get(kind), name, math.nan) for kind, name, factor in columns.values())
        rows.append([str(path), *("-" if math.isnan(value) else f"{value:.2f}" for value in values)])
    return rows


def _print_table(rows: list[list[str]], title: str) -> None:
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    print(title)
    for name, *cells in rows:
        print(f"  {name:{name_width}}", *(cell.rjust(width) for cell, width in zip(cells, widths)), sep="  ")


def _figures(scores: Scores) -> dict[str, object]:
    return {name: asdict(score, dict_factory=_nan_as_none) for name, score in scores.items()}


def _nan_as_none(items: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no NaN."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in items}
