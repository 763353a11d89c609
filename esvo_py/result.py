"""A folder of results as arrays: what `esvo_py.run` and `esvo_py.load` return."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from esvo_py.data import FRAME_US, Array, Finding
from esvo_py.errors import ResultsError
from esvo_py.evaluation.depth import open_depth
from esvo_py.evaluation.outcome import trajectory_file
from esvo_py.evaluation.trajectory import covered, matrices, poses_at
from esvo_py.io import results
from esvo_py.numerics.geometry import transform

NEAR_S = 2 * FRAME_US / 1e6  # the furthest that a depth image may be from the time that is asked for


@dataclass(frozen=True)
class Depth:
    """One depth image of the rectified left camera."""

    t: float
    metres: Array  # (height, width) along z, NaN where unknown
    confidence: Array | None  # up to 1, and exactly 0 where depth was filled in
    K: Array
    T_world_rect: Array  # NaN if the run has no pose of this time


class Result:
    """Times are seconds on the events' clock. Poses are those of the left camera's optical frame in the world."""

    def __init__(self, folder: Path) -> None:
        if not (folder / results.SUMMARY).is_file():
            raise ResultsError(f"{folder} holds no {results.SUMMARY}; give the output folder of a finished run")
        self.folder, self.summary = folder, results.read_summary(folder)

    def __repr__(self) -> str:
        return f"<Result: {len(self.t)} poses, {len(self.depth_t)} depth images, {len(self.points)} points>"

    @cached_property
    def trajectory(self) -> Array:
        """TUM rows (n, 8): t, x, y, z, qx, qy, qz, qw."""
        file = trajectory_file(self.folder)
        return results.read_poses(file) if file else np.empty((0, 8))

    @property
    def t(self) -> Array:
        """The time of each pose, (n,)."""
        return self.trajectory[:, 0]

    @cached_property
    def poses(self) -> Array:
        """T_world_left at each of `t`, (n, 4, 4)."""
        return matrices(self.trajectory)

    @cached_property
    def states(self) -> Array:
        """The state of each pose, (n,): "tracking", "holding", or "lost" for a prediction."""
        changes = sorted(self.summary["states"]) or [(-np.inf, "tracking")]
        since, names = map(np.array, zip(*changes))
        return names[(np.searchsorted(since, self.t + 5e-7) - 1).clip(0)]

    @cached_property
    def quality(self) -> Array:
        """A record for each slice: t, state, inlier_share, residual_px, landmarks and position_sigma_m."""
        return results.read_quality(self.folder)

    @cached_property
    def points(self) -> Array:
        """The map, (n, 3)."""
        return results.read_map(self.folder / results.MAP).astype(float)

    @property
    def findings(self) -> list[Finding]:
        """What was wrong with the input."""
        return [Finding(**finding) for finding in self.summary["findings"]]

    @cached_property
    def depth_t(self) -> Array:
        """The time of each depth image."""
        if not (self.folder / results.DEPTH).exists():
            return np.empty(0)
        with open_depth(self.folder / results.DEPTH) as file:
            return file.t

    def poses_at(self, t: Any) -> Array:
        """T_world_left interpolated at a time (4, 4) or at times (n, 4, 4). It is NaN where the run has no pose."""
        times = _seconds(t)
        poses, flat = np.full((times.size, 4, 4), np.nan), times.ravel()
        if len(self.t):
            known = np.isfinite(flat)
            known[known] = covered(self.trajectory, flat[known])
            poses[known] = poses_at(self.trajectory, flat[known])
            span = f"the run spans {self.t[0]:.3f} to {self.t[-1]:.3f} s"
            if flat.size and not (np.abs(flat - self.t.mean()) < self.summary["duration_s"] + 60).any():
                raise ResultsError(f"{span}, far from {flat[0]:g}; give times in seconds on the events' clock")
        return poses.reshape(*times.shape, 4, 4)

    def depth_at(self, t: float) -> Depth:
        """The depth image nearest to a time."""
        if not len(self.depth_t):
            raise ResultsError("this run has no depth images; run it with save_depth")
        if (time := _seconds(t)).ndim:
            raise ResultsError("depth_at takes one time; call it once for each image")
        index = int(np.abs(self.depth_t - time).argmin())
        if not abs(self.depth_t[index] - time) <= NEAR_S:
            raise ResultsError(f"there is no depth image near {time:.3f} s; `depth_t` lists their times")
        with open_depth(self.folder / results.DEPTH) as file:
            sets, stamp = file.images.file, float(file.t[index])
            if "T_world_rect" in sets:
                T_world_rect = sets["T_world_rect"][index]
            else:  # format 1
                T_world_rect = self.poses_at(stamp) @ transform(file.R_rect.T)
            confidence = sets["confidence"][index] if "confidence" in sets else None
            return Depth(stamp, file.images[index], confidence, file.K, T_world_rect)


def load(folder: str | os.PathLike[str]) -> Result:
    """Opens the output folder of `esvo run`, of the nodes, or of `esvo_py.run`."""
    return Result(Path(folder).expanduser())


def _seconds(t: Any) -> Array:
    try:
        return np.asarray(t, float)
    except (ValueError, TypeError):
        raise ResultsError(f"the times are a {type(t).__name__} that holds no numbers; give seconds") from None
