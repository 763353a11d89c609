"""A simulation as files: what a user would bring, and beside it the truth."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from esvo_py.data import LEFT, RIGHT, Chunk
from esvo_py.errors import ResultsError
from esvo_py.io.bag_writer import BagWriter
from esvo_py.io.camchain import write_kalibr
from esvo_py.simulation.simulation import CHUNK_MS, START_US, TICK_MS, Simulation

CALIBRATION, POSES, RECTANGLES, MOVERS = "camchain.yaml", "groundtruth.txt", "rectangles.npy", "movers.npy"
META = "meta.json"
INFO_EVERY_MS = 50


def bag_path(folder: Path, ros1: bool = False) -> Path:
    """Where the recording is in a simulated folder."""
    return folder / ("ros1.bag" if ros1 else "ros2")


def write_simulation(
    simulation: Simulation, folder: Path, ros1: bool = False, progress: Callable[[float], object] = lambda seconds: None
) -> dict[str, Any]:
    """Fills a new or empty folder. Returns the content of meta.json, which is written last."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ResultsError(f"{folder} is not empty; choose a new folder")
    truth, design = simulation.truth, simulation.sequence.rig
    write_kalibr(simulation.rig, folder / CALIBRATION)
    np.savetxt(folder / POSES, truth, "%.6f")
    np.save(folder / RECTANGLES, simulation.rectangles)
    if simulation.sequence.mover_share or simulation.sequence.people:
        np.save(folder / MOVERS, simulation.movers(truth[:, 0] - truth[0, 0]))

    events = 0
    with BagWriter(bag_path(folder, ros1), ros1) as bag:
        for chunk in simulation.chunks():
            _write_chunk(bag, simulation, chunk)
            events += len(chunk.left) + len(chunk.right)
            progress(CHUNK_MS / 1000)
    meta = {
        "seconds": simulation.duration_ms / 1000,
        "size": design.size,
        "focal_times_baseline": round(design.focal_px * design.baseline_m, 2),
        "events": events,
        "path_m": round(float(np.linalg.norm(np.diff(truth[:, 1:4], axis=0), axis=1).sum()), 2),
    }
    (folder / META).write_text(json.dumps(meta))
    return meta


def _write_chunk(bag: BagWriter, simulation: Simulation, chunk: Chunk) -> None:
    """A packet a millisecond from each camera, stamped at its end, as drivers send them."""
    ends = chunk.until_us + 1000 * np.arange(1 - CHUNK_MS, 1)
    packets = [np.split(events, np.searchsorted(events["t"], ends[:-1])) for events in (chunk.left, chunk.right)]
    for index, t_us in enumerate(ends.tolist()):
        for side in (LEFT, RIGHT):
            if index % INFO_EVERY_MS == 0:
                bag.camera_info(side, t_us, simulation.rig)
            bag.events(side, t_us, simulation.sequence.rig.size, packets[side][index])
        tick, between = divmod(t_us - START_US, 1000 * TICK_MS)
        if not between:
            bag.imu(simulation.imu[tick - 1 : tick])
            bag.pose(t_us, simulation.truth[tick, 1:4], simulation.truth[tick, 4:])
