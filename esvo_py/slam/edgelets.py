"""Edgelets: short pieces of edge in space, which is what a place is recognised by.

An array of edgelets has shape (n, 3, 3), float32. Each holds three vectors: its position; its unit tangent, which has
the bright side on its left as the camera sees it; and one sigma of its depth, along the ray that measured it.
None of them depends on the speed or the direction of the motion that made the events.
"""

import numpy as np

from esvo_py.data import Array

POSITION, TANGENT, DEPTH_SIGMA = 0, 1, 2
DIRECTIONS = 6  # classes of tangent: along or against each axis
DISPARITY_SIGMA_PX = 0.1  # the error of the calibration, which a landmark's own variance leaves out
KEY_STRIDES = 1, 2**19, 2**38  # of a voxel's key along x, y and z
NONE = np.empty((0, 3, 3), np.float32)


def from_edges(edges: Array, focal_times_baseline: float) -> Array:
    """The edgelets of EDGE records, in the same frame."""
    x, y, rho, nx, ny, slope = (edges[name] for name in ("x", "y", "rho", "nx", "ny", "slope"))
    rays = np.column_stack([x, y, np.ones_like(x)])
    tangents = np.column_stack([-ny, nx, np.zeros_like(x)]) - rays * (slope / rho)[:, None]
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    depth_sigma = np.sqrt(edges["rho_variance"] + (DISPARITY_SIGMA_PX / focal_times_baseline) ** 2) / rho**2
    return np.stack([rays / rho[:, None], tangents, rays * depth_sigma[:, None]], axis=1).astype(np.float32)


def transformed(T: Array, edgelets: Array) -> Array:
    """The edgelets in another frame."""
    result = (edgelets.reshape(-1, 3) @ T[:3, :3].T.astype(np.float32)).reshape(-1, 3, 3)
    result[:, POSITION] += T[:3, 3].astype(np.float32)
    return result


def direction_classes(tangents: Array) -> Array:
    """For tangents of shape (..., 3), the nearest of the six axis directions."""
    return np.concatenate([tangents, -tangents], axis=-1).argmax(-1)


def voxel_keys(points: Array, voxel_m: float) -> Array:
    """One integer for each point, the same for points in one voxel."""
    return np.floor(points / voxel_m).astype(np.int64) @ KEY_STRIDES


def thinned(edgelets: Array, voxel_m: float, most: int) -> Array:
    """The most certain edgelet of each direction in each voxel; of those, at most `most`, evenly spread."""
    keys = voxel_keys(edgelets[:, POSITION], voxel_m) * DIRECTIONS + direction_classes(edgelets[:, TANGENT])
    by_certainty = np.argsort(np.square(edgelets[:, DEPTH_SIGMA]).sum(1), kind="stable")
    kept = by_certainty[np.unique(keys[by_certainty], return_index=True)[1]]
    return edgelets.take(evenly(kept, most), axis=0)


def evenly(items: Array, most: int) -> Array:
    """At most `most` of the items, at equal steps."""
    return items if len(items) <= most else items[np.arange(most) * len(items) // most]
