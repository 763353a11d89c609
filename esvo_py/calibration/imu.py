"""Finds the IMU's mounting and delay from how the cameras turn, and names the cause when nothing fits."""

from collections import deque
from typing import NamedTuple

import numpy as np

from esvo_py.data import Array, Finding
from esvo_py.numerics.geometry import rotation_vector
from esvo_py.rig import Rig

TURNS, FEWEST_TURNS, FIT_EVERY = 40, 8, 3  # between keyframes: about 6 s, 1 s and half a second
LONGEST_TURN_US = 500_000  # a longer one may hold a loss of tracking
# Delays are tried in these steps, within which bundle adjustment refines. The far reach needs more turns, and ends
# where the synchroniser begins to time an IMU by its arrival.
DELAY_STEP_US, NEAR_REACH_US, FAR_REACH_US = 5000, 250_000, 1_000_000
NAMED_DELAY_S = 0.06  # in steady motion, the estimate for a sound IMU can stray by half of this
MOST_UNEXPLAINED = 0.3  # of the variation in the rate of turn, for a fit to count
WORSE = 2.0  # times the best fit's residual, for the given mounting or delay to be wrong
LARGEST_SIGMA_RAD = 0.15  # of a mounting that bundle adjustment can take over
LARGEST_BIAS = 0.25  # rad/s; a fit that needs more has the wrong axes
LEAST_VARIATION = 0.02  # rad/s; with less, the cameras' own errors could pass for a faulty IMU


class ImuFit(NamedTuple):
    """A calibration of the IMU that explains the cameras' turns."""

    R_rect_imu: Array
    delay_s: float
    sigma_rad: float  # about the axis that is known worst


