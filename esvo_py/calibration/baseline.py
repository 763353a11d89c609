"""Checks the baseline against the IMU: both must give the same accelerations."""

from collections import deque

import numpy as np

from esvo_py.data import Array, Finding

STEPS, FEWEST_STEPS = 48, 24  # between keyframes: the last seven seconds or so, and at least half of that
STRIDE = 4  # velocities this many steps apart are compared, so that the poses' jitter does not matter
LEAST_CORRELATION = 0.9  # of the two accelerations; with less, the motion is too steady to tell
LEAST_FACTOR, SIGMAS = 1.2, 5.0  # a smaller error could be one of disparity, which bundle adjustment removes


class BaselineCheck:
    """A wrong baseline scales the whole path, and nothing but the IMU can tell."""

    def __init__(self, baseline_m: float) -> None:
        self._baseline_m, self._count = baseline_m, 0
        self._steps: deque[Array] = deque(maxlen=STEPS)
        self._end_us, self._time_s, self._gained = 0, 0.0, np.zeros(3)
        self.findings: list[Finding] = []

    def add(self, span_us: tuple[int, int], moved: Array, imu_velocity: Array, imu_position: Array) -> None:
        """Takes the cameras' step between two keyframes and the IMU's pre-integrated changes, all in the world."""
        if span_us[0] != self._end_us:
            self._steps.clear()
        dt, self._end_us, self._count = (span_us[1] - span_us[0]) * 1e-6, span_us[1], self._count + 1
        # The time, and the mean velocity by the cameras and by the IMU. The IMU's lacks gravity and a constant.
        self._steps.append(np.concatenate([[self._time_s + dt / 2], moved / dt, self._gained + imu_position / dt]))
        self._time_s, self._gained = self._time_s + dt, self._gained + imu_velocity
        if len(self._steps) >= FEWEST_STEPS and self._count % STRIDE == 0:
            self._judge(np.array(self._steps))

    def _judge(self, steps: Array) -> None:
        changes = steps[STRIDE:] - steps[:-STRIDE]
        accelerations = changes[:, 1:] / changes[:, :1]
        seen, felt = (part.ravel() for part in np.hsplit(accelerations - accelerations.mean(0), 2))
        correlation = seen @ felt / np.sqrt((seen @ seen) * (felt @ felt) + 1e-30)
        if correlation < LEAST_CORRELATION:
            return
        factor = (seen @ seen) / (seen @ felt)
        sigma = np.sqrt(max(correlation**-2 - 1, 0) * STRIDE / len(seen))  # of its logarithm
        if abs(np.log(factor)) > max(np.log(LEAST_FACTOR), SIGMAS * sigma):
            what = f"the path is {factor:.3g} times as long as the IMU measures, and so are all depths"
            cause = f"the baseline may be {self._baseline_m / factor:.3g} m and not {self._baseline_m:.3g} m"
            self.findings = [Finding("baseline", f"{what}: {cause}, or the accelerometer's scale is wrong")]
        elif SIGMAS * sigma < np.log(LEAST_FACTOR):
            self.findings = []
