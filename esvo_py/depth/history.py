"""Recent events with their poses, as rays in the left camera's latest view."""

from collections import deque
from collections.abc import Iterator

import cv2
import numpy as np

from esvo_py.data import FRAME_US, LEFT, RIGHT, Array, Frame, Poses, Slice
from esvo_py.numerics.edges import rotate
from esvo_py.numerics.geometry import inverse, transform
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

# An event's line of sight in the latest view: at disparity d it is at the pixel (u + d * u_step, v + d * v_step).
RAY = np.dtype([(name, "<f4") for name in ("u", "v", "u_step", "v_step", "polarity")])


def at_rest(frame: Frame) -> Poses:
    """Poses that leave a frame's events where they are."""
    return {piece.t_us: (np.eye(4), np.zeros(6)) for piece in frame.slices}


class History:
    """Keeps the slices of the last `longest_us`, and says when the next image is due."""

    def __init__(self, rectified: Rectified, longest_us: int, period_us: int) -> None:
        self._pinhole, self._longest_us, self._period_us = rectified.pinhole, longest_us, period_us
        self._slices: deque[tuple[Slice, Array, Array]] = deque()
        self._image_us = 0

    def add(self, frame: Frame, poses: Poses) -> bool:
        """Returns whether an image is due: every period, from one period after a start or a pause."""
        while self._slices and self._slices[0][0].t_us <= frame.t_us - self._longest_us:
            self._slices.popleft()
        if not self._slices:
            self._image_us = frame.t_us - FRAME_US
        self._slices.extend((piece, *poses[piece.t_us]) for piece in frame.slices if piece.t_us in poses)
        if due := frame.t_us - self._image_us >= self._period_us:
            self._image_us = frame.t_us
        return due

    def pose_at(self, t_us: int) -> Array:
        """T_world_rect, from the nearest slice and its twist."""
        piece, T_world_rect, twist = min(self._slices, key=lambda entry: abs(entry[0].t_us - t_us))
        shift, turn = (twist * (t_us - piece.t_us) * 1e-6).reshape(2, 3)
        return T_world_rect @ transform(cv2.Rodrigues(turn)[0], shift)

    def rays(self, most: int, furthest_m: float) -> Iterator[tuple[Array, Array, Array]]:
        """Slice by slice, newest first: its twist, and its left and right rays.

        It ends after `most` rays, or where the camera was `furthest_m` away.
        """
        T_view_world = inverse(self._slices[-1][1])
        for piece, T_world_rect, twist in reversed(self._slices):
            T_view_rect = T_view_world @ T_world_rect
            if most <= 0 or np.linalg.norm(T_view_rect[:3, 3]) > furthest_m:
                return
            most -= len(piece.left) + len(piece.right)
            left = back_project(piece.left, T_view_rect, twist, LEFT, self._pinhole)
            right = back_project(piece.right, T_view_rect, twist, RIGHT, self._pinhole)
            yield twist, left, right


@kernel
def back_project(events: Array, T_view_rect: Array, twist: Array, side: int, pinhole: Array) -> Array:
    """Each event's RAY, from where its camera was at the event's own time."""
    focal, cx, cy, baseline = pinhole[0], pinhole[1], pinhole[2], pinhole[3]
    rays, offset = np.empty(len(events), RAY), side * baseline
    for k in range(len(events)):
        x, y, t = (events[k, 0] - cx) / focal, (events[k, 1] - cy) / focal, events[k, 2]
        wx, wy, wz = twist[3] * t, twist[4] * t, twist[5] * t
        dx, dy, dz = rotate(T_view_rect, x + wy - wz * y, y + wz * x - wx, 1 + wx * y - wy * x)
        ox, oy, oz = rotate(T_view_rect, offset + twist[0] * t, offset * wz + twist[1] * t, twist[2] * t - offset * wy)
        ox, oy, oz = ox + T_view_rect[0, 3], oy + T_view_rect[1, 3], oz + T_view_rect[2, 3]
        x, y = dx / max(dz, 1e-3), dy / max(dz, 1e-3)
        rays[k].u, rays[k].v, rays[k].polarity = focal * x + cx, focal * y + cy, events[k, 3]
        rays[k].u_step, rays[k].v_step = (ox - oz * x) / baseline, (oy - oz * y) / baseline
    return rays
