"""The stages called in turn, in one process, on chunks of events from any source."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from esvo_py.data import LEFT, RIGHT, Chunk, Finding, Frame, MapView, Motion, Slice
from esvo_py.errors import SettingsError
from esvo_py.mapping.stage import Mapper
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.slam.place_map import PlaceMap
from esvo_py.slam.stage import Slam
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.tracking.given import GivenPoses
from esvo_py.tracking.stage import Tracker


@dataclass(frozen=True)
class Step:
    """What one slice brought: the motions that became known, and every 50 ms a frame with the mapper's view of it."""

    motions: list[Motion]
    frame: Frame | None
    view: MapView | None = None


class Pipeline:
    """With `poses`, given or "static", the tracker is not used and no loop is closed.

    Motions are in the mapper's world; `slam.T_map_world` takes them into the map, which loops correct.
    """

    def __init__(
        self,
        rig: Rig,
        settings: Settings | None = None,
        poses: GivenPoses | Literal["static"] | None = None,
        saved_map: PlaceMap | None = None,
    ) -> None:
        if saved_map and poses is not None:
            raise SettingsError("both map and poses are given, but given poses have a world of their own; drop one")
        settings = settings or Settings()
        self.rig, self.settings = rig, settings
        self.surfaces, self.tracker = TimeSurfaces(rig, settings), Tracker(rig, settings)
        self.mapper = Mapper(rig, settings, "tracked" if poses is None else "static" if poses == "static" else "given")
        self.slam = Slam(rig, settings if poses is None else replace(settings, close_loops=False), saved_map)
        self.stage_seconds = dict.fromkeys(("surface", "tracking", "mapping", "slam", "depth"), 0.0)
        self._poses = poses
        self._motions: list[Motion] = []
        self._clock = 0.0

    def process(self, chunk: Chunk) -> Iterator[Step]:
        """One step for each slice that the chunk completes. After a frame, `mapper.depth()` is that frame's."""
        for piece, frame in self.make_slices(chunk):
            yield self.step(piece, frame)

    def make_slices(self, chunk: Chunk) -> Iterator[tuple[Slice, Frame | None]]:
        """The first half of `process`. It needs nothing from `step`, so it may run ahead in another thread."""
        began_s = time.thread_time()
        self.surfaces.add(LEFT, chunk.left)
        self.surfaces.add(RIGHT, chunk.right)
        self.surfaces.add_imu(chunk.imu)
        self.surfaces.grey.add(chunk.grey if self.settings.wants_grey else ())
        for made in self.surfaces.advance(chunk.until_us):
            self.stage_seconds["surface"] += time.thread_time() - began_s
            yield made
            began_s = time.thread_time()

    def step(self, piece: Slice, frame: Frame | None) -> Step:
        """The second half of `process`, for one slice and the frame that it completes."""
        self._clock, motions, view = time.thread_time(), [], None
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
            view = self.mapper.view()
            self._charge("mapping")
            if self.mapper.keyframe:
                self.slam.step(self.mapper.keyframe)
            self._charge("slam")
            self.mapper.depth_stage.step(view)
            self._charge("depth")
        return Step(motions, frame, view)

    @property
    def findings(self) -> list[Finding]:
        """What the stages have found wrong with the input so far."""
        return self.surfaces.findings + self.mapper.findings + self.tracker.findings + self.slam.findings

    def _charge(self, stage: str) -> None:
        then, self._clock = self._clock, time.thread_time()
        self.stage_seconds[stage] += self._clock - then
