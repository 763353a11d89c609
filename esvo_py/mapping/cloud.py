"""The global point cloud, of bounded size."""

import numpy as np

from esvo_py.data import Array

VOXEL_GROWTH = 1.3  # per round of thinning; small, so that little more is lost than must be


class Cloud:
    """When it is full, it keeps one point a voxel, and the voxels grow until a quarter of the room is free again.

    Points are double precision, so that a world with a distant origin, such as UTM, loses nothing.
    """

    def __init__(self, capacity: int, voxel_m: float) -> None:
        self._points, self._count, self._voxel_m = np.empty((capacity, 3)), 0, voxel_m

    def add(self, points: Array) -> None:
        """Takes world points of shape (n, 3)."""
        if self._count + len(points) > len(self._points):
            points, self._voxel_m = self._thinned(points, len(self._points) * 3 // 4)
            self._count = 0
        self._points[self._count : self._count + len(points)] = points
        self._count += len(points)

    def including(self, more: Array) -> Array:
        """The cloud's points together with `more`, thinned to the capacity. The cloud itself does not change."""
        return self._thinned(more, len(self._points))[0]

    def _thinned(self, more: Array, most: int) -> tuple[Array, float]:
        """At most `most` points, and the voxel size that it took."""
        points, voxel_m, growth = np.concatenate([self._points[: self._count], more]), self._voxel_m, 1.0
        while len(points) > most:
            voxel_m, growth = voxel_m * growth, VOXEL_GROWTH
            voxels = np.floor(points / voxel_m).astype(np.int64) @ (1, 2**21, 2**42)
            points = points[np.sort(np.unique(voxels, return_index=True)[1])]
        return points, voxel_m
