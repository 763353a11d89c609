"""A whole recording through the pipeline and into the results: what `esvo run` and `esvo_py.run` share."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

from esvo_py.data import SLICE_US, Chunk
from esvo_py.io.calibration import to_kalibr
from esvo_py.io.recording import Recording
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import write_slam_results
from esvo_py.pipeline import Pipeline, Step

CHUNK_US = 30_000  # longer ones cost memory, shorter ones Python


def process(
    recording: Recording, chunks: Iterator[Chunk], pipeline: Pipeline, results: ResultsWriter
) -> Generator[Step, None, None]:
    """Yields each step once it is written. Even if it fails or is closed, `results` gets the map and the summary."""
    results.note(settings=asdict(pipeline.settings), calibration={"given": to_kalibr(pipeline.rig)})
    slices, began_s = 0, time.perf_counter()
    try:
        with closing(_read_ahead(chunks)) as ahead:
            for step in (step for chunk in ahead for step in pipeline.process(chunk)):
                _write_step(results, pipeline, step)
                slices += 1
                yield step
    finally:
        results.note(duration_s=slices * SLICE_US / 1e6, wall_s=time.perf_counter() - began_s)
        _write_end(results, pipeline, recording)


def _write_step(results: ResultsWriter, pipeline: Pipeline, step: Step) -> None:
    for motion in step.motions:
        results.add_motion(motion)
    if step.frame and (results.saves_depth or results.wants_frame(step.frame.t_us)):
        depth = pipeline.mapper.depth() if results.saves_depth else pipeline.mapper.depth_stage.preview()
        results.add_frame(step.frame, depth)
        if depth and step.view:
            results.add_depth(depth, step.view.T_world_rect, pipeline.rig.rectified)


def _write_end(results: ResultsWriter, pipeline: Pipeline, recording: Recording) -> None:
    results.set_map(pipeline.mapper.global_points())
    if occupancy := pipeline.mapper.depth_stage.occupancy:
        results.set_occupancy(occupancy.submaps())
        results.add_findings(occupancy.findings)
    results.level(pipeline.tracker.R_level)
    pipeline.slam.finish(pipeline.mapper.local_points())
    results.add_findings(recording.findings + pipeline.findings)
    results.note(
        stage_seconds=pipeline.stage_seconds,
        clocks=recording.clock_summary,
        dropped=pipeline.surfaces.dropped,
        hot_pixels=pipeline.surfaces.hot_pixels,
        imu_in_use=pipeline.tracker.imu_in_use,
        misalignment_px=pipeline.mapper.misalignment_px,
        calibration={"estimated": to_kalibr(pipeline.mapper.estimated_rig)},
    )
    write_slam_results(results, pipeline.slam, pipeline.tracker.R_level)


def _read_ahead(chunks: Iterator[Chunk]) -> Generator[Chunk, None, None]:
    """Reads the next chunk on the other core. The kernels release the GIL."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, chunks, None)
        while chunk := coming.result():
            coming = reader.submit(next, chunks, None)
            yield chunk
