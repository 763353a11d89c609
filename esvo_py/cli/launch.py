"""`esvo launch`: a recording through the real nodes, without `ros2 launch`."""

import argparse
import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from esvo_py.cli.options import add_recording_arguments, parameters_from, rig_for
from esvo_py.errors import EsvoError, SettingsError
from esvo_py.evaluation.report import write_report
from esvo_py.io import results
from esvo_py.io.recording import open_recording
from esvo_py.ros.graph import private_environment, run_graph
from esvo_py.ros.parameters import Parameters
from esvo_py.tracking.given import GivenPoses

MAX_DOMAIN = 232


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `esvo run`, and those that only a graph has."""
    add_recording_arguments(parser)
    parser.add_argument("--rate", type=float, default=1.0, help="playing speed, as a multiple of real time")
    parser.add_argument("--crowd", type=int, default=1, metavar="N", help="send each event N times, to try an overload")
    parser.add_argument("--domain", type=int, metavar="ID", help="the ROS domain; default: one that is not in use")


def run(args: argparse.Namespace) -> None:
    """Plays the recording and says how it went."""
    names = "recording", "right", "calibration", "output", "poses"
    paths: dict[str, Any] = {name: str(getattr(args, name) or "") for name in names}
    parameters = replace(
        parameters_from(args),
        **paths,
        start=args.start,
        duration=args.duration or 0.0,
        rate=args.rate,
        crowd=args.crowd,
        save_depth=args.save_depth,
    )
    if args.duration == 0 or not 0 <= (args.domain or 0) <= MAX_DOMAIN:
        raise SettingsError(f"expected a duration above 0 and a domain from 0 to {MAX_DOMAIN}")
    with open_recording(args.recording, args.right) as recording:  # bad input must not cost earlier results
        rig_for(recording, args.calibration, mono=parameters.needs_one_camera)
        next(recording.chunks(args.start))
        if args.poses not in (None, "static"):
            GivenPoses.from_rows(results.read_poses(Path(args.poses))).check_overlap(
                recording.first_us, recording.last_us
            )
    summary = launch(parameters, args.overwrite, args.domain)
    write_report(args.output)

    states = "".join(f", {state} {seconds:.1f} s" for state, seconds in summary.get("state_seconds", {}).items())
    played = f"{summary.get('duration_s', 0):.1f} s of events in {summary.get('wall_s', 0):.1f} s"
    print(f"{played}{states}. The results are in {args.output}.")
    if latency := summary.get("latency_ms", {}).get("all packets"):
        print(f"From packet to pose: median {latency['median']:g} ms, 99th percentile {latency['p99']:g} ms.")
    for what, count in summary.get("dropped", {}).items():
        if count and what.startswith(("shed", "lost")):
            print(f"note: {what}: {count}", file=sys.stderr)
    if any(finding["kind"] == "swapped" for finding in summary.get("findings", ())):
        raise EsvoError("there is no trajectory, because left and right are swapped")
    if not args.poses and set(summary.get("state_seconds", ())) <= {"waiting"}:
        awaited = summary.get("nodes", {}).get("tracking", {}).get("awaited") or "the nodes to start"
        print(f"note: no pose was found; the tracker was waiting for {awaited}", file=sys.stderr)


def launch(parameters: Parameters, overwrite: bool = False, domain: int | None = None) -> dict[str, Any]:
    """Plays `parameters.recording` into `parameters.output`. Returns summary.json, with `latency_ms` and `nodes`."""
    if not has_ros():
        raise EsvoError("rclpy is not installed; source your ROS 2, install the extra [ros], or use `esvo run`")
    folder = Path(parameters.output)
    results.prepare_output(folder, overwrite)
    with private_environment(domain) as environment:
        print(f"Starting the nodes on this machine, in ROS_DOMAIN_ID={environment['ROS_DOMAIN_ID']}.", file=sys.stderr)
        run_graph(parameters.to_mapping(), environment)
    if not (folder / results.SUMMARY).exists():
        raise EsvoError("stopped before the nodes had started; there are no results")
    return dict(json.loads((folder / results.SUMMARY).read_text()))


def has_ros() -> bool:
    """Whether the nodes can run here."""
    return find_spec("rclpy") is not None
