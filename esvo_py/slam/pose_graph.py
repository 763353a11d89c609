"""Pose graph optimisation: Gauss-Newton on SciPy's sparse LU, with loops that can be outvoted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import inverse, moved

GRAVITY_SIGMA = np.radians(0.7)  # mostly the accelerometer's bias, which does not average out between places
OUTLIER_CHI2 = 60.0  # the most that one loop may cost; a true one is expected to cost 6
MOST_ITERATIONS = 12
SETTLED_CHI2 = 0.1  # a step that gains less ends the iteration


class Kind(IntEnum):
    """Where a constraint comes from."""

    ODOMETRY = 0
    LOOP = 1
    GUESS = 2  # across a loss of tracking: it only keeps a piece that nothing else holds beside the one before


@dataclass(frozen=True, eq=False)
class Constraint:
    """A measured pose of place `b` in the frame of place `a`."""

    a: int
    b: int
    T_a_b: Array
    information: Array  # (6, 6) of a step (translation, rotation) in b's frame
    kind: Kind

    def reversed(self) -> "Constraint":
        """The same measurement, of `a` in the frame of `b`."""
        T_b_a = inverse(self.T_a_b)
        return Constraint(self.b, self.a, T_b_a, _carried(self.information, T_b_a), self.kind)

    def moved_to(self, place: int, T_b_place: Array) -> "Constraint":
        """The same measurement, of a place that is rigidly tied to `b`."""
        return Constraint(self.a, place, self.T_a_b @ T_b_place, _carried(self.information, T_b_place), self.kind)

    def fused(self, other: "Constraint") -> "Constraint":
        """The weighted mean of two measurements between the same places. Odometry outranks a loop, and that a guess."""
        other = other if other.a == self.a else other.reversed()
        difference, information = inverse(self.T_a_b) @ other.T_a_b, self.information + other.information
        step = np.linalg.solve(information, other.information @ _steps(difference[None])[0])
        return replace(self, T_a_b=moved(self.T_a_b, step), information=information, kind=min(self.kind, other.kind))


def covariance(sigmas: tuple[float, float], depth_m: float) -> Array:
    """Of a step, given the sigma of its translation as a share of the scene's depth, and of its rotation in radians."""
    return np.diag(np.repeat([sigmas[0] * depth_m, sigmas[1]], 3) ** 2)


