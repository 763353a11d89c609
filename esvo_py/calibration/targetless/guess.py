"""A first guess of the rig, and its rough alignment, so that the odometry can start on it."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from scipy.optimize import least_squares

from esvo_py.calibration.targetless import parameters as p
from esvo_py.data import LEFT, RIGHT, Array, Chunk, Frame
from esvo_py.errors import CalibrationError
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces

SNAPSHOT_US = 250_000
HALF_PATCH_PX, CORNERS = 10, 40  # a corner's match is unique in both directions, which an edge's is not
REACH = 0.25, 0.12  # of the search, as shares of the width and the height
LEAST_SCORE, LEAST_MARGIN = 0.6, 0.1  # ZNCC, and its lead over the best place elsewhere
FEWEST_MATCHES, MATCH_SIGMA_PX = 40, 1.0
FAR_PERCENTILE, FAR_DISPARITY_PX = 10, 3.0  # the far part of the scene must have at least this disparity


def data_sheet_rig(size: tuple[int, int], focal_px: float, lens: str, baseline_m: float) -> Rig:
    """Two ideal cameras side by side."""
    K = np.array([[focal_px, 0, (size[0] - 1) / 2], [0, focal_px, (size[1] - 1) / 2], [0, 0, 1]])
    camera = Camera(size, K, lens, np.zeros(4))
    if not baseline_m > 0:
        raise CalibrationError(f"the baseline is {baseline_m:g} m; expected the distance between the lenses")
    return Rig(camera, camera, transform(np.eye(3), np.array([-baseline_m, 0, 0])))


def snapshots(rig: Rig, chunks: Iterable[Chunk]) -> Iterator[Frame]:
    """A rectified pair of time surfaces every SNAPSHOT_US, while something moves."""
    surfaces = TimeSurfaces(rig, Settings())
    for chunk in chunks:
        surfaces.add(LEFT, chunk.left)
        surfaces.add(RIGHT, chunk.right)
        for piece, frame in surfaces.advance(chunk.until_us):
            if frame and frame.t_us % SNAPSHOT_US == 0 and piece.has_edges:
                yield frame


def rough_alignment(rig: Rig, frames: Iterable[Frame]) -> Array:
    """The changes to the right camera that put matching corners on the same rows and in front of the rig.

    A pair alone cannot show the yaw between the cameras; any value with positive disparities will do for a start.
    """
    matches = np.reshape([match for frame in frames for match in _matches(frame)], (-1, 4))
    if len(matches) < FEWEST_MATCHES:
        raise CalibrationError(
            f"only {len(matches)} corners match between the cameras: the rig must move before a textured scene, "
            "and both cameras must face the same way, upright and not mirrored, with the same lens"
        )
    rectified, focal = rig.rectified, rig.rectified.K[0, 0]
    (x, y), (du, dv) = ((matches[:, :2] - rectified.K[:2, 2]) / focal).T, matches[:, 2:].T
    by_pitch_roll_zoom = focal * np.array([[-x * y, -y, x], [-1 - y * y, x, y]]).transpose(0, 2, 1)
    pitch, roll, zoom = fit = least_squares(
        lambda terms: by_pitch_roll_zoom[1] @ terms - dv,
        (-np.median(dv) / focal, 0, 0),
        loss="cauchy",
        f_scale=MATCH_SIGMA_PX,
    ).x
    on_row = np.abs(by_pitch_roll_zoom[1] @ fit - dv) < 2 * MATCH_SIGMA_PX
    disparity = (by_pitch_roll_zoom[0] @ fit - du)[on_row]
    yaw = max(FAR_DISPARITY_PX - np.percentile(disparity, FAR_PERCENTILE), 0) / focal if on_row.any() else 0

    change = np.zeros(p.SIZE)
    change[p.STEREO[3:]] = turn = rectified.R_rect[RIGHT].T @ (pitch, yaw, roll)
    change[p.STEREO[:3]] = np.cross(turn, rig.T_right_left[:3, 3])  # the right camera turns where it stands
    change[p.LENS[RIGHT, :2]] = zoom * focal
    return change


def _matches(frame: Frame) -> Iterator[tuple[int, int, int, int]]:
    """A left corner's u and v, and how far from there the right camera sees it."""
    left, right = (cv2.GaussianBlur(side.astype(np.float32), (0, 0), 1) for side in (frame.left, frame.right))
    half, (height, width) = HALF_PATCH_PX, left.shape
    reach_u, reach_v = half + int(REACH[0] * width), half + int(REACH[1] * height)
    corners = cv2.goodFeaturesToTrack(left[half:-half, half:-half], CORNERS, 0.05, 2 * half, blockSize=half)
    for u, v in () if corners is None else (corners.reshape(-1, 2).astype(int) + half).tolist():
        first_u, first_v = max(u - reach_u, 0), max(v - reach_v, 0)
        patch = left[v - half : v + half + 1, u - half : u + half + 1]
        scores = cv2.matchTemplate(right[first_v : v + reach_v, first_u : u + reach_u], patch, cv2.TM_CCOEFF_NORMED)
        _, best, _, at = cv2.minMaxLoc(scores)
        cv2.circle(scores, at, half // 2, 0.0, cv2.FILLED)
        if best > max(LEAST_SCORE, scores.max() + LEAST_MARGIN):
            yield u, v, first_u + at[0] + half - u, first_v + at[1] + half - v
