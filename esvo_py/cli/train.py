"""`esvo train`: makes a model for a learned mapper, from generated scenes or from a recording without labels."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from esvo_py.cli.options import add_input_arguments
from esvo_py.data import FRAME_US, Chunk
from esvo_py.depth import WITH_MODELS
from esvo_py.errors import ModelError, SettingsError
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import Recording, open_recording
from esvo_py.ros.graph import stop_requests

if TYPE_CHECKING:
    from esvo_py.training.jobs import Job

MOST_STEPS, MOST_SEED = 10**7, 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mapper", choices=WITH_MODELS, help="the mapper that the model is for")
    add("recording", type=Path, nargs="?", metavar="RECORDING", help="learned: adapt to it; mono: learn its site")
    add("--output", type=Path, metavar="FILE", required=True, help="the model; repeat the command to resume")
    add("--overwrite", action="store_true", help="replace that file, once the new one is whole")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--steps", type=int, metavar="N", help="default: as many as the manual lists")
    add("--small", action="store_true", help="small scenes and few steps, for a computer without a GPU")
    add("--model", type=Path, metavar="FILE", help="the stereo model to adapt, or to teach mono; default: the shipped")
    add("--teacher", type=Path, metavar="DIR", help="mono: relative depth images to learn from, in place of stereo")
    add("--poses", choices=["static"], help="learned: the recording's rig stands still")
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Ctrl-C and SIGTERM leave a checkpoint beside the output."""
    _check(args)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads are ten times slower on a busy computer
    from esvo_py.training import jobs
    from esvo_py.training.loop import Training

    job = _recorded_job(args) if args.recording else jobs.generated(args.mapper, args.small)
    checkpoint, steps = args.output.with_name(f"{args.output.name}.checkpoint"), args.steps or job.steps
    training = Training(job.recipe, steps, args.seed, checkpoint)
    place = "the GPU" if training.device.type == "cuda" else "the processor"
    print(f"training on {place}, from step {training.done} of {steps}", file=sys.stderr)
    losses = []
    with (
        stop_requests() as stops,
        closing(training.run()) as blocks,
        tqdm(total=steps, initial=training.done, unit="step", mininterval=0.1 if sys.stderr.isatty() else 30) as bar,
    ):
        for loss in blocks:
            losses.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(training.done - bar.n)
            if stops:
                print(f"\nstopped at step {training.done}; repeat the command to go on", file=sys.stderr)
                raise KeyboardInterrupt
    job.export(training.network, args.output)
    checkpoint.unlink()
    fell = f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. " if losses else ""
    print(f"{fell}Use it with --mapper {args.mapper} --model {args.output}")
    if args.mapper == "mono":
        print("It is valid only at this site, with this rig.")


def _check(args: argparse.Namespace) -> None:
    """All that can be refused before any work."""
    if args.mapper == "mono" and not args.recording:
        raise SettingsError("a mono model learns one site; give a stereo recording of it")
    if args.mapper == "rays" and args.recording:
        raise SettingsError("the rays model learns from generated scenes only; leave out the recording")
    reading = ["calibration", "right", "start", "duration", "model", "teacher" if args.mapper == "mono" else "poses"]
    usable = reading if args.recording else ["small"]
    for flag in ("small", "model", "teacher", "poses", "calibration", "right", "start", "duration"):
        if getattr(args, flag) and flag not in usable:
            raise SettingsError(
                f"--{flag} has no use for {args.mapper} {'with' if args.recording else 'without'} a recording"
            )
    if not (args.steps is None or 1 <= args.steps <= MOST_STEPS) or not 0 <= args.seed <= MOST_SEED:
        raise SettingsError(f"expected --steps from 1 to {MOST_STEPS}, and --seed from 0 to {MOST_SEED}")
    if args.output.suffix != ".onnx" or not args.output.parent.is_dir() or args.output.is_dir():
        raise SettingsError(f"the output is {args.output}; expected a file NAME.onnx in a folder that exists")
    if args.output.exists() and not args.overwrite:
        raise SettingsError(f"{args.output} exists; choose another name, or give --overwrite")
    if not (find_spec("torch") and find_spec("onnx")):
        raise ModelError("training needs PyTorch and onnx; install them with: pip install 'esvo_py[train]'")


def _recorded_job(args: argparse.Namespace) -> "Job":
    from esvo_py.training import jobs

    with open_recording(args.recording, args.right) as recording:
        rig, chunks = rig_for(recording, args.calibration), _chunks(recording, args)
        site = "/".join(args.recording.resolve().parts[-2:])
        if args.mapper == "mono":
            return jobs.distilled(chunks, rig, site, args.model, args.teacher)
        return jobs.adapted(chunks, rig, site, args.model, args.poses == "static")


def _chunks(recording: Recording, args: argparse.Namespace) -> Iterator[Chunk]:
    seconds = min((recording.last_us - recording.first_us) / 1e6 - args.start, args.duration or float("inf"))
    chunks = recording.chunks(args.start, args.duration, FRAME_US, grey=True)
    yield from tqdm(chunks, "mapping", max(round(seconds * 1e6 / FRAME_US), 1), leave=False, disable=None)