class PoseGraph:
    """One least-squares problem. `rows` gives each place's row in the arrays of poses, which are (n, 4, 4)."""

    def __init__(
        self, constraints: Sequence[Constraint], rows: dict[int, int], free: Array, has_gravity: Array
    ) -> None:
        self._a, self._b = np.array([(rows[c.a], rows[c.b]) for c in constraints]).T
        self._T_b_a = np.linalg.inv([c.T_a_b for c in constraints])
        self._information = np.array([c.information for c in constraints])
        self._is_loop = np.array([c.kind == Kind.LOOP for c in constraints])
        self._free, self._has_gravity = free, has_gravity

    def optimise(self, poses: Array, new: Array) -> tuple[Array, Array]:
        """The best poses, and which constraints hold at them. `new` marks the loops that deserve a trial.

        A true loop after long drift is as far from the present poses as a false one, so no robust kernel can tell
        them apart from here. Two solutions are therefore compared: one with the loops that hold now, and one that
        starts by believing the new ones too. Each loop that a solution breaks costs it OUTLIER_CHI2.
        """
        holding = self._holding(poses)
        starts = [holding, holding | new] if (new & ~holding).any() else [holding]
        solutions = []
        for believed in starts:
            solution = self._gauss_newton(poses, believed)
            if (self._holding(solution) != believed).any():
                solution = self._gauss_newton(solution, self._holding(solution))
            solutions.append(solution)
        best = min(solutions, key=self._cost)
        return best, self._holding(best)

    def _residuals(self, poses: Array) -> tuple[Array, Array]:
        """Each constraint's error, (m, 6), and the pose of its `b` in its `a`."""
        T_a_b = np.linalg.inv(poses)[self._a] @ poses[self._b]
        return _steps(self._T_b_a @ T_a_b), T_a_b

    def _chi2(self, poses: Array) -> Array:
        errors = self._residuals(poses)[0]
        return np.einsum("mi,mij,mj->m", errors, self._information, errors)

    def _holding(self, poses: Array) -> Array:
        return ~self._is_loop | (self._chi2(poses) < OUTLIER_CHI2)

    def _cost(self, poses: Array) -> float:
        capped = np.minimum(self._chi2(poses), np.where(self._is_loop, OUTLIER_CHI2, np.inf))
        return float(capped.sum() + np.square(self._tilts(poses)).sum() / GRAVITY_SIGMA**2)

    def _tilts(self, poses: Array) -> Array:
        """For each place with gravity, the rotation about its x and y that would set it upright, (n, 2)."""
        up = vertical(poses[self._has_gravity]) @ poses[:, :3, :3]
        return np.column_stack([-up[:, 1], up[:, 0]]) * self._has_gravity[:, None]

    def _gauss_newton(self, poses: Array, believed: Array) -> Array:
        from scipy.sparse import coo_matrix, diags
        from scipy.sparse.linalg import spsolve

        size, free = 6 * len(poses), np.flatnonzero(self._free.repeat(6))
        columns = (6 * np.column_stack([self._a, self._b])[:, :, None] + np.arange(6)).reshape(-1, 12)
        entries = columns.repeat(12, axis=1).ravel(), np.tile(columns, 12).ravel()
        upright = np.outer(self._has_gravity, (0, 0, 0, 1, 1, 0)).ravel() / GRAVITY_SIGMA**2
        poses = poses.copy()
        for _ in range(MOST_ITERATIONS):
            errors, T_a_b = self._residuals(poses)
            by_a = -_adjoint(np.linalg.inv(T_a_b))
            J = np.concatenate([by_a, np.broadcast_to(np.eye(6), by_a.shape)], axis=2)
            weighted = J.transpose(0, 2, 1) @ (self._information * believed[:, None, None])
            H = (coo_matrix(((weighted @ J).ravel(), entries), (size, size)) + diags(upright)).tocsc()
            b = -np.bincount(columns.ravel(), (weighted @ errors[:, :, None]).ravel(), size)
            b.reshape(-1, 6)[:, 3:5] += self._tilts(poses) / GRAVITY_SIGMA**2
            step = spsolve(H[free][:, free], b[free])
            poses[self._free] = poses[self._free] @ _transforms(step.reshape(-1, 6))
            if step @ b[free] < SETTLED_CHI2:
                break
        return poses


def vertical(poses: Array) -> Array:
    """The direction against gravity in the map, from the poses of places with gravity; z if there are none."""
    up = poses[:, :3, 2].sum(0) if len(poses) else np.array([0.0, 0, 1])
    return up / np.linalg.norm(up)


def _adjoint(T: Array) -> Array:
    """For T_a_b of shape (..., 4, 4): the matrices that turn a step in b's frame into the same step in a's."""
    R, adjoint = T[..., :3, :3], np.zeros((*T.shape[:-2], 6, 6))
    adjoint[..., :3, :3] = adjoint[..., 3:, 3:] = R
    adjoint[..., :3, 3:] = np.cross(T[..., :3, 3:], R, axis=-2)
    return adjoint


def _carried(information: Array, T_old_new: Array) -> Array:
    adjoint = _adjoint(T_old_new)
    return adjoint.T @ information @ adjoint


def _steps(T: Array) -> Array:
    """Translation and rotation vector of each transform, (n, 6). Exactly half a turn has no axis here."""
    sines = (T[:, (2, 0, 1), (1, 2, 0)] - T[:, (1, 2, 0), (2, 0, 1)]) / 2
    angles = np.arctan2(np.linalg.norm(sines, axis=1), np.einsum("nii->n", T) / 2 - 1)
    return np.column_stack([T[:, :3, 3], sines / np.sinc(angles / np.pi)[:, None]])


def _transforms(steps: Array) -> Array:
    """The inverse of `_steps`, by Rodrigues' formula."""
    T, skews = np.tile(np.eye(4), (len(steps), 1, 1)), np.cross(np.eye(3), steps[:, None, 3:])
    half_turns = np.linalg.norm(steps[:, 3:], axis=1)[:, None, None] / np.pi
    T[:, :3, :3] += np.sinc(half_turns) * skews + np.sinc(half_turns / 2) ** 2 / 2 * skews @ skews
    T[:, :3, 3] = steps[:, :3]
    return T
