"""The three stages called in turn, in one process: the Python API, and what `esvo run` runs."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from esvo_py.data import EVENT, IMU, LEFT, RIGHT, Chunk, Finding, Frame, Motion
from esvo_py.mapping.stage import Mapper
from esvo_py.poses import GivenPoses
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.tracking.stage import Tracker


@dataclass(frozen=True)
class Step:
    """What one slice brought: the motions that became known, and every 50 ms a frame."""

    motions: list[Motion]
    frame: Frame | None


class Pipeline:
    """With `poses`, given or "static", the tracker is not used."""

    def __init__(
        self, rig: Rig, settings: Settings | None = None, poses: GivenPoses | Literal["static"] | None = None
    ) -> None:
        settings = settings or Settings()
        self.surfaces, self.tracker = TimeSurfaces(rig, settings), Tracker(rig, settings)
        self.mapper = Mapper(rig, settings, "tracked" if poses is None else "static" if poses == "static" else "given")
        self.stage_seconds = dict.fromkeys(("surface", "tracking", "mapping"), 0.0)
        self._poses = poses
        self._motions: list[Motion] = []
        self._clock = 0.0

    def process(self, chunk: Chunk) -> Iterator[Step]:
        """One step for each slice that the chunk completes. After one with a frame, `mapper.depth()` is that frame's."""
        self._clock = time.thread_time()
        self.surfaces.add(LEFT, chunk.left)
        self.surfaces.add(RIGHT, chunk.right)
        self.surfaces.add_imu(chunk.imu)
        for piece, frame in self.surfaces.advance(chunk.until_us):
            self._charge("surface")
            motions = []
            if self._poses is None:
                motions = [self.tracker.step(piece)]
            elif frame and isinstance(self._poses, GivenPoses):
                motions = self._poses.motions(frame)
            self._motions += motions
            self._charge("tracking")
            if frame:
                edge_map, self._motions = self.mapper.step(frame, self._motions), []
                if edge_map:
                    self.tracker.set_map(edge_map)
                self._charge("mapping")
            yield Step(motions, frame)
            self._clock = time.thread_time()
        self._charge("surface")

    @property
    def findings(self) -> list[Finding]:
        """What the stages have found wrong with the input so far."""
        return self.surfaces.findings + self.mapper.findings + self.tracker.findings

    def _charge(self, stage: str) -> None:
        then, self._clock = self._clock, time.thread_time()
        self.stage_seconds[stage] += self._clock - then


def compile_kernels(settings: Settings | None = None, poses: str = "tracked") -> None:
    """Compiles the kernels, or loads them from the cache, by following a wall of dots for a moment."""
    camera = Camera((160, 120), np.array([[150.0, 0, 80], [0, 150, 60], [0, 0, 1]]), "radtan", np.zeros(4))
    T_right_left = np.eye(4)
    T_right_left[0, 3] = -0.1
    pipeline = Pipeline(Rig(camera, camera, T_right_left), settings, "static" if poses == "static" else None)
    wall = np.random.default_rng(0).random((20, 40)).repeat(6, 0).repeat(6, 1) > 0.5
    for k in range(30):
        streams = []
        for offset in (k, k + 5):
            change = np.diff(wall[:, offset : offset + 161].astype(int), axis=1)
            y, x = np.nonzero(change)
            events = np.zeros(len(x), EVENT)
            events["t"], events["x"], events["y"], events["p"] = k * 10_000 + 5000, x, y, change[y, x] > 0
            streams.append(events)
        for _ in pipeline.process(Chunk(streams[0], streams[1], np.empty(0, IMU), (k + 1) * 10_000)):
            pipeline.mapper.depth()
