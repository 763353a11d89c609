"""The global point cloud, of bounded size."""

import numpy as np

from esvo_py.data import Array


class Cloud:
    """When it is full, it keeps one point a voxel, and the voxels grow until a quarter of the room is free again."""

    def __init__(self, capacity: int, voxel_m: float) -> None:
        self._points, self._count, self._voxel_m = np.empty((capacity, 3), np.float32), 0, voxel_m

    def add(self, points: Array) -> None:
        """Takes world points of shape (n, 3)."""
        if self._count + len(points) > len(self._points):
            points, self._count = self.including(points, len(self._points) * 3 // 4), 0
        self._points[self._count : self._count + len(points)] = points
        self._count += len(points)

    def including(self, more: Array, most: int | None = None) -> Array:
        """The cloud's points together with `more`, thinned to at most `most`, or to the capacity."""
        points, thinned = np.concatenate([self._points[: self._count], more]), False
        while len(points) > (most or len(self._points)):
            self._voxel_m *= 1.3 if thinned else 1
            voxels = np.floor(points / self._voxel_m).astype(np.int64) @ (1, 2**21, 2**42)
            points, thinned = points[np.sort(np.unique(voxels, return_index=True)[1])], True
        return points
