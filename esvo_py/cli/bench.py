"""`esvo bench`: the cost of the command, the graph, the kernels and each feature, on one recording."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from esvo_py.cli import features
from esvo_py.cli.launch import has_ros
from esvo_py.errors import EsvoError
from esvo_py.evaluation import speed
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import open_recording
from esvo_py.io.results import SUMMARY
from esvo_py.simulation.folder import CALIBRATION, bag_path

SAMPLE_EVENTS = 20_000_000
PARTS = "run", "graph", "features", "kernels"


@dataclass(frozen=True)
class Usage:
    """What one command cost, with its children."""

    wall_s: float
    cpu_s: float
    peak_mb: float
    summary: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Without a recording, the demo's is rendered."""
    parser.add_argument("recording", type=Path, nargs="?", metavar="RECORDING", help="default: a simulated one")
    parser.add_argument("--calibration", type=Path, metavar="PATH", help="default: the one in or beside the recording")
    parser.add_argument("--right", type=Path, metavar="FILE", help="the right camera's events, if apart")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all, which takes minutes")


def run(args: argparse.Namespace) -> None:
    """The commands are measured first, while this process is small: a child's peak memory starts from its parent's."""
    with TemporaryDirectory(prefix="esvo-") as scratch:
        if args.recording is None:
            _esvo("simulate", "demo", scratch)
            args.recording, args.calibration = bag_path(Path(scratch)), Path(scratch, CALIBRATION)
        with open_recording(args.recording, args.right) as recording:
            seconds = (recording.last_us - recording.first_us) / 1e6
        job = features.Job(args.recording, args.right, args.calibration, seconds, Path(scratch, "features"))
        if "run" in args.only:
            _bench_run(job.inputs)
        if "graph" in args.only and has_ros():
            _bench_graph(job.inputs, "")
            _bench_graph([*job.inputs, "--set=one_process=true"], ", the nodes in one process")
            _bench_graph([*job.inputs, "--crowd=5"], ", each event sent 5 times")
        elif "graph" in args.only:
            print("ROS graph: rclpy is not installed")
        if "features" in args.only:
            print("Each feature, start-up left out")
            for row in features.table(job):
                _row(*row)
        if "kernels" in args.only:
            _bench_kernels(args)


def _bench_run(words: list[str]) -> None:
    _measure("run", *words, "--duration=1", needs_pose=False)  # fills the cache of kernels
    start, whole = _measure("run", *words, "--duration=0.05", needs_pose=False), _measure("run", *words)
    seconds = whole.summary["duration_s"]
    part = _measure("run", *words, f"--duration={seconds / 10}", needs_pose=False)
    print(f"esvo run, {seconds:.1f} s of events")
    _row("start-up", f"{start.wall_s:.1f} s")
    _row("real-time factor", f"{seconds / whole.summary['wall_s']:.1f}")
    _row("CPU s per s", f"{(whole.cpu_s - start.cpu_s) / seconds:.3f}, start-up left out")
    _stage_rows(whole.summary)
    _row("peak memory", f"{whole.peak_mb:.0f} MB; {part.peak_mb:.0f} MB on the first tenth")


def _bench_graph(words: list[str], how: str) -> None:
    summary = _measure("launch", *words).summary
    seconds, nodes = summary["duration_s"], summary["nodes"].values()
    print(f"ROS graph with its player{how}")
    _row("real-time factor", f"{seconds / summary['wall_s']:.2f}")
    _row("CPU s per s", f"{sum(node['cpu_seconds'] for node in nodes) / seconds:.3f}, start-up left out")
    _stage_rows(summary)
    if latency := summary["latency_ms"]["all packets"]:
        _row("packet to pose", f"median {latency['median']:g} ms, 99th percentile {latency['p99']:g} ms")
    shed = [f"{count} {what}" for what, count in summary["dropped"].items() if count and what.startswith("shed")]
    _row("tracking", f"{summary['state_seconds'].get('tracking', 0):.1f} s")
    _row("work shed", ", ".join(shed) or "none")
    _row("between the nodes", f"{sum(summary['sent_bytes'].values()) / seconds / 1e6:.1f} MB/s")
    _row("peak memory", f"{sum(node['peak_mb'] for node in nodes)} MB, with shared libraries counted in each process")


def _bench_kernels(args: argparse.Namespace) -> None:
    with open_recording(args.recording, args.right) as recording:
        rig, chunks, count = rig_for(recording, args.calibration), [], 0
        for chunk in recording.chunks():
            chunks.append(chunk)
            if (count := count + len(chunk.left) + len(chunk.right)) > SAMPLE_EVENTS:
                break
    if len(chunks) < 3:
        raise EsvoError("the recording is too short to time the kernels on; give one of a second or more")
    ours, sgm = speed.matching_seconds(rig, chunks)
    print("Kernels, on one core")
    _row("decode, filter, surface", f"{speed.surface_rate(rig, chunks) / 1e6:.0f} million events a second")
    _row("block matching", f"{1e3 * ours:.2f} ms a pair; OpenCV's SGM {1e3 * sgm:.1f} ms ({ours / sgm:.0%})")


def _measure(*words: str, needs_pose: bool = True) -> Usage:
    with TemporaryDirectory(prefix="esvo-") as output:
        cost = _esvo(*words, f"--output={output}", excused_by=None if needs_pose else Path(output, SUMMARY))
        return Usage(*cost, json.loads(Path(output, SUMMARY).read_text()))


def _esvo(*words: str, excused_by: Path | None = None) -> tuple[float, float, float]:
    """Wall seconds, processor seconds and peak megabytes. A failure does not count if it has left `excused_by`."""
    began, command = time.perf_counter(), [sys.executable, "-m", "esvo_py", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        said = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    if status and not (excused_by and excused_by.exists()):
        raise EsvoError(f"`esvo {words[0]}` failed: {said.strip().splitlines()[-1:]}")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def _stage_rows(summary: dict[str, Any]) -> None:
    for stage, seconds in summary["stage_seconds"].items():
        _row(f"  {stage}", f"{seconds / summary['duration_s']:.3f}")


def _row(name: str, value: str) -> None:
    print(f"  {name:<30}{value}", flush=True)
