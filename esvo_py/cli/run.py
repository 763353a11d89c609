"""`esvo run`: the stages in one process, as fast as the machine allows."""

import argparse
import ctypes
import gc
import sys
from contextlib import ExitStack, closing
from functools import partial

from tqdm import tqdm

from esvo_py.cli.options import add_recording_arguments, conclude, output_folder, parameters_from
from esvo_py.data import SLICE_US
from esvo_py.io.inputs import poses_for, rig_for, rig_source
from esvo_py.io.recording import open_recording
from esvo_py.io.results import RERUN
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import map_for
from esvo_py.offline import process
from esvo_py.pipeline import Pipeline
from esvo_py.ros.graph import stop_requests
from esvo_py.warmup import compile_kernels

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # glibc's names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `esvo launch` shares, and the viewer."""
    add_recording_arguments(parser)
    parser.add_argument("--rerun", choices=("live", "file"), help=f"show the run in Rerun, or write {RERUN} for it")


def run(args: argparse.Namespace) -> None:
    """Whatever ends the run, Ctrl-C and SIGTERM included, the results so far are written whole."""
    _reuse_memory()
    given = parameters_from(args)
    if args.rerun:
        from esvo_py.evaluation.viewer import Viewer  # an optional extra, whose lack is refused before any work
    settings, calibration = given.settings, given.path("calibration")
    with open_recording(args.recording, given.path("right")) as recording:
        rig = rig_for(recording, calibration, mono=given.needs_one_camera)
        pipeline = Pipeline(rig, settings, poses_for(recording, given.poses), map_for(rig, given.path("map")))
        chunks = recording.chunks(given.start, given.duration or None, grey=settings.wants_grey, joined=False)
        seconds = min((recording.last_us - recording.first_us) / 1e6 - given.start, given.duration or float("inf"))
        with output_folder(args, given) as output:
            compile_kernels(settings, given.poses == "static", partial(print, file=sys.stderr), given.save_depth)
            gc.freeze()  # numba's many objects would make every full collection slow
            with stop_requests() as stops, ResultsWriter(output.working, "run", given.save_depth) as results:
                results.note(recording=given.recording, calibration={"source": rig_source(recording, calibration)})
                slices = max(round(seconds * 1e6 / SLICE_US), 1)
                with ExitStack() as ending:
                    viewer = args.rerun and Viewer(pipeline, results.folder / RERUN if args.rerun == "file" else None)
                    if viewer:
                        ending.callback(viewer.close)
                    steps = ending.enter_context(closing(process(recording, chunks, pipeline, results)))
                    for step in tqdm(steps, total=slices, unit="slice", leave=False, disable=None):
                        if viewer:
                            viewer.add(step)
                        if stops:
                            break
            conclude(output, results.summary, given, interrupted=bool(stops))
    if stops:
        raise KeyboardInterrupt


def _reuse_memory() -> None:
    """Left alone, glibc maps and zeroes every large array anew, and gives each thread a heap of its own."""
    if sys.platform == "linux":
        for option, value in ((M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 64 << 20), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
