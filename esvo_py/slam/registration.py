"""Aligns two sets of edgelets: a Hough transform proposes poses, and iterative closest points refines them.

Lengths are given as shares of `depth_m`, the typical distance of the scene, so a desk and a street are treated alike.
"""

from dataclasses import dataclass

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.edges import rotate
from esvo_py.numerics.geometry import moved, rotation, transform
from esvo_py.numerics.jit import inline, kernel
from esvo_py.slam import edgelets as el
from esvo_py.slam.edgelets import DEPTH_SIGMA, POSITION, TANGENT

Vector = tuple[float, float, float]

ALIKE_COSINE = 0.8  # tangents within 37 degrees may be the same edge; their slope in depth is poorly known
HOUGH_BIN = 0.05  # of the depth
HOUGH_BINS = 24  # along each axis
REACH = HOUGH_BIN * HOUGH_BINS / 2  # of the depth: how far the search goes each way
HOUGH_PEAKS = 3
HOUGH_YAWS = np.radians([0, -4, 4, -8, 8])  # a step moves an edgelet at the typical depth by about a bin
HOUGH_EDGELETS = 120, 1000  # most of the query and of the target that vote
ACROSS_SIGMA = 0.004  # of the depth: about a pixel, which includes the odometry's error within a set
ALONG_SIGMA = 0.03  # of the depth: two samples of one edge lie up to a voxel apart along it
PAIRING_REACH = 0.09  # of the depth: edgelets further apart are never paired
INLIER_CHI2 = 9.0  # three sigmas
FINE = (1.5, 1.0, 1.0)  # times ACROSS_SIGMA, in each iteration
COARSE_TO_FINE = (10.0, 6.0, 4.0, 2.5, *FINE)


@dataclass(frozen=True)
class Fit:
    """How a query lies on a target."""

    T_target_query: Array
    inliers: Array  # for each edgelet of the query, whether it lies on one of the target
    information: Array  # (6, 6) of a step (translation, rotation) in the query's frame, were all errors independent


def propose(query: Array, target: Array, T_guess: Array, bin_m: float, yaws: Array) -> list[tuple[float, Array]]:
    """The best few distinct poses T_target_query near a guess, each with the share of the query that voted for it.

    The target's z axis is vertical: only the heading and the position are searched.
    """
    query = el.transformed(T_guess, el.thinned(query, 2 * bin_m, HOUGH_EDGELETS[0]))
    target, centre = el.thinned(target, bin_m, HOUGH_EDGELETS[1]), query[:, POSITION].mean(0)
    turns = [transform(R, centre - R @ centre) for R in (rotation(np.array([0, 0, yaw])) for yaw in yaws)]
    votes = np.stack([_vote(el.transformed(T, query), target, bin_m) for T in turns])
    proposals = []
    for _ in range(HOUGH_PEAKS):
        yaw, *cell = np.unravel_index(votes.argmax(), votes.shape)
        shift = (np.array(cell) - HOUGH_BINS / 2) * bin_m
        proposals.append((votes.max() / len(query), transform(np.eye(3), shift) @ turns[yaw] @ T_guess))
        votes[(slice(None), *(slice(max(i - 2, 0), i + 3) for i in cell))] = 0
    return proposals


def refine(query: Array, target: Array, T_target_query: Array, depth_m: float, schedule: tuple = COARSE_TO_FINE) -> Fit:
    """Gauss-Newton on the distances between alike edgelets, each weighed by both edgelets' uncertainty."""
    target = el.transformed(np.linalg.inv(T_target_query), target)
    reach_m, T = PAIRING_REACH * depth_m, np.eye(4)
    target = _around(query, target, 2 * reach_m)
    keys = el.voxel_keys(target[:, POSITION], reach_m)
    target, keys = target[np.argsort(keys, kind="stable")], np.sort(keys)
    damping = np.diag(np.repeat([depth_m**-2, 1.0], 3)) / HOUGH_BIN**2  # what the edges leave free stays at the guess
    for widening in schedule:
        placed = el.transformed(T, query)
        pairs = _pair(placed, el.voxel_keys(placed[:, POSITION], reach_m), target, keys, reach_m)
        sigmas = widening * ACROSS_SIGMA * depth_m, max(ALONG_SIGMA, widening * ACROSS_SIGMA) * depth_m
        H, b, inliers = _normal_equations(placed, target, pairs, *sigmas)
        T = moved(np.eye(4), np.linalg.solve(H + damping, b)) @ T
    return Fit(T_target_query @ T, inliers, H + damping)


def warm_up() -> None:
    """Compiles the kernels, or loads them."""
    edgelets = np.ones((1, 3, 3), np.float32)
    propose(edgelets, edgelets, np.eye(4), 1.0, HOUGH_YAWS[:1])
    refine(edgelets, edgelets, np.eye(4), 1.0, FINE)


def _around(query: Array, target: Array, margin_m: float) -> Array:
    """The part of the target that is in the query's bounding box, or within a margin of it."""
    low, high = query[:, POSITION].min(0, initial=np.inf), query[:, POSITION].max(0, initial=-np.inf)
    return target[((target[:, POSITION] > low - margin_m) & (target[:, POSITION] < high + margin_m)).all(1)]


