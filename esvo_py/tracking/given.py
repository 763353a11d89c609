"""Poses that come from outside, for mapping without the tracker."""

from bisect import bisect_left

import numpy as np

from esvo_py.data import SLICE_US, Array, Frame, Motion, State
from esvo_py.errors import SettingsError
from esvo_py.numerics.geometry import R_BODY_OPTICAL, from_quaternion, inverse, moved, rotation_vector, transform

LONGEST_GAP_US = 500_000  # poses further apart are not interpolated


def standing(t_us: int) -> Motion:
    """A still rig at the origin, looking along x."""
    return _given(t_us, transform(R_BODY_OPTICAL), np.zeros(6))


class GivenPoses:
    """Poses of the left camera in time order, interpolated to the ends of slices."""

    def __init__(self) -> None:
        self._times: list[int] = []
        self._poses: list[Array] = []

    @classmethod
    def from_rows(cls, rows: Array) -> "GivenPoses":
        """From TUM rows: seconds, position, quaternion."""
        poses = cls()
        for row in rows:
            poses.add(round(row[0] * 1e6), transform(from_quaternion(row[4:8]), row[1:4]))
        return poses

    def add(self, t_us: int, T_world_left: Array) -> None:
        """Appends a pose; one that is no later than the last is ignored."""
        if not self._times or t_us > self._times[-1]:
            self._times.append(t_us)
            self._poses.append(T_world_left)

    @property
    def latest_us(self) -> int:
        """The last pose's time, or -1."""
        return self._times[-1] if self._times else -1

    def check_overlap(self, first_us: int, last_us: int) -> None:
        """Raises unless some of the poses fall within a recording."""
        if not self._times or self._times[0] > last_us or self._times[-1] < first_us:
            span = f"{first_us / 1e6:.1f} to {last_us / 1e6:.1f} s"
            raise SettingsError(f"no pose falls within the recording, {span}; stamp the poses in seconds of its clock")

    def motions(self, frame: Frame) -> list[Motion]:
        """The motions of those of the frame's slices that the poses cover. Earlier poses are forgotten."""
        motions = []
        for piece in frame.slices:
            before, now = self._at(piece.t_us - SLICE_US), self._at(piece.t_us)
            if before is not None and now is not None:
                motions.append(_given(piece.t_us, now, -_step(now, before) / (SLICE_US * 1e-6)))
        if (stale := bisect_left(self._times, frame.t_us) - 1) > len(self._times) // 2:
            del self._times[:stale], self._poses[:stale]
        return motions

    def _at(self, t_us: int) -> Array | None:
        k = max(bisect_left(self._times, t_us), 1)
        if k >= len(self._times) or t_us < self._times[0] or self._times[k] - self._times[k - 1] > LONGEST_GAP_US:
            return None
        share = (t_us - self._times[k - 1]) / (self._times[k] - self._times[k - 1])
        return moved(self._poses[k - 1], share * _step(self._poses[k - 1], self._poses[k]))


def _given(t_us: int, T_world_left: Array, twist: Array) -> Motion:
    return Motion(t_us, State.TRACKING, T_world_left, np.eye(4), twist, np.zeros((6, 6)), np.zeros((6, 6)))


def _step(T_from: Array, T_to: Array) -> Array:
    between = inverse(T_from) @ T_to
    return np.concatenate([between[:3, 3], rotation_vector(between[:3, :3])])
