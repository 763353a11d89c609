"""The arguments that `run` and `launch` share, and what follows from them."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from esvo_py.errors import SettingsError
from esvo_py.io.results import check_result
from esvo_py.io.results_folder import OutputFolder
from esvo_py.ros.parameters import Parameters, parse_value, read_parameters
from esvo_py.settings import MAPPERS


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    """A flag that is named as a parameter sets it. One that is not given is None, and leaves it to `--config`."""
    add = parser.add_argument
    add("recording", type=Path, metavar="RECORDING", help="a bag, an event file or a dataset's folder")
    add("--output", type=Path, metavar="DIR", help="the folder for the results; required, here or in --config")
    add("--overwrite", action="store_true", help="replace earlier results in that folder, once the new are whole")
    add_input_arguments(parser)
    parser.set_defaults(start=None)
    add("--config", type=Path, metavar="YAML", help="settings, flat or as a ROS parameter file")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; may be repeated")
    add("--no-imu", dest="use_imu", action="store_false", default=None, help="use the events alone")
    add("--no-loops", dest="close_loops", action="store_false", default=None, help="leave the drift as it is")
    add("--map", type=Path, metavar="DIR", help="the output of an earlier run: find the camera in its map")
    add("--poses", metavar="TUM_FILE|static", help="do not track: map along these poses, or from a still rig")
    add("--mapper", choices=MAPPERS, help="the method that makes the depth images")
    add("--model", type=Path, metavar="FILE", help="what `esvo train` wrote, for the mapper learned, rays or mono")
    add("--no-frames", dest="use_frames", action="store_false", default=None, help="leave out a DAVIS's grey frames")
    add("--occupancy", action="store_true", default=None, help="write a floor plan for Nav2, and a dense map.ply")
    add("--save-depth", action="store_true", default=None, help="write the depth images to depth.h5")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """What every command that reads a recording takes."""
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="default: the one in or beside the recording")
    parser.add_argument(
        "--right", type=Path, metavar="FILE", help="the right camera's events, if in a file of their own"
    )
    parser.add_argument("--start", type=float, default=0.0, metavar="S", help="skip this many seconds")
    parser.add_argument("--duration", type=float, metavar="S", help="stop after this many seconds")


def parameters_from(args: argparse.Namespace) -> Parameters:
    """The defaults, then the file, then `--set`, then the other flags. One file serves the command and the nodes."""
    given = read_parameters(args.config) if args.config else {}
    given.pop("use_sim_time", None)
    for assignment in args.set:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, such as edge_points=3000; found {assignment!r}")
        given[name] = parse_value(name, text)
    for spec in fields(Parameters):
        if (value := getattr(args, spec.name, None)) is not None:
            given[spec.name] = str(value) if isinstance(value, Path) else value
    if args.duration == 0:
        raise SettingsError("the duration is 0 s; expected a positive time")
    if not given.get("output"):
        raise SettingsError("there is no folder for the results; give one with --output")
    return Parameters.from_mapping(given)


def output_folder(args: argparse.Namespace, parameters: Parameters) -> OutputFolder:
    """Takes hold of the folder for the results."""
    inputs = [*parameters.input_paths, *filter(None, [args.config])]
    return OutputFolder(Path(parameters.output).expanduser(), "replace" if args.overwrite else "refuse", inputs)


def conclude(output: OutputFolder, summary: Mapping[str, Any], parameters: Parameters, interrupted: bool) -> None:
    """Says how a run went, and raises if it has no result. Only a good, complete run replaces earlier results."""
    try:
        if not interrupted:
            check_result(summary, parameters.poses)
            output.accept()
    finally:
        states = "".join(f", {state} {seconds:.1f} s" for state, seconds in summary["state_seconds"].items())
        print(f"{summary['duration_s']:.1f} s of events in {summary['wall_s']:.1f} s{states}. {output.whereabouts()}")
        for finding in summary["findings"]:
            print(f"note: {finding['message']}", file=sys.stderr)
