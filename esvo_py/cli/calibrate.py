"""`esvo calibrate`: a Kalibr camchain from a guess and a recording of a waved rig, with no target."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from esvo_py.calibration.targetless.assessment import Value, lacking_motion, unseen_share, values
from esvo_py.calibration.targetless.guess import data_sheet_rig, snapshots
from esvo_py.calibration.targetless.passes import Calibration, calibrate
from esvo_py.cli.options import add_input_arguments
from esvo_py.data import FRAME_US, Array, Chunk, Frame
from esvo_py.errors import CalibrationError, ResultsError, SettingsError
from esvo_py.io.calibration import MODELS
from esvo_py.io.camchain import kalibr_text
from esvo_py.io.inputs import check_cameras, rig_for
from esvo_py.io.recording import Recording, open_recording
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.warmup import compile_kernels

USUAL_S, LONGEST_S = 30.0, 60.0  # of a recording that are used; the adjustment's cost grows with the cube
PICTURE_CHOICES, PICTURE_WIDTH_PX, PICTURE_LINES = 8, 700, 12
ON_BGR, OFF_BGR, LINE_BGR = (40, 40, 220), (200, 100, 20), (90, 190, 90)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recording, the guess as a file or as numbers, and the result."""
    add = parser.add_argument
    add("recording", type=Path, metavar="RECORDING", help="about 20 s of waving the rig before a still, textured scene")
    add("--output", type=Path, metavar="FILE", required=True, help="a new file; a picture is written beside it")
    add_input_arguments(parser)
    add = parser.add_argument_group("a guess in place of --calibration").add_argument
    add("--focal", type=float, metavar="PX", help="the lens's focal length over the pixel pitch")
    add("--lens", choices=sorted(set(MODELS.values())), help="equidistant for a fisheye, or else radtan")
    add("--baseline", type=float, metavar="M", help="the distance between the lenses' centres")
    add("--size", type=int, nargs=2, metavar=("W", "H"), help="the sensor's, if the recording does not store it")


def run(args: argparse.Namespace) -> None:
    """Nothing is written unless a calibration is found, and no file is ever replaced."""
    picture_path = args.output.with_name(f"{args.output.stem}-rectified.png")
    _check_outputs([args.output, picture_path])
    if args.duration is not None and args.duration > LONGEST_S:
        raise SettingsError(f"the duration is {args.duration:g} s; a calibration uses at most {LONGEST_S:g}")
    duration_s, labels = USUAL_S if args.duration is None else args.duration, _labels()
    with open_recording(args.recording, args.right) as recording:
        guess = _guess(recording, args)
        steps = math.ceil(min(recording.last_us - recording.first_us - args.start * 1e6, duration_s * 1e6) / FRAME_US)

        def read(rig: Rig, label: str = "") -> Iterator[Chunk]:
            recording.calibrate(rig)
            chunks, layout = recording.chunks(args.start, duration_s), "{l_bar}{bar}| {elapsed}<{remaining}"
            bar = tqdm(chunks, label or next(labels), steps, leave=False, disable=None, bar_format=layout)
            return iter(bar)

        compile_kernels(Settings(), False, lambda notice: print(notice, file=sys.stderr), depth=False)
        found = calibrate(guess, read)
        lines = _summary(found, guess, recording.clock_summary["right_ahead_s"])
        findings = recording.findings + [note for note in found.tracks.findings if note.kind != "not_recovered"]
        frames = islice(snapshots(found.rig, read(found.rig, "drawing")), PICTURE_CHOICES)
        picture = _picture(max(frames, key=lambda frame: np.count_nonzero(frame.left)))
    comments = "".join(f"# {line}".rstrip() + "\n" for line in ("From `esvo calibrate`.", *lines))
    _write(picture_path, cv2.imencode(".png", picture)[1].tobytes())
    _write(args.output, (comments + kalibr_text(found.rig)).encode())
    print(*lines, "", f"Wrote {args.output}. In {picture_path}, each edge lies on one row in both views.", sep="\n")
    for finding in findings:
        print(f"note: {finding.message}", file=sys.stderr)


