"""Compiles the kernels, or loads them from the cache, before the first event is due."""

from collections.abc import Callable
from threading import Timer

import numpy as np

from esvo_py.data import EDGE, EVENT, IMU, SLICE_US, Array, Chunk
from esvo_py.mapping.recovery import relocate
from esvo_py.numerics.geometry import transform
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.tracking import imu_model, kalman

NOTICE = "compiling the kernels: up to a minute, the first time only"
WIDTH, HEIGHT, DISPARITY_PX = 160, 120, 5


def compile_kernels(settings: Settings, still: bool, say: Callable[[str], object]) -> None:
    """Follows a chequered wall for a moment. `say` gets a notice if that takes long."""
    notice = Timer(3, say, [NOTICE])
    notice.daemon = True
    notice.start()
    camera = Camera((WIDTH, HEIGHT), np.array([[150.0, 0, 80], [0, 150, 60], [0, 0, 1]]), "radtan", np.zeros(4))
    rig = Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])), np.eye(4))
    pipeline, rng = Pipeline(rig, settings, "static" if still else None), np.random.default_rng(0)
    wall = rng.integers(0, 2, (30, 40)).repeat(9, 0).repeat(9, 1)
    for k in range(30):
        left, right = (_events(wall[k:, k + offset :], k * SLICE_US, rng) for offset in (0, DISPARITY_PX))
        for _ in pipeline.process(Chunk(left, right, np.zeros(1, IMU), (k + 1) * SLICE_US)):
            pipeline.mapper.depth()

    # These are needed only later: once the IMU has passed its trial, and after a loss.
    rows = imu_model.linearise(np.zeros(kalman.SIZE), np.eye(3), np.zeros(3), np.zeros(6), 0.0, np.ones(6))
    kalman.condition(np.eye(kalman.SIZE), rows)
    edges = rng.uniform(0.1, 0.5, 60 * EDGE.itemsize // 4).astype(np.float32).view(EDGE)
    relocate(edges, edges, rig.rectified.pinhole)
    notice.cancel()


def _events(wall: Array, t_us: int, rng: np.random.Generator) -> Array:
    """The events of one slice in which the wall moves a pixel diagonally."""
    change = wall[1 : HEIGHT + 1, 1 : WIDTH + 1] - wall[:HEIGHT, :WIDTH]
    y, x = rng.permutation(np.argwhere(change)).T
    events = np.zeros(len(x), EVENT)
    events["t"] = t_us + np.linspace(0, SLICE_US, len(x), endpoint=False)
    events["x"], events["y"], events["p"] = x, y, change[y, x] > 0
    return events
