"""The arguments that `run` and `launch` share, and what follows from them."""

import argparse
from pathlib import Path

from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.calibration import load_rig
from esvo_py.io.recording import Recording
from esvo_py.rig import Rig
from esvo_py.ros.parameters import Parameters, read_parameters
from esvo_py.settings import MAPPERS


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    """`poses` is left as text: a path, or "static"."""
    parser.add_argument("recording", type=Path, metavar="RECORDING", help="a bag, an event file or a dataset's folder")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results in that folder")
    add_input_arguments(parser)
    parser.add_argument("--config", type=Path, metavar="YAML", help="settings, flat or as a ROS parameter file")
    parser.add_argument("--no-imu", action="store_true", help="use the events alone")
    parser.add_argument(
        "--poses", metavar="TUM_FILE|static", help="do not track: map along these poses, or from a still rig"
    )
    parser.add_argument("--mapper", choices=MAPPERS, help="the method that makes the depth images")
    parser.add_argument("--save-depth", action="store_true", help="write the depth images to depth.h5")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """What every command that reads a recording takes."""
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="default: the one in or beside the recording")
    parser.add_argument(
        "--right", type=Path, metavar="FILE", help="the right camera's events, if in a file of their own"
    )
    parser.add_argument("--start", type=float, default=0.0, metavar="S", help="skip this many seconds")
    parser.add_argument("--duration", type=float, metavar="S", help="stop after this many seconds")


def parameters_from(args: argparse.Namespace) -> Parameters:
    """The defaults, then the file, then the flags. One file serves the command and the nodes."""
    given = read_parameters(args.config) if args.config else {}
    given.pop("use_sim_time", None)
    if args.mapper:
        given["mapper"] = args.mapper
    if args.no_imu:
        given["use_imu"] = False
    return Parameters.from_mapping(given)


def rig_for(recording: Recording, calibration: Path | None, mono: bool = False) -> Rig:
    """The calibration to use, checked against the recording, which learns its sensors' sizes from it."""
    if len(recording.sizes) < (1 if mono else 2):
        found = f"one camera only ({recording.names[0]})" if recording.names else "no camera"
        raise RecordingError(f"the recording has events from {found}; stereo needs two, so give the other with --right")
    rig = load_rig(calibration, recording.sizes[0]) if calibration else recording.rig()
    if rig is None:
        raise CalibrationError("there is no stereo calibration in or beside the recording; give one with --calibration")
    recording.calibrate(rig)
    return rig