def _labels() -> Iterator[str]:
    yield "aligning"
    yield from (f"pass {number}" for number in count(1))


def _check_outputs(paths: list[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise ResultsError(f"{path} exists; choose another --output")
        if not os.access(path.parent, os.W_OK):
            raise ResultsError(f"{path.parent} is not a folder that can be written to; choose another --output")


def _guess(recording: Recording, args: argparse.Namespace) -> Rig:
    check_cameras(recording)
    numbers = [value is not None for value in (args.focal, args.lens, args.baseline)]
    if not any(numbers) and (args.calibration or recording.rig()):
        return rig_for(recording, args.calibration)
    if args.calibration or not all(numbers):
        raise CalibrationError("give a guess either with --calibration, or with all of --focal, --lens and --baseline")
    if not (size := args.size or recording.sizes[0]):
        raise CalibrationError("the recording does not store the sensor's size; give it with --size")
    return data_sheet_rig((size[0], size[1]), args.focal, args.lens, args.baseline)


def _summary(found: Calibration, guess: Rig, right_ahead_s: float) -> list[str]:
    table, solution = values(found, right_ahead_s), found.solution
    fit = f"{len(solution.unknowns.landmarks)} edges in {len(found.tracks.t_us)} keyframes"
    lines = [f"{fit} fit to {solution.residual_px:.2f} px. After +- stands one standard deviation.", ""]
    lines += [*map(_line, table), ""]
    if found.imu_used:
        lines.append(
            f"The baseline is {1e3 * found.rig.baseline_m:.1f} mm; the guess was {1e3 * guess.baseline_m:.1f}."
        )
    else:
        lines.append("The baseline's length is the guess's, since only an IMU can check it.")
    if set_aside := len(found.tracks.imu) and not found.imu_used:
        causes = "turn the rig about two axes or more, and check the IMU's stamps and its units (rad/s and m/s²)"
        lines.append(f"The IMU is not calibrated, as no mounting was found that fits the motion: {causes}.")
    if share := unseen_share(found):
        lines.append(f"{share:.0%} of the images saw too few edges, so the distortion is extrapolated there.")
    if any(value.unsure and "IMU" not in value.name for value in table):
        lines.append("Values of the cameras are unsure, so odometry with this calibration may be far off.")
    if set_aside or any(value.unsure for value in table):
        advice = "; ".join(lacking_motion(found)) or "do so for longer, and nearer to things"
        lines.append(f"For surer values, record the rig again and {advice}.")
    return lines


def _line(value: Value) -> str:
    decimals = np.clip(1 - np.floor(np.log10(value.sigma)), 0, 5).astype(int)  # two digits of the standard deviation
    numbers = ", ".join(f"{x:.{n}f} +-{sigma:.{n}f}" for x, sigma, n in zip(value.estimate, value.sigma, decimals))
    return f"{value.name:29} {numbers} {value.unit}{'   UNSURE' * value.unsure}"


def _picture(frame: Frame) -> Array:
    """Both time surfaces side by side, ruled along the rows."""
    pair = np.hstack([frame.left, frame.right])[..., None] / 127
    image = (255 - np.abs(pair) * np.where(pair > 0, np.subtract(255, ON_BGR), np.subtract(255, OFF_BGR))).astype("u1")
    zoom = math.ceil(PICTURE_WIDTH_PX / frame.left.shape[1])
    image = image.repeat(zoom, 0).repeat(zoom, 1)
    image[:: len(image) // PICTURE_LINES], image[:, image.shape[1] // 2] = LINE_BGR, 0
    return image


def _write(path: Path, content: bytes) -> None:
    """Half a calibration could pass for a whole one, so a file that cannot be completed is removed."""
    with path.open("xb") as file:
        try:
            file.write(content)
            file.flush()
        except OSError:
            path.unlink()
            raise
