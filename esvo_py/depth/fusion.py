"""The one rule by which depth is fused over time: a recursive Student-t filter of inverse depth at each pixel.

Inverse depth is kept as disparity, which is proportional to it. Stereo errors have heavy tails, so estimate and
measurement are both taken as Student-t. The mean is then updated as in a Kalman filter, but the variance grows with
the innovation: measurements that scatter leave an estimate less certain than measurements that agree.
"""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import inverse
from esvo_py.numerics.jit import inline, kernel

# A point in the latest view, in pixels. (u, v) keeps its fraction, so that rounding does not add up from view to view.
# An empty pixel has disparity 0.
ESTIMATE = np.dtype([(name, "<f4") for name in ("u", "v", "disparity", "variance")])

DEGREES_OF_FREEDOM = 4.0  # of a measurement: heavy tails, and still a finite variance
GATE_SIGMAS = 3.0  # an innovation beyond this belongs to another surface
FORGOTTEN_SIGMA_PX = 2.0  # an estimate less certain than this says no more than a single bad match


class DepthFilter:
    """One estimate for each cell of a grid over the image. `K` projects to that grid.

    Between updates the variance grows by `drift_px2_s` a second, for errors of the poses, and by what a surface
    would cover that comes nearer or recedes at `speed_m_s`.
    """

    def __init__(
        self, shape: tuple[int, ...], K: Array, focal_times_baseline: float, drift_px2_s: float, speed_m_s: float = 0.0
    ) -> None:
        self.estimates = np.zeros(shape, ESTIMATE)
        self._K, self._focal_times_baseline = K, focal_times_baseline
        self._drift_px2_s, self._speed_m_s = drift_px2_s, speed_m_s
        self._t_us, self._T_world_rect = 0, np.eye(4)

    def predict(self, t_us: int, T_world_rect: Array) -> None:
        """Carries the estimates into the view at a later time."""
        P = reprojection(inverse(T_world_rect) @ self._T_world_rect, self._K, self._focal_times_baseline)
        elapsed_s, self._t_us, self._T_world_rect = (t_us - self._t_us) * 1e-6, t_us, T_world_rect
        approach = self._speed_m_s * elapsed_s / self._focal_times_baseline
        self.estimates = propagate(self.estimates, P, self._drift_px2_s * abs(elapsed_s), approach)

    def update(self, disparity: Array, variance: Array, reach: int = 0) -> None:
        """Fuses a measurement at each cell whose disparity is positive.

        With a `reach`, surfaces may have moved by that many cells, and only what is measured again is kept.
        """
        self.estimates = fuse(self.estimates, disparity, variance, reach)


def reprojection(T_new_old: Array, K: Array, focal_times_baseline: float) -> Array:
    """The matrix (3, 4) that takes (u, v, 1, disparity) to the homogeneous pixel of another view."""
    return np.column_stack([K @ T_new_old[:3, :3] @ np.linalg.inv(K), K @ T_new_old[:3, 3] / focal_times_baseline])


@inline
def student_t_update(mean: float, variance: float, measured: float, measured_variance: float) -> tuple[float, float]:
    """The posterior's mean and variance. docs/mappers.md has the equations."""
    total, innovation = variance + measured_variance, measured - mean
    # For variances in place of squared scales, (nu + NIS) / (nu + 1) becomes this. It is 1 for the expected NIS of 1.
    inflation = (DEGREES_OF_FREEDOM - 2 + innovation * innovation / total) / (DEGREES_OF_FREEDOM - 1)
    return mean + variance / total * innovation, inflation * variance * measured_variance / total


@kernel
def propagate(estimates: Array, P: Array, drift_px2: float, approach: float) -> Array:
    """Moves the estimates by the `reprojection` P. Where two land on a cell, the more certain stays.

    A surface's own motion changes its disparity d by `approach` times d squared.
    """
    height, width = estimates.shape
    moved = np.zeros_like(estimates)
    for row in range(height):
        for column in range(width):
            old = estimates[row, column]
            if old.disparity <= 0:
                continue
            u, v, d = old.u, old.v, old.disparity
            ratio = max(P[2, 0] * u + P[2, 1] * v + P[2, 2] + P[2, 3] * d, 1e-6)  # of the new depth to the old
            new_u = (P[0, 0] * u + P[0, 1] * v + P[0, 2] + P[0, 3] * d) / ratio
            new_v = (P[1, 0] * u + P[1, 1] * v + P[1, 2] + P[1, 3] * d) / ratio
            variance = old.variance / ratio**4 + drift_px2 + (approach * d * d) ** 2
            if variance < FORGOTTEN_SIGMA_PX**2 and 0 <= new_u + 0.5 < width and 0 <= new_v + 0.5 < height:
                new = moved[int(new_v + 0.5), int(new_u + 0.5)]
                if new.disparity <= 0 or variance < new.variance:
                    new.u, new.v, new.disparity, new.variance = new_u, new_v, d / ratio, variance
    return moved


@kernel
def fuse(priors: Array, disparity: Array, variance: Array, reach: int) -> Array:
    """Each measurement updates the most certain prior within `reach` that passes the gate.

    If none does, the more certain of the measurement and the cell's own prior stays. A prior that stays has its
    variance doubled, so that a surface that is no longer there soon gives way.
    """
    height, width = priors.shape
    posteriors = np.zeros_like(priors) if reach else priors
    for v in range(height):
        for u in range(width):
            measured, measured_variance = disparity[v, u], variance[v, u]
            if not measured > 0:
                continue
            mean, prior_variance = 0.0, np.inf
            for y in range(max(v - reach, 0), min(v + reach + 1, height)):
                for x in range(max(u - reach, 0), min(u + reach + 1, width)):
                    prior = priors[y, x]
                    gate = GATE_SIGMAS**2 * (prior.variance + measured_variance)
                    compatible = prior.disparity > 0 and (prior.disparity - measured) ** 2 < gate
                    if compatible and prior.variance < prior_variance:
                        mean, prior_variance = prior.disparity, prior.variance
            cell = posteriors[v, u]
            if mean > 0:
                cell.disparity, cell.variance = student_t_update(mean, prior_variance, measured, measured_variance)
            elif cell.disparity > 0 and cell.variance < measured_variance:
                cell.variance *= 2
                continue
            else:
                cell.disparity, cell.variance = measured, measured_variance
            cell.u, cell.v = u, v
    return posteriors
