"""Checks the baseline against the IMU: both must give the same accelerations."""

from collections import deque

import numpy as np

from esvo_py.data import Array, Finding
from esvo_py.mapping.preintegration import Preintegrated

STEPS, FEWEST_STEPS = 48, 24  # between keyframes: the last seven seconds or so, and at least half of that
STRIDE = 4  # velocities this many steps apart are compared, so that the poses' jitter does not matter
BIAS_WEIGHT = 0.3  # an acceleration's noise over the usual bias of an accelerometer
LEAST_CORRELATION = 0.9  # of the two accelerations; with less, the motion is too steady to tell
LEAST_FACTOR, SIGMAS = 1.2, 5.0  # a smaller error could be one of disparity, which bundle adjustment removes


class BaselineCheck:
    """A wrong baseline scales the whole path, and nothing but the IMU can tell.

    Bundle adjustment hides such an error in the accelerometer's bias and in the world's tilt. So the check chains the
    steps into a world of its own, and fits gravity and the bias anew.
    """

    def __init__(self, baseline_m: float) -> None:
        self._baseline_m, self._count = baseline_m, 0
        self._steps: deque[Array] = deque(maxlen=STEPS)
        self._end_us, self._time_s, self._R_world_rect, self._gained = 0, 0.0, np.eye(3), np.zeros((3, 4))
        self.findings: list[Finding] = []

    def add(self, span_us: tuple[int, int], T_before_after: Array, sums: Preintegrated, accel_bias: Array) -> None:
        """Takes the IMU's step between two keyframes by the cameras, and its samples as summed with that bias."""
        if span_us[0] != self._end_us:
            self._steps.clear()
        dt, self._end_us, self._count = (span_us[1] - span_us[0]) * 1e-6, span_us[1], self._count + 1
        by_bias, R = sums.jacobian[3:, 3:6], self._R_world_rect
        unbiased = np.concatenate([sums.velocity, sums.position]) - by_bias @ accel_bias
        velocity, position = R @ np.column_stack([unbiased, by_bias]).reshape(2, 3, 4)
        # For each axis: the time; the mean velocity by the cameras, and by the IMU; and the latter's slope by the bias.
        columns = np.full(3, self._time_s + dt / 2), R @ T_before_after[:3, 3] / dt, self._gained + position / dt
        self._steps.append(np.column_stack(columns))
        self._time_s, self._gained = self._time_s + dt, self._gained + velocity
        self._R_world_rect = R @ T_before_after[:3, :3]
        if len(self._steps) >= FEWEST_STEPS and self._count % STRIDE == 0:
            self._judge(np.array(self._steps))

    def _judge(self, steps: Array) -> None:
        changes = steps[STRIDE:] - steps[:-STRIDE]
        accelerations = changes[..., 1:] / changes[..., :1]
        rows = (accelerations - accelerations.mean(0)).reshape(-1, 5)  # the mean holds gravity
        both, by_bias = np.hsplit(np.vstack([rows, BIAS_WEIGHT * np.eye(3, 5, 2)]), [2])
        seen, felt = (both - by_bias @ np.linalg.lstsq(by_bias, both, rcond=None)[0]).T
        correlation = seen @ felt / np.sqrt((seen @ seen) * (felt @ felt) + 1e-30)
        if correlation < LEAST_CORRELATION:
            return
        factor = (seen @ seen) / (seen @ felt)
        sigma = np.sqrt(max(correlation**-2 - 1, 0) * STRIDE / len(seen))  # of its logarithm
        if abs(np.log(factor)) > max(np.log(LEAST_FACTOR), SIGMAS * sigma):
            what = (
                f"the path is about {float(f'{factor:.2g}'):g} times as long as the IMU measures, and so are all depths"
            )
            cause = f"the baseline may be near {self._baseline_m / factor:.2g} m and not {self._baseline_m:.3g} m"
            self.findings = [Finding("baseline", f"{what}: {cause}, or the accelerometer's scale is wrong")]
        elif SIGMAS * sigma < np.log(LEAST_FACTOR):
            self.findings = []