class ImuCheck:
    """Compares mean rates of turn. Their means are removed, so the gyroscope's bias does not matter."""

    def __init__(self, rig: Rig) -> None:
        self._mounted, self._fits, self._failures = rig.T_left_imu is not None, 0, 0
        self._turns: deque[tuple[float, ...]] = deque(maxlen=TURNS)
        self.findings: list[Finding] = []

    @property
    def believed(self) -> bool:
        """Whether the mounting is known, and nothing has been found against it."""
        return self._mounted and self._failures <= 1

    def add(self, start_us: int, end_us: int, R_start_end: Array) -> None:
        """Takes the cameras' turn between two keyframes."""
        if end_us - start_us <= LONGEST_TURN_US:
            self._turns.append((start_us, end_us, *rotation_vector(R_start_end) * 1e6 / (end_us - start_us)))

    def fit(self, samples: Array, R_rect_imu: Array) -> ImuFit | None:
        """The simplest change to the mounting `R_rect_imu` and to the delay that fits an ImuStream's rows, if any."""
        self._fits += 1
        turns = np.reshape(self._turns, (-1, 5))
        margins_us = np.minimum(turns[:, 0] - samples[0, 0], samples[-1, 0] - turns[:, 1])
        reach_us = FAR_REACH_US if np.sum(margins_us > FAR_REACH_US) >= 2 * FEWEST_TURNS else NEAR_REACH_US
        turns, delays_us = turns[margins_us > reach_us], np.arange(-reach_us, reach_us + 1, DELAY_STEP_US)
        if not self._mounted and not self.findings:
            what = "the calibration lacks the IMU's mounting (T_cam_imu)"
            self.findings = [Finding("imu_unmounted", f"{what}; turn the rig about two axes so that it can be found")]
        if len(turns) < FEWEST_TURNS or self._fits % FIT_EVERY:
            return None
        mean_seen, rates = turns[:, 2:].mean(0), _mean_rates(samples, turns[:, :2] + delays_us[:, None, None])
        seen, felt = turns[:, 2:] - mean_seen, rates - rates.mean(1, keepdims=True)
        rotations = _best_rotation(seen, felt)  # one for each delay
        fitted, given = (_rms(seen - felt @ R.swapaxes(-1, -2)) for R in (rotations, R_rect_imu))
        if fitted.min() > MOST_UNEXPLAINED * _rms(seen):
            self._blame(float(_rms(seen)), float(_rms(felt[len(felt) // 2])))
            return None

        as_given = self._mounted and given.min() < WORSE * fitted.min()
        residuals, undelayed = given if as_given else fitted, len(delays_us) // 2
        best = undelayed if residuals[undelayed] < WORSE * residuals.min() else int(residuals.argmin())
        R = R_rect_imu if as_given else rotations[best]
        sigma = 0.0 if as_given else residuals[best] / np.linalg.norm(np.linalg.svd(seen, compute_uv=False)[1:])
        if sigma > LARGEST_SIGMA_RAD or np.linalg.norm(R @ rates[best].mean(0) - mean_seen) > LARGEST_BIAS:
            return None
        self._name(R @ R_rect_imu.T, as_given)
        return ImuFit(R, delays_us[best] * 1e-6, float(sigma))

    def _name(self, turn: Array, as_given: bool) -> None:
        if not self.believed:  # the blame is withdrawn
            self.findings = []
        self._failures = 0
        if not self._mounted:
            message = "the calibration lacks the IMU's mounting (T_cam_imu), so it was found from the motion"
            self.findings, self._mounted = [Finding("imu_unmounted", message)], True
        elif not as_given:
            what = (
                f"the IMU's axes are {np.degrees(np.linalg.norm(rotation_vector(turn))):.0f} degrees off its mounting"
            )
            cause = "the calibration may be from a driver with other axes; this is corrected"
            self.findings = [Finding("imu_disagrees", f"{what}: {cause}")]

    def _blame(self, seen: float, felt: float) -> None:
        """Takes how much the rate of turn varied by the cameras and by the gyroscope, when nothing fitted."""
        self._failures += max(seen, felt) > LEAST_VARIATION
        if self._failures > 1 and self._mounted:
            causes = "its clock's stamps are wrong, an axis is mirrored, or it is not fixed to the cameras"
            cause = "it must give rad/s" if felt > 10 * seen else causes
            self.findings = [
                Finding("imu_disagrees", f"the IMU was set aside, as it does not turn with the cameras: {cause}")
            ]


def delay_findings(delay_s: float) -> list[Finding]:
    """Names a large offset of the IMU's clock, as it is estimated."""
    what = f"the IMU's clock is about {abs(delay_s) * 1e3:.0f} ms {'ahead of' if delay_s > 0 else 'behind'}"
    advice = f"add {delay_s:.3f} to timeshift_cam_imu, or measure it with `esvo calibrate`, so that it is used fully"
    found = Finding("imu_delay", f"{what} the cameras' and was corrected where it could be; {advice}")
    return [found] if abs(delay_s) > NAMED_DELAY_S else []


def _best_rotation(seen: Array, felt: Array) -> Array:
    """The rotations (..., 3, 3) that take vectors `felt` (..., n, 3) nearest to `seen` (n, 3), by Kabsch's method."""
    U, _, Vt = np.linalg.svd(seen.T @ felt)
    U[..., 2] *= np.linalg.det(U @ Vt)[..., None]
    return U @ Vt


def _mean_rates(samples: Array, spans_us: Array) -> Array:
    """The gyroscope's mean (..., 3) over spans (..., 2)."""
    t_us = samples[:, 0]
    areas = np.cumsum((samples[1:, 1:4] + samples[:-1, 1:4]) / 2 * np.diff(t_us)[:, None], axis=0)
    at_ends = np.stack([np.interp(spans_us, t_us[1:], axis) for axis in areas.T], -1)
    return (at_ends[..., 1, :] - at_ends[..., 0, :]) / np.diff(spans_us)


def _rms(vectors: Array) -> Array:
    """Of the lengths of (..., n, 3)."""
    return np.sqrt(np.square(vectors).sum(-1).mean(-1))
