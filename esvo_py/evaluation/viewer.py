"""Shows an offline run in Rerun, an optional extra: live, or as a recording to open later."""

from pathlib import Path

import numpy as np

from esvo_py.data import Array, Frame, MapView, Motion, State
from esvo_py.errors import SettingsError
from esvo_py.evaluation.outcome import MAX_MAP_POINTS, MAX_PATH_POINTS, colours, surface_image, thinned
from esvo_py.evaluation.trajectory import poses_at, rows_of
from esvo_py.numerics.geometry import apply
from esvo_py.pipeline import Pipeline, Step

try:
    import rerun as rr
    import rerun.blueprint as layout
except ImportError:
    raise SettingsError(
        '--rerun needs the package rerun-sdk; install the extra with `pip install ".[rerun]"`'
    ) from None

IMAGE_PERIOD_US, MAP_PERIOD_US = 100_000, 1_000_000  # so that a recording grows by a few megabytes a second at most
ORIGIN_STEP_M = 1000.0  # Rerun has single precision, so a world such as UTM is shown from its nearest kilometre
CURVES = "inlier_share", "residual_px", "landmarks"
ORANGE, PINK = (255, 140, 40), (255, 60, 160)


class Viewer:
    """Without a `file`, it opens Rerun's window."""

    def __init__(self, pipeline: Pipeline, file: Path | None) -> None:
        self._pipeline, self._stream = pipeline, rr.RecordingStream("esvo")
        if file:
            self._stream.save(file, default_blueprint=_blueprint())
        else:
            self._stream.spawn(default_blueprint=_blueprint())
        rectified = pipeline.rig.rectified
        camera = rr.Pinhole(image_from_camera=rectified.K, resolution=rectified.size, image_plane_distance=0.3)
        self._stream.log("map", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        self._stream.log("map/camera", camera, static=True)
        self._start_us: int | None = None
        self._state: State | None = None
        self._origin = np.zeros(3)
        self._trail: list[tuple[float, Array]] = []  # seconds, and the position in the mapper's world

    def add(self, step: Step) -> None:
        """Call after each step of the pipeline."""
        for motion in step.motions:
            self._add_motion(motion)
        if step.frame and step.frame.t_us % IMAGE_PERIOD_US == 0:
            self._add_frame(step.frame, step.view)
        if step.frame and step.frame.t_us % MAP_PERIOD_US == 0:
            self._add_map()

    def close(self) -> None:
        """Shows the final map, and ends the recording."""
        self._add_map()
        self._stream.disconnect()

    def _set_time(self, t_us: int) -> None:
        self._start_us = t_us if self._start_us is None else self._start_us
        self._stream.set_time("time", duration=(t_us - self._start_us) / 1e6)

    def _add_motion(self, motion: Motion) -> None:
        self._set_time(motion.t_us)
        if motion.state != self._state:
            self._state = motion.state
            self._stream.log(
                "state", rr.TextLog(motion.state.value, level="WARN" if motion.state == State.LOST else "INFO")
            )
        for name in CURVES:
            self._stream.log(f"quality/{name}", rr.Scalars(getattr(motion.quality, name)))
        if motion.state == State.WAITING:
            return
        T = self._pipeline.slam.T_map_world @ motion.T_world_left @ self._pipeline.rig.rectified.T_left_rect
        if not self._trail:
            self._origin = ORIGIN_STEP_M * np.rint(T[:3, 3] / ORIGIN_STEP_M)
        if not self._trail or motion.t_us % IMAGE_PERIOD_US == 0:
            self._trail.append((motion.t_us / 1e6, motion.T_world_left[:3, 3]))
        self._stream.log("map/camera", rr.Transform3D(translation=T[:3, 3] - self._origin, mat3x3=T[:3, :3]))

    def _add_frame(self, frame: Frame, view: MapView | None) -> None:
        self._set_time(frame.t_us)
        for name, surface in (("map/camera/left", frame.left), ("right", frame.right)):
            self._stream.log(name, rr.Image(surface_image(surface), color_model="BGR").compress())
        if view and (depth := self._pipeline.mapper.depth()):
            self._stream.log("depth", rr.DepthImage(np.nan_to_num(depth.depth), meter=1.0))
        else:
            self._stream.log("depth", rr.Clear(recursive=False))

    def _add_map(self) -> None:
        slam, mapper = self._pipeline.slam, self._pipeline.mapper
        points = thinned(slam.points() if slam.corrects else mapper.global_points(), MAX_MAP_POINTS) - self._origin
        if len(points):
            heights = np.interp(points[:, 2], np.percentile(points[:, 2], (1, 99)), (0.1, 0.65))
            self._stream.log("map/cloud", rr.Points3D(points, colors=colours(heights)[:, ::-1], radii=-1.0))
        if self._trail:
            shown = [self._trail[index] for index in thinned(np.arange(len(self._trail)), MAX_PATH_POINTS)]
            t, path = map(np.array, zip(*shown))
            if slam.corrects:
                t_us, corrections = slam.corrections()
                path = np.array(
                    [apply(T, point) for T, point in zip(poses_at(rows_of(t_us / 1e6, corrections), t), path)]
                )
            self._stream.log("map/path", rr.LineStrips3D([path - self._origin], colors=ORANGE, radii=-1.5))
        if len(loops := slam.loop_lines()):
            self._stream.log("map/loops", rr.LineStrips3D(loops - self._origin, colors=PINK, radii=-0.5))


def _blueprint() -> layout.Blueprint:
    images = [
        layout.Spatial2DView(origin=origin, name=name)
        for name, origin in (("Left", "map/camera/left"), ("Right", "right"), ("Depth", "depth"))
    ]
    curves = [layout.TimeSeriesView(origin=f"quality/{name}", name=name.replace("_", " ")) for name in CURVES]
    top = layout.Horizontal(
        layout.Spatial3DView(origin="map", name="Map"), layout.Vertical(*images), column_shares=[3, 1]
    )
    bottom = layout.Horizontal(*curves, layout.TextLogView(origin="state", name="State"))
    return layout.Blueprint(layout.Vertical(top, bottom, row_shares=[4, 1]), collapse_panels=True)
