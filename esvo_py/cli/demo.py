"""`esvo demo`: the ROS graph on a simulated recording, scored against the truth."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from esvo_py.cli import launch
from esvo_py.cli import run as offline
from esvo_py.errors import ResultsError
from esvo_py.evaluation.picture import write_picture
from esvo_py.evaluation.report import write_report
from esvo_py.evaluation.trajectory import score_trajectory
from esvo_py.io import results
from esvo_py.io.results_folder import new_folder
from esvo_py.simulation.folder import CALIBRATION, POSES, bag_path, write_simulation
from esvo_py.simulation.sequences import SEQUENCES
from esvo_py.simulation.simulation import Simulation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Nothing is required."""
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: a new folder, esvo-demo or esvo-demo-N")
    parser.add_argument("--rate", type=float, default=1.0, help="playing speed, as far as the nodes keep up")


def run(args: argparse.Namespace) -> None:
    """Renders, runs and scores."""
    output = args.output or new_folder("esvo-demo")
    if results.results_in(output):
        raise ResultsError(f"{output} already holds results; choose another folder, or leave out --output")
    with TemporaryDirectory(prefix="esvo-") as scratch:
        recording, calibration = render(Path(scratch))
        command, parser = launch if launch.has_ros() else offline, argparse.ArgumentParser()
        command.add_arguments(parser)
        words = [str(recording), f"--calibration={calibration}", f"--output={output}", "--occupancy"]
        if command is launch:
            words += [f"--rate={args.rate}", "--lockstep"]  # on a busy computer it takes longer, and loses nothing
        else:
            print("rclpy is not installed here, so the demo runs offline, without ROS.")
        command.run(parser.parse_args(words))
        score(output, Path(scratch))


def render(folder: Path) -> tuple[Path, Path]:
    """Simulates the recording into an empty folder. Returns the bag and the calibration."""
    print("Simulating two event cameras in a room...", flush=True)
    write_simulation(Simulation(SEQUENCES["demo"]), folder)
    return bag_path(folder), folder / CALIBRATION


def score(output: Path, rendered: Path) -> None:
    """Prints the error against the truth, and draws the picture."""
    trajectory, truth = output / results.TRAJECTORY, results.read_poses(rendered / POSES)
    if not (trajectory.exists() and trajectory.stat().st_size):
        raise ResultsError("the demo made no trajectory; the nodes' messages above say why")
    print("Against the simulation's truth:")
    for name, text in score_trajectory(results.read_poses(trajectory), truth).describe().items():
        print(f"  {name}: {text}")
    if loops := results.read_summary(output)["slam"].get("loops"):
        print(f"  loops closed: {loops}")
    write_picture(output, truth, output / results.PICTURE)
    write_report(output, truth)
    print(f"The path and the map: {output / results.PICTURE} and {output / results.REPORT}")
