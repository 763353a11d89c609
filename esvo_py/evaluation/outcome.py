"""What a run left in its folder, made ready to show."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import ResultsError
from esvo_py.evaluation.trajectory import (
    MIN_POSES,
    Comparison,
    TrajectoryScore,
    compare,
    covered,
    poses_at,
    score_trajectory,
    usable,
)
from esvo_py.io import results
from esvo_py.numerics.geometry import apply

MAX_PATH_POINTS, MAX_MAP_POINTS = 2000, 60_000
# Colours for OpenCV are blue, green, red.
DARK, ON, OFF = (32, 24, 20), (90, 190, 255), (255, 170, 70)


class Moment(NamedTuple):
    """What the cameras saw at one time."""

    t: float
    surfaces: list[Array]  # the left one and, from format 2 on, the right one
    depth: Array


@dataclass(frozen=True)
class Outcome:
    """Paths (n, 3) and points are thinned, aligned with the truth if there is one, and turned so that z is up."""

    summary: dict[str, Any]
    moments: list[Moment]
    quality: Array  # the records of quality.csv
    rows: Array
    comparison: Comparison | None
    score: TrajectoryScore | None
    axes: list[str]  # which of the world's axes are shown as x, y and z, such as "-y"
    path: Array
    true_path: Array
    points: Array
    normals: Array  # one for each point of an occupancy map; otherwise none
    places: Array  # (n, 3): the nodes of the pose graph
    loops: Array  # (n, 2, 3): the camera, and the place that it recognised


def load_outcome(source: Path, truth: Array | None, alignment: str = "se3") -> Outcome:
    """From an output folder, whichever of its files exist, or from one TUM file."""
    trajectory = trajectory_file(source)
    rows = results.read_poses(trajectory) if trajectory else np.empty((0, 8))
    cloud = results.read_map(ply, normals=True) if (ply := source / results.MAP).exists() else np.empty((0, 3))
    cloud = thinned(cloud[np.isfinite(cloud).all(1)], MAX_MAP_POINTS)
    points, normals = cloud[:, :3], cloud[:, 3:].reshape(-1, 3)
    summary, moments = {}, []
    try:
        if (source / results.SUMMARY).exists():
            summary = results.read_summary(source)
        if (source / results.MOMENTS).exists():
            with np.load(source / results.MOMENTS) as file:
                cameras = [file[name] for name in ("surface", "right_surface") if name in file]
                moments = [
                    Moment(t, surfaces, depth) for t, depth, *surfaces in zip(file["t"], file["depth"], *cameras)
                ]
    except (ValueError, TypeError, KeyError, EOFError, MemoryError, BadZipFile) as error:
        raise ResultsError(f"{results.MOMENTS} in {source} is damaged ({error}); remove it") from None

    try:
        slam = summary.get("slam", {})
        places = np.array(slam.get("place_positions", []), float).reshape(-1, 3)
        loops = np.array(slam.get("loop_lines", []), float).reshape(-1, 2, 3)
    except (ValueError, TypeError, AttributeError):
        raise ResultsError(f"{source / results.SUMMARY} is not as esvo writes it; move it away") from None

    comparison, score, true_path = None, None, np.empty((0, 3))
    poses = poses_at(rows, thinned(rows[:, 0], MAX_PATH_POINTS)) if len(rows) else np.empty((0, 4, 4))
    if truth is not None and covered(truth := usable(truth), rows[:, 0]).sum() >= MIN_POSES:
        comparison, score = compare(rows, truth, alignment), score_trajectory(rows, truth, alignment)
        poses = comparison.T_truth_world @ poses
        points, places, loops = (apply(comparison.T_truth_world, part) for part in (points, places, loops))
        normals = normals @ comparison.T_truth_world[:3, :3].T
        true_path = thinned(comparison.truth[:, :3, 3], MAX_PATH_POINTS)
    R = _upright(-poses[:, :3, 1].sum(0) if len(poses) else np.array([0, -1, 0]))
    shown = (part @ R.T for part in (poses[:, :3, 3], true_path, points, normals, places, loops))
    axes = ["-" * bool(row.sum() < 0) + "xyz"[np.abs(row).argmax()] for row in R]
    return Outcome(summary, moments, results.read_quality(source), rows, comparison, score, axes, *shown)


def trajectory_file(source: Path) -> Path | None:
    """The TUM file that is, or is in, `source`. A run that never started has an empty one, which does not count."""
    if not source.is_dir():
        return source
    path = source / results.TRAJECTORY
    return path if path.exists() and path.stat().st_size else None


def thinned(values: Array, most: int) -> Array:
    """At most so many rows, evenly spread, with the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]


def _upright(up: Array) -> Array:
    """The swap of axes that brings the one nearest to `up` to z. Worlds differ: some have z up, some y down."""
    axis = int(np.abs(up).argmax())
    z, x = np.copysign(np.eye(3)[axis], up[axis]), np.eye(3)[int(axis == 0)]
    return np.array([x, np.cross(z, x), z])


def colours(shares: Array) -> Array:
    """Values from 0 to 1 as blue through green to red, with one more axis for the colour."""
    table = cv2.applyColorMap(np.linspace(24, 240, 256).astype(np.uint8), cv2.COLORMAP_TURBO).reshape(-1, 3)
    return table[(255 * shares.clip(0, 1)).astype(int)]


def surface_image(surface: Array) -> Array:
    """A time surface in colour: ON events orange, OFF events blue."""
    levels = np.arange(256).astype(np.int8)[:, None] / 127
    strength = np.abs(levels).clip(max=1)
    table = strength * np.where(levels > 0, ON, OFF) + (1 - strength) * DARK
    return table.astype(np.uint8).take(surface, axis=0)


def depth_range(images: list[Array]) -> tuple[float, float]:
    """The near and the far end of one colour scale for all these depth images, in metres."""
    known = np.concatenate([np.empty(0), *(image[image > 0] for image in images)])
    near, far = np.percentile(known, (2, 98)) if len(known) else (1.0, 10.0)
    return float(near), float(max(far, 1.1 * near))


def depth_image(depth: Array, near: float, far: float) -> Array:
    """Depth in colour on a logarithmic scale: red is near, blue is far."""
    known = depth > 0
    image = np.full((*depth.shape, 3), DARK, np.uint8)
    image[known] = colours(np.log(far / depth[known]) / np.log(far / near))
    return image
