"""Paths through a scene, and what an IMU feels along one."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from esvo_py.data import Array
from esvo_py.numerics.geometry import R_BODY_OPTICAL
from esvo_py.simulation.scenes import road_centre

Route = Callable[[Array], tuple[Array, Rotation]]  # from n times in seconds to a sensor's n poses in the world
Triple = tuple[float, float, float]

GRAVITY = 9.81


def hover(
    rng: Generator,
    centre: Triple = (0, 0, 1.3),
    reach: Triple = (1.0, 1.2, 0.45),
    reach_hz: float = 0.07,
    turn_deg: Triple = (30, 5, 5),  # yaw, pitch, roll
    turn_hz: float = 0.06,
    pitch_deg: float = 12,
    spin_deg_s: float = 0,
    forward_m_s: float = 0,
) -> Route:
    """A drone or a hand; or a robot, if it goes forward along x and its reach is small."""
    move, turn = _wobble(rng, reach, reach_hz), _wobble(rng, turn_deg, turn_hz)

    def route(t: Array) -> tuple[Array, Rotation]:
        position = move(t) + centre + np.outer(t, (forward_m_s, 0, 0))
        return position, _looking(turn(t) + np.array([0, pitch_deg, 0]), spin_deg_s * t)

    return route


def circuit(rng: Generator, radius_m: float, lap_s: float, swing_deg: float) -> Route:
    """A drone that flies round a circle and swings its view from side to side, so that each lap repeats the last."""
    move, turn = _wobble(rng, (0.05, 0.05, 0.1), 0.15), _wobble(rng, (3, 4, 4), 0.11)

    def route(t: Array) -> tuple[Array, Rotation]:
        angle = 2 * np.pi * t / lap_s
        circle = np.column_stack([-radius_m * np.cos(angle), radius_m * np.sin(angle), np.full_like(t, 1.3)])
        return circle + move(t), _looking(turn(t) + np.array([0, 12, 0]), swing_deg * np.sin(angle))

    return route


def drive(rng: Generator, speed_m_s: float) -> Route:
    """A car on the street, at full speed from the start."""
    bump, sway = _wobble(rng, (0, 0.02, 0.03), 0.5), _wobble(rng, (0.2, 0.5, 0.4), 0.5)

    def route(t: Array) -> tuple[Array, Rotation]:
        x = speed_m_s * (t - 1)
        heading = np.degrees(np.arctan((road_centre(x + 0.01) - road_centre(x - 0.01)) / 0.02))
        return np.column_stack([x, road_centre(x), np.full_like(x, 1.7)]) + bump(t), _looking(sway(t), heading)

    return route


def _looking(angles_deg: Array, heading_deg: Array) -> Rotation:
    body = Rotation.from_euler("ZYX", angles_deg + np.outer(heading_deg, (1, 0, 0)), degrees=True)
    return body * Rotation.from_matrix(R_BODY_OPTICAL)


def _wobble(rng: Generator, amplitude: Triple, hertz: float) -> Callable[[Array], Array]:
    """A smooth random 3-vector of time, with a little vibration on top."""
    frequency = 2 * np.pi * hertz * np.array([1, 2.1, 4.3, 17]) * rng.uniform(0.75, 1.25, (3, 4))
    weight = np.outer(amplitude, [0.72, 0.22, 0.06, 0.003])
    phase = rng.uniform(0, 2 * np.pi, (3, 4))
    return lambda t: (weight * np.sin(frequency * t[:, None, None] + phase)).sum(-1)


def paced(route: Route, seconds: float, stops: tuple[tuple[float, float], ...], speed: float) -> Route:
    """The route at `speed` times its own pace, easing into a halt over each (from, to) in `stops`."""
    step_s, easing_s = 1e-4, 0.7
    clock = np.arange(-1, seconds + 1, step_s)
    pace = np.ones_like(clock)
    for start, end in stops:
        outside = np.clip(np.maximum(start - clock, clock - end) / easing_s, 0, 1)
        pace *= outside**2 * (3 - 2 * outside)
    along = np.cumsum(pace) * step_s
    along += (speed - 1) * (along - np.interp(0, clock, along))  # every speed starts from the same place
    return lambda t: route(np.interp(t, clock, along))


def mounted(route: Route, T_left_sensor: Array) -> Route:
    """The route of a sensor that is fixed to the left camera."""

    def poses(t: Array) -> tuple[Array, Rotation]:
        position, rotation = route(t)
        return position + rotation.apply(T_left_sensor[:3, 3]), rotation * Rotation.from_matrix(T_left_sensor[:3, :3])

    return poses


def imu_readings(route: Route, t: Array, rng: Generator) -> tuple[Array, Array]:
    """Gyroscope and accelerometer (n, 3) of a phone-grade IMU, with bias and white noise."""
    h = 0.005
    (p0, r0), (p1, r1), (p2, r2) = route(t - h), route(t), route(t + h)
    gyro = (r0.inv() * r2).as_rotvec() / (2 * h)
    accel = r1.inv().apply((p0 - 2 * p1 + p2) / h**2 + (0, 0, GRAVITY))
    gyro += rng.normal(0, 0.005, 3) + rng.normal(0, 0.003, gyro.shape)
    return gyro, accel + rng.normal(0, 0.05, 3) + rng.normal(0, 0.04, accel.shape)


def cheapened(readings: Array, t: Array, rng: Generator) -> Array:
    """Gyroscope and accelerometer (n, 6) with gain errors, large biases that wander, and the vibration of motors."""
    bias, walk, vibration = np.repeat([(0.03, 0.1), (5e-4, 5e-3), (0.02, 0.4)], 3, axis=1)  # the walk is per √s
    steps = rng.normal(0, walk, readings.shape) * np.sqrt(np.gradient(t))[:, None]
    tones = np.sin(2 * np.pi * rng.uniform(35, 90, (3, 1)) * t[:, None, None] + rng.uniform(0, 2 * np.pi, (3, 6)))
    return readings * rng.normal(1, 0.005, 6) + rng.normal(0, bias) + steps.cumsum(0) + vibration * tones.sum(1)
