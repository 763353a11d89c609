"""How sure each value of a calibration is, and which motion the recording lacked."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from esvo_py.calibration.targetless import parameters as p
from esvo_py.calibration.targetless.passes import Calibration
from esvo_py.data import Array
from esvo_py.numerics.geometry import rotation_vector

# A value is unsure if its standard deviation exceeds these. Errors of this size cost the odometry little.
FOCAL_SHARE, CENTRE_RAD, STEREO_DEG, BASELINE_SHARE = 0.005, 0.005, 0.15, 0.02
LEVER_MM, MOUNTING_DEG, CLOCK_MS = 30.0, 1.0, 5.0

# A recording that fixes every value has about this much of each motion.
TURN_DEG, SHIFT_SHARE, BRISK_RAD_S = 15.0, 0.1, 0.4  # the shift is a share of the scene's distance
TURNS = "tilt it up and down", "pan it left and right", "roll it about its optical axis"
SHIFTS = "move it sideways", "move it up and down", "move it towards the scene and away"
GRID, FEWEST_IN_CELL = 5, 30  # each cell of this grid over a sensor should have so many observations


@dataclass(frozen=True)
class Value:
    """One line of the result."""

    name: str
    unit: str
    estimate: Array
    sigma: Array
    most_sigma: float = np.inf

    @property
    def unsure(self) -> bool:
        """Whether the recording has left it too uncertain."""
        return bool(self.sigma.max() > self.most_sigma)


def values(found: Calibration, right_ahead_s: float) -> list[Value]:
    """`right_ahead_s` is the offset of the right camera's clock that the synchroniser has removed."""
    rig, sigma, lines = found.rig, np.sqrt(found.covariance.diagonal()), []
    for side, camera, lens in zip(("left", "right"), rig.cameras, p.LENS):
        focal = camera.K[0, 0]
        lines += [
            Value(f"{side} focal length", "px", camera.K.diagonal()[:2], sigma[lens[:2]], FOCAL_SHARE * focal),
            Value(f"{side} principal point", "px", camera.K[:2, 2], sigma[lens[2:4]], CENTRE_RAD * focal),
            Value(f"{side} distortion", camera.model, camera.distortion[:4], sigma[lens[4:]]),
        ]
    most_mm = 1e3 * BASELINE_SHARE * rig.baseline_m if found.imu_used else np.inf  # else the length is the ruler's
    lines += _transform("right from left", rig.T_right_left, sigma[p.STEREO], most_mm, STEREO_DEG)
    ahead_s = right_ahead_s + found.solution.change[[p.RIGHT_AHEAD]]
    lines.append(Value("right clock ahead", "ms", 1e3 * ahead_s, 1e3 * sigma[[p.RIGHT_AHEAD]], CLOCK_MS))
    if found.imu_used and rig.T_left_imu is not None:
        lines += _transform("left from IMU", rig.T_left_imu, sigma[p.MOUNTING], LEVER_MM, MOUNTING_DEG)
        shift_ms = np.array([1e3 * rig.imu_shift_s])
        lines.append(Value("IMU clock ahead", "ms", shift_ms, 1e3 * sigma[[p.IMU_SHIFT]], CLOCK_MS))
    return lines


def lacking_motion(found: Calibration) -> list[str]:
    """What to do with the rig in the next recording."""
    tracks, (_, T_world_left, landmarks) = found.tracks, found.solution.unknowns
    linked = np.diff(tracks.pieces) == 0
    steps = (np.linalg.inv(T_world_left[:-1]) @ T_world_left[1:])[linked]
    turns, shifts = Rotation.from_matrix(steps[:, :3, :3]).as_rotvec(), steps[:, :3, 3] * np.median(landmarks[:, 2])
    advice = [words for words, reach in zip(TURNS, np.ptp(turns.cumsum(0), axis=0)) if reach < np.radians(TURN_DEG)]
    advice += [words for words, reach in zip(SHIFTS, np.ptp(shifts.cumsum(0), axis=0)) if reach < SHIFT_SHARE]
    rates = turns / (np.diff(tracks.t_us)[linked, None] * 1e-6)
    if len(tracks.imu) and np.linalg.norm(rates.std(0)) < BRISK_RAD_S:
        advice.append("turn it to and fro more briskly")
    return advice


def unseen_share(found: Calibration) -> float:
    """The share of the two images with too few edges, in which the distortion is only extrapolated."""
    seen, (width, height) = found.tracks.observations, found.rig.left.size
    cells = np.column_stack([seen["side"], seen["pixel"]])
    counts, _ = np.histogramdd(cells, (2, GRID, GRID), ((0, 1), (0, width), (0, height)))
    return float(np.mean(counts < FEWEST_IN_CELL))


def _transform(name: str, T: Array, sigma: Array, most_mm: float, most_deg: float) -> list[Value]:
    turn_deg = np.degrees(rotation_vector(T[:3, :3]))
    return [
        Value(f"{name}, translation", "mm", 1e3 * T[:3, 3], 1e3 * sigma[:3], most_mm),
        Value(f"{name}, rotation", "degrees", turn_deg, np.degrees(sigma[3:]), most_deg),
    ]
