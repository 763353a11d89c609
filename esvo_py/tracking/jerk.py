"""The process noise of the motion filter: how abruptly the rig may change its accelerations."""

import math
from typing import NamedTuple

# Spectral densities of linear and angular jerk, in (m/s³)² s and (rad/s³)² s. Above the most, the filter rings.
LEAST, START, MOST = (0.3**2, 0.3**2), (4.0**2, 15.0**2), (15.0**2, 45.0**2)
MEMORY_S = 0.2  # about as long as a manoeuvre
MARGIN = 2.0  # times the jerk that the corrections show, since the filter takes in only part of each error
LARGE_NIS = 5.0  # inflate the process noise at once when the normalised innovation squared exceeds this

# Without an IMU, accelerations fade (Singer's model), which damps the filter, and are as strong as they have been.
FADING_S = 0.04
LAG_S, HABIT_S = 0.25, 2.0  # over which the twist's change is an acceleration, and over which that is remembered
START_ACCELERATION = 1.0  # m/s² and rad/s² on each axis: a brisk hand
HABIT_MARGIN = 5.0  # on that variance: a manoeuvre is over twice as hard as the mean, and must be followed as it begins


class Jerk(NamedTuple):
    """Each pair is linear, then angular."""

    corrected: tuple[float, ...] = START  # the density that recent corrections of the accelerations show
    habit: tuple[float, ...] = (START_ACCELERATION**2,) * 2  # the variance of recent accelerations
    lagging_twist: tuple[float, ...] = ()

    def after(self, dt: float, twist: list[float], correction: list[float], nis: float) -> "Jerk":
        """Takes the filter's twist, and how its accelerations and its pose have had to be corrected, `dt` later."""
        kept = min(max(nis / LARGE_NIS, 1), 2) * math.exp(-dt / MEMORY_S)
        change = [(now - then) / LAG_S for now, then in zip(twist, self.lagging_twist or twist)]
        corrected = tuple(
            min(kept * density + MARGIN * square / MEMORY_S, most)
            for density, square, most in zip(self.corrected, _mean_squares(correction), MOST)
        )
        habit = tuple(old + (new - old) * dt / HABIT_S for old, new in zip(self.habit, _mean_squares(change)))
        return Jerk(corrected, habit, tuple(now - rate * (LAG_S - dt) for now, rate in zip(twist, change)))

    def densities(self, has_imu: bool) -> tuple[float, float]:
        """An IMU shows a manoeuvre at once. The cameras do not if the filter is too sure to follow it."""
        gain = 0 if has_imu else HABIT_MARGIN * 2 / FADING_S
        linear, angular = (least + shown + gain * habit for least, shown, habit in zip(LEAST, *self[:2]))
        return linear, angular


def _mean_squares(six: list[float]) -> tuple[float, float]:
    return math.hypot(*six[:3]) ** 2 / 3, math.hypot(*six[3:]) ** 2 / 3
