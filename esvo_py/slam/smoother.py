"""Hindsight for the finished trajectory: each keyframe's pose as later measurements have revised it.

A live pose is the best that was known at its time. Bundle adjustment goes on improving the keyframes in its window,
most of all after a start, across a blind stretch, and while the IMU finds the scale. A keyframe that has left the
window follows the neighbours that it had then, as in the backward pass of a Rauch-Tung-Striebel smoother.
"""

import math
from typing import NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, Keyframe
from esvo_py.numerics.geometry import inverse, moved, rotation_vector

MOST_KEYFRAMES = 40_000  # about two hours and 50 MB; the poses of a longer run stay as they were given live


class Hindsight(NamedTuple):
    """Transforms (4, 4) into the revised world, in which the first keyframe stays where it was."""

    keyframes: dict[int, Array]  # by time: for each keyframe as the mapper handed it out
    t_us: Array
    T_revised_live: Array  # (n, 4, 4) for the live poses at `t_us`; interpolate between


class Smoother:
    """Keeps a few poses for each keyframe."""

    def __init__(self) -> None:
        self._window: dict[int, Array] = {}  # by time: T_world_rect as last revised
        self._departed: list[tuple[int, list[int], Array]] = []  # a time, its neighbours', and T_neighbour_rect
        self._first_poses: dict[int, Array] = {}  # by time: T_world_rect and T_odom_rect, as handed out
        self._changes: list[tuple[int, Array]] = []  # T_world_odom of the live poses after each time
        self._given_up = False

    def add(self, keyframe: Keyframe) -> None:
        """Takes the mapper's next keyframe."""
        revision = keyframe.revision
        self._given_up |= keyframe.t_us <= max(self._window, default=-math.inf) or len(self._departed) > MOST_KEYFRAMES
        if revision is None or self._given_up:
            return
        window = dict(zip(revision.t_us.tolist(), revision.T_world_rect))
        for t_us in [t_us for t_us in self._window if t_us not in window]:
            times, T_world_rect = list(self._window), self._window.pop(t_us)
            k = times.index(t_us)
            others = times[max(k - 1, 0) : k] + times[k + 1 : k + 2]
            relative = [inverse(self._window[t]) @ T_world_rect for t in others] or [T_world_rect]
            self._departed.append((t_us, others, np.array(relative)))
        self._window, self._first_poses[keyframe.t_us] = window, np.array([keyframe.T_world_rect, revision.T_odom_rect])
        self._changes += zip(revision.changed_us.tolist(), revision.T_world_odom.copy())

    def hindsight(self) -> Hindsight | None:
        """None if nothing was revised, if the run is too long, or if its time has jumped back."""
        times = list(self._first_poses)
        if not times or self._given_up:
            return None
        final = self._final_poses()
        revised = np.array([final[t_us] for t_us in times])
        handed_out, in_odom = np.array(list(self._first_poses.values())).swapaxes(0, 1)
        revised[:, :3, 3] -= (revised[0] - handed_out[0])[:3, 3]

        # The live poses step whenever T_world_odom changes, so there is a knot on either side of each change.
        changed_us, T_live_odom = (np.array(column) for column in zip(*self._changes))
        knots, T_revised_odom = (
            np.unique([*times, *changed_us, *changed_us + SLICE_US]),
            revised @ np.linalg.inv(in_odom),
        )
        places = np.interp(knots, times, np.arange(len(times)))
        between = [_between(T_revised_odom[int(k)], T_revised_odom[math.ceil(k)], k % 1) for k in places]
        T_odom_live = np.linalg.inv(T_live_odom[np.maximum(changed_us.searchsorted(knots) - 1, 0)])
        return Hindsight(dict(zip(times, revised @ np.linalg.inv(handed_out))), knots, between @ T_odom_live)

    def _final_poses(self) -> dict[int, Array]:
        final = dict(self._window)
        for t_us, others, relative in reversed(self._departed):
            followed = [final[t] @ T for t, T in zip(others, relative)] or relative
            share = (t_us - others[0]) / (others[1] - others[0]) if len(others) == 2 else 0
            final[t_us] = _between(followed[0], followed[-1], share)
        return final


def _between(T_from: Array, T_to: Array, share: float) -> Array:
    if not share:
        return T_from
    step = inverse(T_from) @ T_to
    return moved(T_from, share * np.concatenate([step[:3, 3], rotation_vector(step[:3, :3])]))
