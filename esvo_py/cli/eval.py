"""`esvo eval`: the errors of a run, or of any TUM file."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

from esvo_py.errors import ResultsError
from esvo_py.evaluation.depth import MAX_DEPTH_M, open_depth, score_depth
from esvo_py.evaluation.outcome import trajectory_file
from esvo_py.evaluation.picture import write_picture
from esvo_py.evaluation.report import write_report
from esvo_py.evaluation.trajectory import ALIGNMENTS, score_trajectory
from esvo_py.evaluation.truth import depth_pairs, true_poses
from esvo_py.io.results import DEPTH, REPORT, TRAJECTORY, read_poses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """What to score, and against what."""
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="an output folder, or a TUM file")
    add("--truth", type=Path, required=True, metavar="PATH", help="a TUM file, a bag, a dataset or a simulated folder")
    add("--align", choices=ALIGNMENTS, default="se3", help="of the trajectory with the truth (default: se3)")
    add("--frame", choices=("rectified", "raw"), default="rectified", help="in which MVSEC or DSEC depth is compared")
    add("--calibration", type=Path, metavar="FILE", help="MVSEC's or DSEC's own, if it is not beside the truth")
    add("--max-depth", type=float, default=MAX_DEPTH_M, metavar="M", help="leave out what is further (default: 50)")
    add("--report", type=Path, metavar="FILE", help="default: DIR/report.html, and none for a TUM file")
    add("--picture", type=Path, metavar="PNG", help="also draw the path and the map in one image")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    """Scores whatever both sides have, prints it, and writes the report."""
    if not args.results.exists():
        raise ResultsError(f"{args.results} does not exist; check the path")
    file, truth = trajectory_file(args.results), true_poses(args.truth)
    rows = read_poses(file) if file else None
    trajectory = score_trajectory(rows, truth, args.align) if rows is not None and truth is not None else None
    depth = None
    if (args.results / DEPTH).exists():
        with open_depth(args.results / DEPTH) as images:
            if pairs := depth_pairs(images, rows, args.truth, args.calibration, args.frame == "raw"):
                depth = score_depth(pairs, args.max_depth)
    if not (trajectory or depth):
        raise ResultsError(
            f"nothing in {args.results} has a truth in {args.truth}; "
            f"expected {TRAJECTORY} and true poses, or {DEPTH} (from --save-depth) and true depth"
        )

    scores = {name: score for name, score in (("trajectory", trajectory), ("depth", depth)) if score}
    if args.json:
        figures = {name: asdict(score, dict_factory=_nan_as_none) for name, score in scores.items()}
        print(json.dumps({"truth": str(args.truth), **figures}))
    else:
        for name, score in scores.items():
            print(f"{name.capitalize()} against {args.truth}")
            print(*(f"  {label:22}{text}" for label, text in score.describe().items()), sep="\n")
    if args.picture:
        write_picture(args.results, truth, args.picture)
    if args.report or args.results.is_dir():
        report = args.report or args.results / REPORT
        write_report(args.results, truth, args.align, depth.describe() if depth else None, report)
        if not args.json:
            print(f"Report: {report}")


def _nan_as_none(items: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no NaN."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in items}
