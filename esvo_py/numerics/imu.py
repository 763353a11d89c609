"""An IMU's samples, cleaned and with their noise measured. The tracker and the mapper both read them through this."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

G = 9.81  # m/s²
# Of a gyro's bias at the start, in rad/s. Over a distant scene the cameras would take the larger one for a translation.
GYRO_BIAS_SIGMA, DISTANT_GYRO_BIAS_SIGMA = 0.1, 0.005
LEAST_VARIANCE = np.repeat([1e-3, 1e-2], 3) ** 2  # of one sample, (rad/s)² and (m/s²)²; no robot's IMU is quieter
NOISE_SAMPLES = 200  # the variance is a running mean over about this many
SPIKE_STEP = np.repeat([1.0, 10.0], 3)  # rad/s and m/s²; beyond this and its noise, one sample's jump is no motion
SPIKE_SIGMAS = 8.0


class ImuStream:
    """The noise is the variance of second differences, which smooth motion does not reach. Vibration counts too."""

    def __init__(self) -> None:
        self._variance = 100 * LEAST_VARIANCE
        self._recent = np.zeros((2, 7))  # the last two good samples, as rows
        self._counts = np.zeros(3, np.int64)  # of good samples, of spikes, and of spikes in a row

    def clean(self, samples: Array) -> Array:
        """IMU records as rows (n, 7) of microseconds, gyro and accel, without single spikes."""
        return _clean(samples, self._recent, self._variance, self._counts)

    @property
    def variance(self) -> Array:
        """Of one sample's six values."""
        return self._variance + LEAST_VARIANCE

    @property
    def spikes(self) -> int:
        """How many samples were left out."""
        return int(self._counts[1])


@kernel
def _clean(samples: Array, recent: Array, variance: Array, counts: Array) -> Array:
    rows, n = np.empty((len(samples), 7)), 0
    for sample in samples:
        row, jumps = rows[n], False
        row[0] = sample["t"]
        for i in range(3):
            row[1 + i], row[4 + i] = sample["gyro"][i], sample["accel"][i]
        for i in range(6):
            jumps |= abs(row[1 + i] - recent[1, 1 + i]) > SPIKE_STEP[i] + SPIKE_SIGMAS * np.sqrt(variance[i])
        if jumps and counts[0] > 10 and not counts[2]:
            counts[2] = 1
            continue
        counts[0], counts[1], counts[2] = counts[0] + 1, counts[1] + (counts[2] and not jumps), 0
        for i in range(6 if counts[0] > 2 else 0):
            square = (row[1 + i] - 2 * recent[1, 1 + i] + recent[0, 1 + i]) ** 2 / 6
            if counts[0] > 10:  # one knock must not deafen the estimate
                square = min(square, 10 * (variance[i] + LEAST_VARIANCE[i]))
            variance[i] += (square - variance[i]) / min(counts[0] - 1, NOISE_SAMPLES)
        for i in range(7):
            recent[0, i], recent[1, i] = recent[1, i], row[i]
        n += 1
    return rows[:n]
