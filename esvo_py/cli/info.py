"""`esvo info`: what a recording or a calibration holds, and what is wrong with it."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from esvo_py.cli.options import add_input_arguments
from esvo_py.data import Array
from esvo_py.errors import CalibrationError
from esvo_py.io import calibration
from esvo_py.io.formats import holds_recording
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import Recording, open_recording
from esvo_py.numerics.geometry import rotation_vector
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Rig

DIAGNOSIS_S = 20.0  # of the recording are run through the stages, unless a duration is given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a recording, a dataset's folder or a calibration")
    add_input_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    path = args.path
    if path.suffix.lower() in calibration.SUFFIXES or (path.is_dir() and not holds_recording(path)):
        about = _describe_rig(calibration.load_rig(path))
        lines = _rig_lines(about)
    else:
        with open_recording(path, args.right) as recording:
            about = _describe_recording(recording, args)
        lines = _recording_lines(about)
    print(json.dumps(about, indent=2) if args.json else "\n".join(lines))


def _describe_rig(rig: Rig) -> dict[str, Any]:
    cameras = {
        side: dict(zip(("fx", "fy", "cx", "cy"), camera.K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()))
        | {"model": camera.model, "distortion": camera.distortion.tolist()}
        for side, camera in zip(("left", "right"), rig.cameras)
    }
    return {
        "width": rig.left.size[0],
        "height": rig.left.size[1],
        "baseline_m": rig.baseline_m,
        "turn_deg": float(np.degrees(np.linalg.norm(rotation_vector(rig.T_right_left[:3, :3])))),
        "focal_times_baseline": rig.rectified.focal_times_baseline,
        "imu": rig.T_left_imu is not None,
        **cameras,
    }


def _describe_recording(recording: Recording, args: argparse.Namespace) -> dict[str, Any]:
    """Reads everything to count it. With a calibration, the stages look at the start."""
    rig, notes = None, []
    try:
        if args.calibration:
            rig = rig_for(recording, args.calibration, mono=True)
        elif len(recording.names) == 2 and (found := recording.rig()):
            recording.calibrate(found)
            rig = found
    except CalibrationError as error:
        if args.calibration:
            raise
        notes.append({"kind": "calibration", "message": str(error)})
    pipeline = Pipeline(rig) if rig and len(recording.names) == 2 else None
    streams: list[dict[str, Any]] = [
        {"name": name, "width": size and size[0], "height": size and size[1], "events": 0, "on": 0} | _no_span()
        for name, size in zip(recording.names, recording.sizes)
    ]
    imu, diagnosis_s = {"samples": 0} | _no_span(), args.duration or DIAGNOSIS_S
    chunks = recording.chunks(args.start, args.duration) if recording.has_events else ()
    for chunk in tqdm(chunks, unit=" chunks", leave=False, disable=None, delay=2):
        for stream, events in zip(streams, (chunk.left, chunk.right)):
            _count(stream, "events", events)
            stream["on"] += int(np.count_nonzero(events["p"]))
        _count(imu, "samples", chunk.imu)
        if pipeline and chunk.until_us <= recording.first_us + (args.start + diagnosis_s) * 1e6:
            for _ in pipeline.process(chunk):
                pass
    truth, poses = recording.poses(), {"poses": 0} | _no_span()
    if recording.truth_doubt:
        notes.append({"kind": "truth", "message": recording.truth_doubt})
    if truth is not None and len(truth):
        poses = {"poses": len(truth), "first_us": round(truth[0, 0] * 1e6), "last_us": round(truth[-1, 0] * 1e6)}
    findings = recording.findings + (pipeline.findings if pipeline else [])
    return {
        "streams": streams,
        "imu": imu,
        "truth": poses,
        "calibration": _describe_rig(rig) if rig else None,
        "calibration_source": str(args.calibration or recording.rig_source),
        "clocks": recording.clock_summary,
        "hot_pixels": pipeline.surfaces.hot_pixels if pipeline else {},
        "findings": notes + [asdict(finding) for finding in findings],
    }


def _no_span() -> dict[str, Any]:
    return {"first_us": None, "last_us": None}


def _count(totals: dict[str, Any], what: str, records: Array) -> None:
    if len(records):
        if not totals[what]:
            totals["first_us"] = int(records["t"][0])
        totals[what] += len(records)
        totals["last_us"] = int(records["t"][-1])


def _rig_lines(rig: dict[str, Any]) -> list[str]:
    lens = "{model}, focal {fx:.2f} {fy:.2f}, centre {cx:.2f} {cy:.2f}"
    return [
        f"sensors   {rig['width']}x{rig['height']}",
        *(f"{side:9} {lens.format(**rig[side])}" for side in ("left", "right")),
        f"baseline  {rig['baseline_m']:.5f} m, cameras turned by {rig['turn_deg']:.1f} degrees",
        f"depth     {rig['focal_times_baseline']:.1f} m at 1 px of disparity",
        f"mounting  of the IMU is {'given' if rig['imu'] else 'not given, so it is found from the motion'}",
    ]


def _recording_lines(about: dict[str, Any]) -> list[str]:
    lines = []
    for side, stream in zip(("left", "right"), about["streams"]):
        size = f"{stream['width']}x{stream['height']}" if stream["width"] else "size not stored"
        on = f"{stream['on'] / max(stream['events'], 1):.0%} ON"
        lines.append(f"{side:9} {stream['name']}, {size}, {_span(stream, 'events')}, {on}")
    lines += [f"IMU       {_span(about['imu'], 'samples')}", f"truth     {_span(about['truth'], 'poses')}"]
    if about["calibration"]:
        lines += ["", f"from      {about['calibration_source']}", *_rig_lines(about["calibration"])]
    lines += ["", *(f"{finding['kind']}: {finding['message']}" for finding in about["findings"])]
    for side, pixels in about["hot_pixels"].items():
        lines += [f"hot pixels of the {side} camera, as x,y: {' '.join(f'{x},{y}' for x, y in pixels)}"] * bool(pixels)
    if len(about["streams"]) < 2:
        lines.append("Odometry needs two cameras; give the right one's file with --right.")
    elif not about["calibration"]:
        lines.append("Give --calibration to check the pair as well.")
    elif not about["findings"]:
        lines.append("Nothing was found wrong.")
    return lines


def _span(totals: dict[str, Any], what: str) -> str:
    if not totals[what]:
        return f"no {what}"
    first, last = totals["first_us"] / 1e6, totals["last_us"] / 1e6
    rate = totals[what] / max(last - first, 1e-6)
    return f"{totals[what]:,} {what} in {last - first:.3f} s from {first:.6f}, {rate:,.0f} a second"