@kernel
def _vote(query: Array, target: Array, bin_m: float) -> Array:
    """For each shift of the query, how many of its edgelets come within a bin of an alike one of the target."""
    n, per_m = HOUGH_BINS, np.float32(1 / bin_m)
    votes, last_voter = np.zeros(n**3, np.int16), np.full(n**3, -1, np.int16)
    cells, middle = np.empty(len(target), np.int32), np.float32(n / 2)
    for i in range(len(query)):
        found = 0
        for j in range(len(target)):  # without a branch, which could not be predicted
            x = (target[j, POSITION, 0] - query[i, POSITION, 0]) * per_m + middle
            y = (target[j, POSITION, 1] - query[i, POSITION, 1]) * per_m + middle
            z = (target[j, POSITION, 2] - query[i, POSITION, 2]) * per_m + middle
            cells[found] = (int(x) * n + int(y)) * n + int(z)
            found += (min(x, y, z) >= 0) & (max(x, y, z) < n - 1) & _alike(query, i, target, j)
        for k in range(found):
            for corner in range(8):
                cell = np.uint32(cells[k] + (corner >> 2) * n * n + (corner >> 1 & 1) * n + (corner & 1))
                votes[cell] += last_voter[cell] != i
                last_voter[cell] = i
    return votes.reshape(n, n, n)


@kernel
def _pair(query: Array, query_keys: Array, target: Array, keys: Array, reach_m: float) -> Array:
    """For each edgelet of the query, the nearest alike one of the target, or -1. The target is sorted by voxel."""
    pairs = np.full(len(query), -1)
    for i in range(len(query)):
        least = reach_m**2
        for row in range(9):  # three voxels along x have consecutive keys
            middle = query_keys[i] + (row % 3 - 1) * el.KEY_STRIDES[1] + (row // 3 - 1) * el.KEY_STRIDES[2]
            j, end = 0, len(keys)
            while j < end:
                half = (j + end) // 2
                j, end = (half + 1, end) if keys[half] < middle - 1 else (j, half)
            while j < len(keys) and keys[j] <= middle + 1:
                squared = 0.0
                for k in range(3):
                    squared += (target[j, POSITION, k] - query[i, POSITION, k]) ** 2
                if squared < least and _alike(query, i, target, j):
                    pairs[i], least = j, squared
                j += 1
    return pairs


@kernel
def _normal_equations(
    query: Array, target: Array, pairs: Array, across_m: float, along_m: float
) -> tuple[Array, Array, Array]:
    """H and b for a step (translation, rotation) of the query about the origin, and which pairs are inliers."""
    sums, inliers = np.zeros((7, 7)), np.zeros(len(query), np.bool_)
    W, J, WJ = np.empty((3, 3)), np.zeros((3, 7)), np.empty((3, 7))  # J's last column is the residual
    J[0, 0] = J[1, 1] = J[2, 2] = 1
    for i, j in enumerate(pairs):
        if j < 0:
            continue
        # W is the inverse of the pair's covariance: a sphere, stretched along the edge and along both rays.
        for k in range(9):
            W[k // 3, k % 3] = (k % 4 == 0) / across_m**2
        _stretch(W, _vector(target, j, TANGENT), along_m)
        _stretch(W, _vector(target, j, DEPTH_SIGMA), 1.0)
        _stretch(W, _vector(query, i, DEPTH_SIGMA), 1.0)
        x, y, z = _vector(query, i, POSITION)
        J[1, 3], J[2, 3], J[0, 4], J[2, 4], J[0, 5], J[1, 5] = -z, y, z, -x, -y, x
        for k in range(3):
            J[k, 6] = target[j, POSITION, k] - query[i, POSITION, k]
        for k in range(3):
            for m in range(7):
                WJ[k, m] = W[k, 0] * J[0, m] + W[k, 1] * J[1, m] + W[k, 2] * J[2, m]
        chi2 = J[0, 6] * WJ[0, 6] + J[1, 6] * WJ[1, 6] + J[2, 6] * WJ[2, 6]
        inliers[i], weight = chi2 < INLIER_CHI2, 1 / (1 + chi2 / INLIER_CHI2) ** 2  # Geman-McClure
        for k in range(6):
            for m in range(7):
                sums[k, m] += weight * (J[0, k] * WJ[0, m] + J[1, k] * WJ[1, m] + J[2, k] * WJ[2, m])
    return sums[:6, :6], sums[:6, 6], inliers


@kernel
def _stretch(W: Array, v: Vector, scale: float) -> None:
    """Adds the outer product of `scale * v` to the covariance whose inverse is W (Sherman-Morrison)."""
    u = rotate(W, v[0], v[1], v[2])
    gain = 1 / (1 / scale**2 + u[0] * v[0] + u[1] * v[1] + u[2] * v[2])
    for k in range(3):
        for m in range(3):
            W[k, m] -= gain * u[k] * u[m]


@inline
def _vector(edgelets: Array, i: int, which: int) -> Vector:
    return edgelets[i, which, 0], edgelets[i, which, 1], edgelets[i, which, 2]


@inline
def _alike(query: Array, i: int, target: Array, j: int) -> bool:
    a, b = _vector(query, i, TANGENT), _vector(target, j, TANGENT)
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] > ALIKE_COSINE
