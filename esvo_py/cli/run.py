"""`esvo run`: the stages in one process, as fast as the machine allows."""

import argparse
import gc
import sys
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

import numpy as np
from tqdm import tqdm

from esvo_py.cli.options import add_recording_arguments, conclude, output_folder, parameters_from
from esvo_py.data import SLICE_US, Chunk
from esvo_py.io.calibration import to_kalibr
from esvo_py.io.inputs import poses_for, rig_for, rig_source
from esvo_py.io.recording import Recording, open_recording
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.pipeline import Pipeline, Step
from esvo_py.rig import Rig
from esvo_py.ros.graph import stop_requests
from esvo_py.warmup import compile_kernels

CHUNK_US = 30_000  # longer ones cost memory, shorter ones Python

add_arguments = add_recording_arguments


def run(args: argparse.Namespace) -> None:
    """Whatever ends the run, Ctrl-C and SIGTERM included, the results so far are written whole."""
    np.empty(30 << 20, np.uint8)  # once glibc has freed a block this large, it reuses memory instead of mapping it anew
    given = parameters_from(args)
    settings, calibration = given.settings, given.path("calibration")
    with open_recording(args.recording, given.path("right")) as recording:
        rig = rig_for(recording, calibration, mono=given.needs_one_camera)
        pipeline = Pipeline(rig, settings, poses_for(recording, given.poses))
        chunks = recording.chunks(given.start, given.duration or None, CHUNK_US)
        seconds = min((recording.last_us - recording.first_us) / 1e6 - given.start, given.duration or float("inf"))
        with output_folder(args, given) as output:
            compile_kernels(settings, given.poses == "static", lambda notice: print(notice, file=sys.stderr))
            gc.freeze()  # numba's many objects would make every full collection slow
            with stop_requests() as stops, ResultsWriter(output.working, "run", given.save_depth) as results:
                about = {"source": rig_source(recording, calibration), "given": to_kalibr(rig)}
                results.note(recording=given.recording, settings=asdict(settings), calibration=about)
                bar = tqdm(total=max(round(seconds * 1e6 / SLICE_US), 1), unit="slice", leave=False, disable=None)
                slices, began_s = 0, time.perf_counter()
                try:
                    with bar, closing(_read_ahead(chunks)) as ahead:
                        for step in (step for chunk in ahead for step in pipeline.process(chunk)):
                            _write_step(results, pipeline, rig, step)
                            slices += 1
                            bar.update()
                            if stops:
                                break
                finally:
                    results.note(duration_s=slices * SLICE_US / 1e6, wall_s=time.perf_counter() - began_s)
                    _write_end(results, pipeline, recording)
            conclude(output, results.summary, given, interrupted=bool(stops))
    if stops:
        raise KeyboardInterrupt


def _write_step(results: ResultsWriter, pipeline: Pipeline, rig: Rig, step: Step) -> None:
    for motion in step.motions:
        results.add_motion(motion)
    if step.frame and results.wants_depth(step.frame.t_us):
        depth = pipeline.mapper.depth()
        results.add_frame(step.frame, depth)
        if depth and step.view:
            results.add_depth(depth, step.view.T_world_rect, rig.rectified)


def _write_end(results: ResultsWriter, pipeline: Pipeline, recording: Recording) -> None:
    results.set_map(pipeline.mapper.global_points())
    results.level(pipeline.tracker.R_level)
    results.add_findings(recording.findings + pipeline.findings)
    results.note(
        stage_seconds=pipeline.stage_seconds,
        dropped=pipeline.surfaces.dropped,
        imu_in_use=pipeline.tracker.imu_in_use,
        misalignment_px=pipeline.mapper.misalignment_px,
    )


def _read_ahead(chunks: Iterator[Chunk]) -> Generator[Chunk, None, None]:
    """Reads the next chunk on the other core. The kernels release the GIL."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, chunks, None)
        while chunk := coming.result():
            coming = reader.submit(next, chunks, None)
            yield chunk
