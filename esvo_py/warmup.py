"""Compiles the kernels, or loads them from the cache, before the first event is due."""

from collections.abc import Callable
from dataclasses import replace
from threading import Timer

import numpy as np

from esvo_py.data import EDGE, EVENT, IMU, SLICE_US, Array, Chunk
from esvo_py.mapping import bundle_adjustment as ba
from esvo_py.mapping.landmarks import LANDMARK
from esvo_py.mapping.recovery import relocate
from esvo_py.mapping.states import KEYFRAMES
from esvo_py.numerics.edges import MISALIGNMENT_TERMS, PROJECTION
from esvo_py.numerics.geometry import transform
from esvo_py.numerics.imu import G
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.tracking import kalman
from esvo_py.tracking.vision import tabulate_flows

NOTICE = "compiling the kernels: about half a minute, the first time only"
WIDTH, HEIGHT, DISPARITY_PX = 160, 120, 5
WARM_UP_SLICES = 30  # enough for a start and a few keyframes


def compile_kernels(settings: Settings, still: bool, say: Callable[[str], object], depth: bool = True) -> None:
    """Follows a chequered wall for a moment. `say` gets a notice if that takes long. `depth` adds the depth images."""
    if settings.mapper == "mono":  # its model fits one rig alone, and the stereo network has the same kernels
        settings = replace(settings, mapper="learned", model="")
    notice = Timer(3, say, [NOTICE])
    notice.daemon = True
    notice.start()
    camera = Camera((WIDTH, HEIGHT), np.array([[150.0, 0, 80], [0, 150, 60], [0, 0, 1]]), "radtan", np.zeros(4))
    rig = Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])), np.eye(4))
    pipeline, rng = Pipeline(rig, settings, "static" if still else None), np.random.default_rng(0)
    wall = rng.integers(0, 2, (30, 40)).repeat(9, 0).repeat(9, 1)
    for k in range(WARM_UP_SLICES):
        left, right = (_events(wall[k:, k + offset :], k * SLICE_US, rng) for offset in (0, DISPARITY_PX))
        imu = np.array([(k * SLICE_US, (0, 0, 0), (0, -G, 0))], IMU)
        for _ in pipeline.process(Chunk(left, right, imu, (k + 1) * SLICE_US)):
            if depth:
                pipeline.mapper.depth()

    # These are needed only later: when the window is full, when edges fall silent, and after a loss.
    views = ba.views_of(np.zeros((KEYFRAMES, 4, 4)), np.zeros(MISALIGNMENT_TERMS), rig.rectified.pinhole)
    ba.departing_rows(np.empty(0, LANDMARK), np.empty(0, np.int64), ba.no_observations(0), views, 0)
    kalman.condition(np.eye(kalman.SIZE), np.zeros((0, kalman.SIZE + 1)))
    tabulate_flows(np.empty(0, PROJECTION), np.empty(0), 1.0, np.eye(3), rig.rectified.pinhole)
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
