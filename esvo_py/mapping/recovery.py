"""Finds the camera in its old map after tracking was lost."""

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse, moved
from esvo_py.numerics.jit import kernel

SEARCH = 0.4  # how far the image may have shifted, in focal lengths
BINS, GUESSES = 40, 4  # a side of the votes' histogram, whose bins are within the first gate; and the peaks tried
MOST_FRESH, MOST_OLD = 400, 2000  # edges; every pair of them is compared
GATES_PX = (12, 9, 7, 5, 4, 3, 3, 2, 2, 1.5, 1.5, 1.0)  # of the iterations, from coarse to fine
LEAST_SHARE = 0.13  # of the fresh edges, that must land on old ones; wrong poses reach about half of that
OVER_RIVALS = 1.5  # times the share of any other pose, so that a repeating texture gives none
SAME_POSE = 0.02  # in focal lengths: poses that put the edges nearer than this are one answer


def relocate(old: Array, fresh: Array, pinhole: Array) -> Array | None:
    """The camera's pose in the frame of the `old` edges, given the `fresh` ones that it sees now; None if none fits.

    Alike edges vote for a turn of the camera, and the best few turns are refined by iterative closest point (ICP).
    """
    if min(len(old), len(fresh)) < 50:
        return None
    old, fresh = old[:: len(old) // MOST_OLD + 1].copy(), fresh[:: len(fresh) // MOST_FRESH + 1].copy()
    alike = e.normals(fresh) @ e.normals(old).T > 0.95
    alike &= np.abs(np.log(fresh["rho"][:, None] / old["rho"])) < 0.2
    i, j = np.nonzero(alike)
    turns = np.arctan(e.rays(old)[j]) - np.arctan(e.rays(fresh)[i])
    counts = np.histogram2d(turns[:, 0], turns[:, 1], BINS, [(-SEARCH, SEARCH)] * 2)[0]
    votes = cv2.GaussianBlur(counts, (0, 0), 0.7) - cv2.GaussianBlur(counts, (0, 0), 4)
    peaks = np.argsort(-(votes * (votes == cv2.dilate(votes, np.ones((3, 3))))), axis=None)[:GUESSES]
    guesses = [(0, 0), *((np.column_stack(divmod(peaks, BINS)) + 0.5) * 2 * SEARCH / BINS - SEARCH)]

    starts = [moved(np.eye(4), np.array([0, 0, 0, -pitch, yaw, 0.0])) for yaw, pitch in guesses]
    (share, T_old_fresh), *others = sorted((_refine(old, fresh, T, pinhole) for T in starts), key=lambda r: -r[0])
    rivals = [other for other, T in others if _apart(fresh, inverse(T_old_fresh) @ T) > SAME_POSE]
    return T_old_fresh if share > max(LEAST_SHARE, OVER_RIVALS * max(rivals, default=0)) else None


def _apart(edges: Array, T: Array) -> float:
    """How far a small change of pose moves the median edge in the image. A turn and a shift can cancel."""
    rays = np.column_stack([e.rays(edges), np.ones(len(edges))])
    points = rays @ T[:3, :3].T + np.outer(edges["rho"], T[:3, 3])
    return float(np.median(np.linalg.norm(points / points[:, 2:] - rays, axis=1)))


def _refine(old: Array, fresh: Array, T_old_fresh: Array, pinhole: Array) -> tuple[float, Array]:
    still, aligned = np.zeros(6), np.zeros(e.MISALIGNMENT_TERMS)
    targets = e.project(fresh, np.eye(4), still, 0, pinhole, aligned)
    for gate_px in GATES_PX:
        seen = e.project(old, inverse(T_old_fresh), still, 0, pinhole, aligned)
        rows = _closest(seen, targets, float(gate_px), pinhole)
        J, distances = rows[:, :6], rows[:, 6]
        weighted = J.T / (1 + (2 * distances / gate_px) ** 2)
        T_old_fresh = moved(T_old_fresh, np.linalg.solve(weighted @ J + np.eye(6), weighted @ distances))
    return len(rows) / len(fresh), T_old_fresh


@kernel
def _closest(seen: Array, targets: Array, gate_px: float, pinhole: Array) -> Array:
    """For each target with an alike edge within the gate: six derivatives, and the distance along the normal."""
    focal = pinhole[0]
    rows, n = np.empty((len(targets), 7)), 0
    for k in range(len(targets)):
        least = np.inf
        for i in range(len(seen)):
            du, dv = targets[k].u - seen[i].u, targets[k].v - seen[i].v
            if du * du + dv * dv >= min(least, (gate_px + e.HALF_LENGTH_PX) ** 2):
                continue
            nx, ny, rho = seen[i].nx, seen[i].ny, np.float64(seen[i].rho)
            parallel = nx * targets[k].nx + ny * targets[k].ny > 0.85
            as_far = abs(rho - targets[k].rho) < 0.1 * rho + 0.7 / (focal * pinhole[3])
            if parallel and as_far and abs(nx * du + ny * dv) < gate_px:
                least = du * du + dv * dv
                x, y = (seen[i].u - pinhole[1]) / focal, (seen[i].v - pinhole[2]) / focal
                by_pose = e.pose_jacobian(x, y, rho, nx, ny, 0.0)
                for j in range(6):
                    rows[n, j] = focal * by_pose[j]
                rows[n, 6] = nx * du + ny * dv
        n += least < np.inf
    return rows[:n]
