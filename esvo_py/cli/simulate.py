"""`esvo simulate`: a recording with exact truth."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from esvo_py.simulation.folder import CALIBRATION, bag_path, write_simulation
from esvo_py.simulation.sequences import SEQUENCES
from esvo_py.simulation.simulation import Simulation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The sequence, and where it goes."""
    parser.add_argument("name", choices=SEQUENCES, metavar="NAME", help=", ".join(SEQUENCES))
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0, help="gives another scene, path and sensor (default: 0)")
    parser.add_argument("--seconds", type=float, help="default: the sequence's own length")
    parser.add_argument("--ros", type=int, choices=(1, 2), default=2, help="the kind of bag (default: 2)")


def run(args: argparse.Namespace) -> None:
    """Renders the sequence and says how to run it."""
    sequence, ros1 = SEQUENCES[args.name], args.ros == 1
    simulation = Simulation(sequence if args.seconds is None else replace(sequence, seconds=args.seconds), args.seed)
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=args.name, total=simulation.duration_ms / 1000, bar_format=layout, leave=False, disable=None) as bar:
        meta = write_simulation(simulation, args.folder, ros1, bar.update)
    print(f"{args.folder}: {meta['seconds']:g} s, {meta['events']:,} events, {meta['path_m']} m of path. Next:")
    paths = bag_path(args.folder, ros1), args.folder / CALIBRATION, args.folder
    bag, calibration, folder = (shlex.quote(str(path)) for path in paths)
    print(f"  esvo run {bag} --calibration {calibration} --output results --save-depth")
    print(f"  esvo eval results --truth {folder}")
