"""A whole recording through the pipeline and into the results: what `esvo run` and `esvo_py.run` share."""

import math
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field

from esvo_py.data import FRAME_US, SLICE_US, Chunk, Frame, Slice
from esvo_py.errors import EsvoError
from esvo_py.io.camchain import to_kalibr
from esvo_py.io.recording import Recording
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import write_slam_results
from esvo_py.pipeline import Pipeline, Step

BATCH_PIXELS = 500_000  # of frames made in one go; changing between the stages more often cools the processor's caches
FLOOD_EVENTS = 50_000  # a slice; with fewer, the kernels are so short that two threads mostly pass the GIL to and fro


@dataclass
class Batch:
    """Slices, each with the frame that it completes, and the number of events that went into them."""

    slices: list[tuple[Slice, Frame | None]] = field(default_factory=list)
    events: int = 0


def process(
    recording: Recording, chunks: Iterator[Chunk], pipeline: Pipeline, results: ResultsWriter
) -> Generator[Step, None, None]:
    """Yields each step once it is written. Even if it fails or is closed, `results` gets the map and the summary."""
    results.note(settings=asdict(pipeline.settings), calibration={"given": to_kalibr(pipeline.rig)})
    slices, began_s = 0, time.perf_counter()
    try:
        with closing(_overlapped(_batches(chunks, pipeline))) as ahead:
            for piece, frame in ahead:
                _write_step(results, pipeline, step := pipeline.step(piece, frame))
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


def _batches(chunks: Iterator[Chunk], pipeline: Pipeline) -> Iterator[Batch]:
    """Reads the events and makes the surfaces."""
    batch, most_slices = Batch(), FRAME_US // SLICE_US * BATCH_PIXELS / math.prod(pipeline.rig.left.size)
    try:
        for chunk in chunks:
            batch.slices += pipeline.make_slices(chunk)
            batch.events += len(chunk.left) + len(chunk.right)
            if len(batch.slices) >= most_slices:
                yield batch
                batch = Batch()
    except (EsvoError, OSError):
        yield batch  # what came before a fault in the recording is still used
        raise
    yield batch


def _overlapped(batches: Iterator[Batch]) -> Generator[tuple[Slice, Frame | None], None, None]:
    """In a flood of events, the next batch is made on another core while this one is tracked and mapped."""
    with ThreadPoolExecutor(1) as worker:
        batch = next(batches, None)
        while batch:
            coming = worker.submit(next, batches, None) if batch.events > FLOOD_EVENTS * len(batch.slices) else None
            yield from batch.slices
            batch = coming.result() if coming else next(batches, None)
