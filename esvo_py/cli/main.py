"""Picks the subcommand. Only its module is imported, so that `esvo --help` is quick."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from esvo_py import __version__
from esvo_py.errors import EsvoError

COMMANDS = {
    "demo": "run the ROS graph on a built-in simulated recording and print its error",
    "run": "turn a recording into a trajectory and a map, offline",
    "launch": "replay a recording through the three ROS nodes",
    "info": "show what a recording or a calibration holds, and what is wrong with it",
    "calibrate": "find a rig's calibration from a guess and a recording, with no target",
    "eval": "score a result against the truth",
    "mesh": "make a triangle mesh of the map of a run with --occupancy",
    "convert": "write a recording as a ROS 2 bag or as HDF5",
    "simulate": "render a simulated recording with exact truth",
    "train": "train a model for a learned mapper, or adapt one to a recording",
    "bench": "measure speed, latency and memory",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Each subcommand's module has `add_arguments(parser)` and `run(args)`."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, and idle BLAS threads spin
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    gc.set_threshold(100_000)  # loading numba makes many objects and no garbage
    parser = argparse.ArgumentParser(prog="esvo", description="Stereo visual odometry and mapping for event cameras.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            command = importlib.import_module(f"esvo_py.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(words)
    try:
        args.run(args)
    except (EsvoError, OSError) as error:
        print(f"esvo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
