"""`esvo run`: the three stages in one process, as fast as the machine allows."""

import argparse
import gc
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from esvo_py.cli.options import add_recording_arguments, parameters_from, rig_for
from esvo_py.data import SLICE_US, Chunk, State
from esvo_py.errors import RecordingError
from esvo_py.evaluation.report import write_report
from esvo_py.io import results
from esvo_py.io.recording import open_recording
from esvo_py.pipeline import Pipeline
from esvo_py.tracking.given import GivenPoses
from esvo_py.warmup import compile_kernels

CHUNK_US = 30_000  # longer ones cost memory, shorter ones Python

add_arguments = add_recording_arguments


def run(args: argparse.Namespace) -> None:
    """Whatever ends the run, Ctrl-C included, the results so far are written whole."""
    np.empty(30 << 20, np.uint8)  # once glibc has freed a block this large, it reuses memory instead of mapping it anew
    settings, folder = parameters_from(args).settings, args.output
    poses = args.poses if args.poses in (None, "static") else GivenPoses.from_rows(results.read_poses(Path(args.poses)))
    with open_recording(args.recording, args.right) as recording, ExitStack() as closing:
        rig = rig_for(recording, args.calibration, mono=settings.mapper == "rays" and isinstance(poses, GivenPoses))
        if isinstance(poses, GivenPoses):
            poses.check_overlap(recording.first_us, recording.last_us)
        compile_kernels(settings, args.poses == "static", lambda notice: print(notice, file=sys.stderr))
        gc.freeze()  # numba's many objects would make every full collection slow
        pipeline, chunks = Pipeline(rig, settings, poses), recording.chunks(args.start, args.duration, CHUNK_US)
        chunks = chain(list(islice(chunks, 1)), _read_ahead(chunks, closing))  # bad input must not cost earlier results
        results.prepare_output(folder, args.overwrite)
        summary: dict[str, Any] = {"settings": asdict(settings), "recording": str(args.recording)}
        trajectory, moments, states = results.TrajectoryWriter(folder), results.Moments(folder), results.StateLog()
        depths = results.DepthWriter(folder, rig.rectified) if args.save_depth else None
        if depths:
            closing.callback(depths.close)
        seconds = min((recording.last_us - recording.first_us) / 1e6 - args.start, args.duration or float("inf"))
        bar = tqdm(total=max(round(seconds * 1e6 / SLICE_US), 1), unit="slice", leave=False, disable=None)
        slices, began = 0, time.perf_counter()
        try:
            for step in (step for chunk in chunks for step in pipeline.process(chunk)):
                slices += 1
                for motion in step.motions:
                    states.add(motion)
                    if motion.state != State.WAITING:
                        trajectory.add(motion.t_us, motion.T_world_left)
                if step.frame and (depths or moments.wants(step.frame.t_us)):
                    image = pipeline.mapper.depth()
                    moments.add(step.frame, image)
                    if depths and image:
                        depths.add(image)
                bar.update()
        finally:
            bar.close()
            closing.close()
            summary |= {
                "duration_s": slices * SLICE_US / 1e6,
                "wall_s": time.perf_counter() - began,
                "stage_seconds": pipeline.stage_seconds,
                **states.summary(),
                "dropped": pipeline.surfaces.dropped,
                "imu_in_use": pipeline.tracker.imu_in_use,
                "misalignment_px": pipeline.mapper.misalignment_px,
                "findings": [asdict(finding) for finding in recording.findings + pipeline.findings],
            }
            trajectory.close(pipeline.tracker.R_level)
            results.write_map(folder / results.MAP, pipeline.mapper.global_points() @ pipeline.tracker.R_level.T)
            results.write_summary(folder, summary)
            moments.close()
            write_report(folder)
    _print_summary(summary, folder)
    if any(finding["kind"] == "swapped" for finding in summary["findings"]):
        raise RecordingError("there is no trajectory, because left and right are swapped")


def _read_ahead(chunks: Iterator[Chunk], closing: ExitStack) -> Iterator[Chunk]:
    """Reads the next chunk on the other core. The kernels release the GIL."""
    reader = closing.enter_context(ThreadPoolExecutor(1))
    coming = reader.submit(next, chunks, None)
    while chunk := coming.result():
        coming = reader.submit(next, chunks, None)
        yield chunk


def _print_summary(summary: dict[str, Any], folder: Path) -> None:
    states = "".join(f", {state} {seconds:.1f} s" for state, seconds in summary["state_seconds"].items())
    print(f"{summary['duration_s']:.1f} s of events in {summary['wall_s']:.1f} s{states}. The results are in {folder}.")
    for finding in summary["findings"]:
        print(f"note: {finding['message']}", file=sys.stderr)
    if list(summary["state_seconds"]) == [State.WAITING.value]:
        print("note: no pose was found; it takes motion, and edges that both cameras see", file=sys.stderr)
