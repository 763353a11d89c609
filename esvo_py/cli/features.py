"""The last table of `esvo bench`: what each feature costs on the first tenth of a recording, and on all of it."""

import gc
import io
import resource
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import esvo_py
from esvo_py.cli.main import main
from esvo_py.errors import EsvoError
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import open_recording
from esvo_py.io.results import TRAJECTORY
from esvo_py.settings import MAPPERS
from esvo_py.sync.queues import join

FORMATS = {"ROS 2 bag": "ros2", "ROS 1 bag": "ros1.bag", "HDF5": "events.h5"}
SOUGHT_S = 0.1  # is read after a seek
LONGEST_S = 60.0  # of a recording that are used: the most that `esvo calibrate` takes


@dataclass(frozen=True)
class Job:
    """The first `seconds` of a recording, and a folder in which each feature finds what the earlier ones wrote."""

    recording: Path
    right: Path | None
    calibration: Path | None
    seconds: float
    folder: Path

    @property
    def inputs(self) -> list[str]:
        """The input, as a command takes it."""
        flags = [f"--{name}={value}" for name in ("calibration", "right") if (value := getattr(self, name))]
        return [str(self.recording), *flags]


Feature = Callable[[Job], None]


def features() -> dict[str, Feature]:
    """By name, in an order in which each comes after those that make its input."""
    return {
        "read the recording": _read,
        "seek to its end": _seek,
        **{f"convert to {name}": partial(_command, ["convert", f"@{file}"]) for name, file in FORMATS.items()},
        **{f"read {name}": partial(_read_converted, file) for name, file in FORMATS.items()},
        "run": partial(_command, ["run", "--output=@run"]),
        **{
            f"run, {name} depth": partial(_command, ["run", f"--mapper={name}", "--save-depth", "--output=@depth"])
            for name in MAPPERS
        },
        "run, occupancy": partial(_command, ["run", "--occupancy", "--output=@occupancy"]),
        "run in a saved map": partial(_command, ["run", "--map=@run", "--output=@again"]),
        "esvo_py.run on arrays": _library,
        "eval and report": partial(_command, ["eval", "@run", f"--truth=@run/{TRAJECTORY}"]),
        "mesh": partial(_command, ["mesh", "@occupancy", "--output=@mesh.ply"]),
        "calibrate": partial(_command, ["calibrate", "--output=@camchain.yaml"]),
    }


def table(whole: Job) -> Iterator[tuple[str, str]]:
    """A name and its figures for each row. Each feature gets a new process, so that its peak memory is its own."""
    yield "", f"{'CPU s per s':>24}{'peak MB':>24}"
    yield "", f"{'first tenth':>16}{'all':>8}" * 2
    context = get_context("spawn")
    for name, feature in features().items():
        answer = context.SimpleQueue()
        process = context.Process(target=_answer, args=(answer.put, feature, whole))
        process.start()
        process.join()
        yield name, f"not timed: it ended with status {process.exitcode}" if answer.empty() else answer.get()


def measure(feature: Feature, whole: Job) -> str:
    """One row's figures, or why there are none. A first run, which loads the kernels, is not counted."""
    costs, peaks, seconds = [], [], min(whole.seconds, LONGEST_S)
    for name, share in (("first", 0.1), ("tenth", 0.1), ("all", 1)):
        job = replace(whole, seconds=share * seconds, folder=whole.folder / name)
        shutil.rmtree(job.folder / "depth", ignore_errors=True)
        gc.collect()  # or what the last run has left would count in this one's memory
        began_s = time.process_time()
        try:
            feature(job)
            costs.append(f"{(time.process_time() - began_s) / job.seconds:.3f}")
        except EsvoError as error:
            if share == 1:
                return f"not timed: {error}"
            costs.append("-")  # a tenth may be too short for a pose, or for a calibration
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    return f"{costs[1]:>16}{costs[2]:>8}{peaks[1]:>16}{peaks[2]:>8}"


def _answer(send: Callable[[str], None], feature: Feature, whole: Job) -> None:
    send(measure(feature, whole))


def _command(words: list[str], job: Job) -> None:
    """In the words, `@` stands for the job's folder."""
    verb, *rest = (word.replace("@", f"{job.folder}/") for word in words)
    given = [] if verb in ("eval", "mesh") else [*job.inputs, f"--duration={job.seconds}"]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
        status = main([verb, *given, *rest])
    if status == 130:
        raise KeyboardInterrupt
    if status:
        raise EsvoError(said.getvalue().strip().splitlines()[-1].removeprefix("esvo: "))


def _read(job: Job) -> None:
    with open_recording(job.recording, job.right) as recording:
        deque(recording.chunks(0, job.seconds), maxlen=0)


def _read_converted(file: str, job: Job) -> None:
    _read(replace(job, recording=job.folder / file, right=None))


def _seek(job: Job) -> None:
    with open_recording(job.recording, job.right) as recording:
        deque(recording.chunks(max(job.seconds - 2 * SOUGHT_S, 0), SOUGHT_S), maxlen=0)


def _library(job: Job) -> None:
    """The arrays are read first, and count in both figures."""
    with open_recording(job.recording, job.right) as recording:
        rig, chunks = rig_for(recording, job.calibration), list(recording.chunks(0, job.seconds))
    left, right, imu = (join([getattr(chunk, name) for chunk in chunks]) for name in ("left", "right", "imu"))
    del chunks
    with redirect_stderr(io.StringIO()):
        esvo_py.run(left, right, rig, imu if len(imu) else None, output=job.folder / "library", save_depth=False)
