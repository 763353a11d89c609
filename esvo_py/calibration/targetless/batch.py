"""Bundle adjustment of the rig, all keyframes and all landmarks at once, by Levenberg-Marquardt."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.transform import Rotation

from esvo_py.calibration.targetless import parameters as p
from esvo_py.calibration.targetless.edge_factors import EdgeFactors, EdgeRows, student_t
from esvo_py.calibration.targetless.imu_factors import ImuFactors
from esvo_py.data import Array

MOST_STEPS = 12
LEAST_GAIN = 2e-3  # of the cost; a step that gains less is the last, since the next pass goes on from there
LEAST_DAMPING, DAMPING_GROWTH = 1e-9, 100.0  # of the diagonal; the least one fixes the gauge


class Unknowns(NamedTuple):
    """Everything that is adjusted."""

    states: Array  # the rig's changes, six zeros for each pose's step, and the IMU's states if it takes part
    T_world_left: Array
    landmarks: Array


@dataclass(frozen=True)
class Solution:
    """The unknowns at their best, and how well they fit."""

    unknowns: Unknowns
    covariance: Array  # of the rig's changes
    residual_px: float  # the median distance of an observation from its edge
    imu_misfit: float  # the median factor's residual, in standard deviations; 0 without an IMU

    @property
    def change(self) -> Array:
        """The rig's, as `parameters` lays it out."""
        return self.unknowns.states[: p.SIZE]


@dataclass(frozen=True)
class _Linearised:
    at: Unknowns
    cost: float
    edges: EdgeRows
    rows: sparse.csr_matrix  # of the rig's prior and the IMU, by the states
    residual: Array
    imu_misfit: float


def adjust(start: Unknowns, prior: Array, edges: EdgeFactors, imu: ImuFactors | None = None) -> Solution:
    """`prior` is `parameters.prior_rows` of the guess."""
    now, damping = _linearise(start, prior, edges, imu), LEAST_DAMPING
    for _ in range(MOST_STEPS):
        unknowns, factor = _step(now, damping)
        trial = _linearise(unknowns, prior, edges, imu)
        gain = 1 - trial.cost / now.cost
        now = trial if gain > 0 else now
        if abs(gain) < LEAST_GAIN and damping == LEAST_DAMPING:
            break
        damping = max(damping / DAMPING_GROWTH, LEAST_DAMPING) if gain > 0 else damping * DAMPING_GROWTH
    else:
        _, factor = _step(now, LEAST_DAMPING)  # damping would make the covariance too small
    covariance = linalg.cho_solve(factor, np.eye(len(now.at.states), p.SIZE))[: p.SIZE]
    return Solution(now.at, covariance, float(np.median(np.abs(now.edges.residual_px))), now.imu_misfit)


def _linearise(at: Unknowns, prior: Array, edges: EdgeFactors, imu: ImuFactors | None) -> _Linearised:
    change = at.states[: p.SIZE]
    seen, away = edges.linearise(change, at.T_world_left, at.landmarks), prior @ change
    cost, weight = student_t(away**2)  # a guess can be far off, and must then give way
    rows, residual = sparse.csr_matrix(np.sqrt(weight)[:, None] * prior), -np.sqrt(weight) * away
    rows.resize(p.SIZE, len(at.states))
    misfit = 0.0
    if imu:
        imu_cost, imu_rows, imu_residual, misfit = imu.linearise(at.states, at.T_world_left)
        cost, rows, residual = cost + imu_cost, sparse.vstack([rows, imu_rows], "csr"), np.r_[residual, imu_residual]
    return _Linearised(at, cost + seen.cost, seen, rows, residual, misfit)


def _step(now: _Linearised, damping: float) -> tuple[Unknowns, tuple[Array, bool]]:
    """The unknowns after one step, and the Cholesky factor of the normal equations."""
    states, T_world_left, landmarks = now.at
    poses = p.SIZE + np.arange(6 * len(T_world_left)).reshape(-1, 6)
    visual = np.r_[: p.VISUAL, poses.ravel()]
    reduced, L_inverse, B = now.edges.eliminate_landmarks(damping)
    H, gradient = (now.rows.T @ now.rows).toarray(), now.rows.T @ now.residual
    H[np.ix_(visual, visual)] += reduced[:-1, :-1]
    gradient[visual] += reduced[:-1, -1]
    H[np.diag_indices_from(H)] += damping * H.diagonal() + 1e-6
    factor = linalg.cho_factor(H, overwrite_a=True)
    step = linalg.cho_solve(factor, gradient)

    landmarks = landmarks + (L_inverse.T @ (B @ np.r_[-step[visual], 1])).reshape(-1, 4)
    moves = np.tile(np.eye(4), (len(poses), 1, 1))
    moves[:, :3, :3], moves[:, :3, 3] = Rotation.from_rotvec(step[poses[:, 3:]]).as_matrix(), step[poses[:, :3]]
    step[poses] = 0
    return Unknowns(states + step, moves @ T_world_left, landmarks), factor
