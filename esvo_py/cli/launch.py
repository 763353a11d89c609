"""`esvo launch`: a recording through the real nodes, without `ros2 launch`."""

import argparse
import sys
from dataclasses import replace
from importlib.util import find_spec

from esvo_py.cli.options import add_recording_arguments, conclude, output_folder, parameters_from
from esvo_py.errors import EsvoError, SettingsError
from esvo_py.io.inputs import poses_for, rig_for
from esvo_py.io.recording import open_recording
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import map_for
from esvo_py.ros.graph import private_environment, run_graph, stop_requests
from esvo_py.settings import LIVE_POSES

MAX_DOMAIN = 232


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `esvo run`, and those that only a graph has."""
    add_recording_arguments(parser)
    add = parser.add_argument
    add("--rate", type=float, help="playing speed, as a multiple of real time (default: 1)")
    add("--lockstep", action="store_true", default=None, help="play no faster than the nodes work, and shed nothing")
    add("--one-process", action="store_true", default=None, help="run the nodes in one process, to save memory")
    add("--crowd", type=int, metavar="N", help="send each event N times, to try an overload")
    add("--domain", type=int, metavar="ID", help="the ROS domain; default: one that is not in use")


def run(args: argparse.Namespace) -> None:
    """Plays the recording and says how it went."""
    given = parameters_from(args)
    if not 0 <= (args.domain or 0) <= MAX_DOMAIN:
        raise SettingsError(f"the domain is {args.domain}; expected 0 to {MAX_DOMAIN}")
    if not has_ros():
        raise EsvoError("rclpy is not installed; source your ROS 2, install the extra [ros], or use `esvo run`")
    with open_recording(args.recording, given.path("right")) as recording:  # bad input is refused before a node starts
        map_for(rig_for(recording, given.path("calibration"), mono=given.needs_one_camera), given.path("map"))
        next(recording.chunks(given.start))
        if given.poses not in LIVE_POSES:
            poses_for(recording, given.poses)

    with output_folder(args, given) as output, private_environment(args.domain) as environment:
        print(f"Starting the nodes on this machine, in ROS_DOMAIN_ID={environment['ROS_DOMAIN_ID']}.", file=sys.stderr)
        # This writer closes last, so it finishes the results even if a node is killed.
        with stop_requests() as stops, ResultsWriter(output.working, "launch") as results:
            run_graph(replace(given, output=str(output.working)), environment, stops)
        conclude(output, results.summary, given, interrupted=bool(stops) and not given.loop)
    if not given.lockstep and (latency := results.summary["latency_ms"].get("all packets")):
        print(f"From packet to pose: median {latency['median']:g} ms, 99th percentile {latency['p99']:g} ms.")
    for what, count in results.summary["dropped"].items():
        if count and what.startswith(("shed", "lost")):
            print(f"note: {what}: {count}", file=sys.stderr)


def has_ros() -> bool:
    """Whether the nodes can run here."""
    return find_spec("rclpy") is not None
