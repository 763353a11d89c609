"""`esvo convert`: any recording as a bag or as HDF5, with its IMU, calibration and truth."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from esvo_py.cli.options import add_input_arguments
from esvo_py.data import Array, Chunk
from esvo_py.errors import CalibrationError, ResultsError
from esvo_py.io.bag_writer import BagWriter
from esvo_py.io.camchain import write_kalibr
from esvo_py.io.inputs import rig_for
from esvo_py.io.readers.hdf5 import write_hdf5
from esvo_py.io.recording import open_recording
from esvo_py.rig import Rig

PACKET_US, HDF5_STEP_US = 5000, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help="a bag, an event file or a dataset's folder")
    parser.add_argument(
        "output", type=Path, metavar="OUT", help="NAME.h5, NAME.bag (ROS 1), or a folder for a ROS 2 bag"
    )
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """The output appears only once it is complete."""
    output, suffix = args.output, args.output.suffix.lower()
    if output.exists():
        raise ResultsError(f"{output} exists already; choose another name")
    if suffix in (".mcap", ".db3"):
        raise ResultsError(f"a ROS 2 bag is a folder; name it {output.with_suffix('')}")
    with open_recording(args.input, args.right) as recording:
        try:
            rig = rig_for(recording, args.calibration, mono=True) if args.calibration else recording.rig()
        except CalibrationError as error:
            if args.calibration:
                raise
            rig = None
            print(f"esvo: written without a calibration: {error}", file=sys.stderr)
        is_hdf5, truth = suffix in (".h5", ".hdf5"), recording.poses()
        if truth is not None and recording.truth_doubt:
            truth = None
            print(f"esvo: written without the truth: {recording.truth_doubt}", file=sys.stderr)
        steps = recording.chunks(args.start, args.duration, HDF5_STEP_US if is_hdf5 else PACKET_US)
        chunks = tqdm(steps, unit=" chunks", leave=False, disable=None, delay=2)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".partial-", dir=output.parent) as folder:
                partial = Path(folder, output.name)
                (write_hdf5 if is_hdf5 else _write_bag)(partial, chunks, recording.sizes, rig, truth)
                partial.rename(output)
        except OSError as error:
            reason = " ".join(str(error.strerror or error).split())
            raise ResultsError(f"cannot write {output}: {reason}; free some space or choose another place") from None
        for finding in recording.findings:
            print(f"esvo: {finding.message}", file=sys.stderr)
    print(f"wrote {output}")


def _write_bag(
    path: Path, chunks: Iterable[Chunk], sizes: Iterable[tuple[int, int] | None], rig: Rig | None, truth: Array | None
) -> None:
    """A ROS 2 bag's folder also gets a camchain.yaml, for the nodes' parameter `calibration`."""
    poses, ros1 = np.empty((0, 8)) if truth is None else truth[truth[:, 0] >= 0], path.suffix.lower() == ".bag"
    with BagWriter(path, ros1) as writer:
        for index, chunk in enumerate(chunks):
            due = poses[:, 0].searchsorted(chunk.until_us / 1e6)
            for row in poses[:due]:
                writer.pose(round(row[0] * 1e6), row[1:4], row[4:])
            poses = poses[due:]
            writer.imu(chunk.imu)
            if rig and not index:
                writer.camchain(chunk.until_us, rig)
            for side, (events, size) in enumerate(zip((chunk.left, chunk.right), sizes)):
                writer.events(side, chunk.until_us, size or (0, 0), events)
                if rig and not index:
                    writer.camera_info(side, chunk.until_us, rig)
    if rig and not ros1:
        write_kalibr(rig, path / "camchain.yaml")
