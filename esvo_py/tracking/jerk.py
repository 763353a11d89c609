"""The process noise of the motion filter: how abruptly the rig may change its accelerations."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel
from esvo_py.tracking.kalman import ACCELERATION, VELOCITY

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

# Rows of the state. Each has three linear and three angular values, which in the first two are equal.
CORRECTED = 0  # the density that recent corrections of the accelerations show
HABIT = 1  # the variance of recent accelerations
LAGGING_TWIST = 2  # NaN until there is one
PREDICTED = 3  # the accelerations as the last prediction left them


def initial() -> Array:
    """The state of a new filter."""
    return np.array([np.repeat(START, 3), np.full(6, START_ACCELERATION**2), np.full(6, np.nan), np.zeros(6)])


@kernel
def adapt(state: Array, x: Array, dt: float, nis: float, has_imu: bool) -> tuple[tuple[float, float], float]:
    """Learns from how the filter's state `x` has had to be corrected, before it is predicted `dt` further.

    Returns the linear and angular density for that prediction, and the factor by which the accelerations fade in it.
    An IMU shows a manoeuvre at once. The cameras do not if the filter is too sure to follow it.
    """
    kept = min(max(nis / LARGE_NIS, 1.0), 2.0) * math.exp(-dt / MEMORY_S)
    fading, gain = (1.0, 0.0) if has_imu else (math.exp(-dt / FADING_S), HABIT_MARGIN * 2 / FADING_S)
    for kind in range(2):
        corrections = changes = 0.0  # mean squares
        for i in range(3 * kind, 3 * kind + 3):
            twist, acceleration = x[VELOCITY + i], x[ACCELERATION + i]
            change = 0.0 if math.isnan(state[LAGGING_TWIST, i]) else (twist - state[LAGGING_TWIST, i]) / LAG_S
            corrections, changes = corrections + (acceleration - state[PREDICTED, i]) ** 2 / 3, changes + change**2 / 3
            state[LAGGING_TWIST, i], state[PREDICTED, i] = twist - change * (LAG_S - dt), fading * acceleration
        for i in range(3 * kind, 3 * kind + 3):
            state[CORRECTED, i] = min(kept * state[CORRECTED, i] + MARGIN * corrections / MEMORY_S, MOST[kind])
            state[HABIT, i] += (changes - state[HABIT, i]) * dt / HABIT_S
    linear, angular = state[CORRECTED, 0] + gain * state[HABIT, 0], state[CORRECTED, 3] + gain * state[HABIT, 3]
    return (LEAST[0] + linear, LEAST[1] + angular), fading
