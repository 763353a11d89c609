"""Hindsight for the finished trajectory: each keyframe's pose as later measurements have revised it.

A live pose is the best that was known at its time. Bundle adjustment goes on improving the keyframes in its window,
most of all after a start, across a blind stretch, and while the IMU finds the scale. A keyframe that has left the
window follows the neighbours that it had then, as in the backward pass of a Rauch-Tung-Striebel smoother.
"""

import math

import numpy as np

from esvo_py.data import SLICE_US, Array, Keyframe
from esvo_py.numerics.geometry import inverse, moved, rotation_vector


class Smoother:
    """Keeps a few poses for each keyframe."""

    def __init__(self) -> None:
        self._window: dict[int, Array] = {}  # by time: T_world_rect as last revised
        self._departed: list[tuple[int, dict[int, Array]]] = []  # a keyframe's time, and it and its neighbours then
        self._T_odom_rect: dict[int, Array] = {}
        self._changes: list[tuple[int, Array]] = []  # T_world_odom of the live poses after each time

    def add(self, keyframe: Keyframe) -> None:
        """Takes the mapper's next keyframe."""
        revision = keyframe.revision
        if revision is None:
            return
        window = dict(zip(revision.t_us.tolist(), revision.T_world_rect))
        for t_us in [t_us for t_us in self._window if t_us not in window]:
            times = list(self._window)
            k = times.index(t_us)
            self._departed.append((t_us, {t: self._window[t] for t in times[max(k - 1, 0) : k + 2]}))
            del self._window[t_us]
        self._window, self._T_odom_rect[keyframe.t_us] = window, revision.T_odom_rect
        self._changes += zip(revision.changed_us.tolist(), revision.T_world_odom)

    def corrections(self) -> tuple[Array, Array]:
        """Times, and at each the transform (n, 4, 4) from the live world to the revised one. Interpolate between.

        The live poses step whenever T_world_odom changes, so there is a time on either side of each change.
        """
        times, T_world_rect, T_odom_rect = self.poses()
        if not len(times):
            return times, T_world_rect
        revised = T_world_rect @ np.linalg.inv(T_odom_rect)
        changed_us, live = (np.array(column) for column in zip(*self._changes))
        knots = np.unique(np.concatenate([times, changed_us, changed_us + SLICE_US]))
        places = np.interp(knots, times, np.arange(len(times)))
        between = [_between(revised[int(k)], revised[math.ceil(k)], k % 1) for k in places]
        return knots, between @ np.linalg.inv(live[np.maximum(changed_us.searchsorted(knots) - 1, 0)])

    def poses(self) -> tuple[Array, Array, Array]:
        """The keyframes' times, their revised T_world_rect, and the tracker's T_odom_rect."""
        final = dict(self._window)
        for t_us, then in reversed(self._departed):
            others = [t for t in then if t != t_us]
            followed = [final[t] @ inverse(then[t]) @ then[t_us] for t in others] or [then[t_us]]
            share = (t_us - others[0]) / (others[1] - others[0]) if len(others) == 2 else 0
            final[t_us] = _between(followed[0], followed[-1], share)
        times = sorted(t for t in final if t in self._T_odom_rect)
        T_world_rect, T_odom_rect = (
            np.reshape([poses[t] for t in times], (-1, 4, 4)) for poses in (final, self._T_odom_rect)
        )
        return np.array(times, np.int64), T_world_rect, T_odom_rect


def _between(T_from: Array, T_to: Array, share: float) -> Array:
    step = inverse(T_from) @ T_to
    return moved(T_from, share * np.concatenate([step[:3, 3], rotation_vector(step[:3, :3])]))
