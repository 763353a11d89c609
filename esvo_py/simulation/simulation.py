"""A sequence and a seed, as a recording in memory with its truth.

The figures in docs/ depend on the order of the random draws. Whatever is added must draw after them or apart from them.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from math import ceil

import cv2
import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from esvo_py.data import IMU, LEFT, RIGHT, Array, Chunk
from esvo_py.errors import SettingsError
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rectified, Rig
from esvo_py.simulation.movers import Board, People
from esvo_py.simulation.paths import GRAVITY, cheapened, imu_readings, mounted, paced
from esvo_py.simulation.render import Renderer, mipmaps, ray_depth
from esvo_py.simulation.sensor import Sensor
from esvo_py.simulation.sequences import RigDesign, Sequence

START_US = 1_700_000_000_000_000  # a wall clock's large stamps, as real drivers give
CHUNK_MS, TICK_MS = 100, 5


class Simulation:
    """`rig` is the calibration as a user has it, `true_rig` the exact one, `truth` the left camera's TUM rows."""

    def __init__(self, sequence: Sequence, seed: int = 0) -> None:
        if seed < 0:
            raise SettingsError(f"the seed is {seed}; expected 0 or more")
        rng = np.random.default_rng(seed)
        self.sequence = sequence
        self.duration_ms = ceil(round(sequence.seconds * 1000) / CHUNK_MS) * CHUNK_MS
        self._cameras, T_right_left = _assemble(sequence.rig, rng)
        route = paced(sequence.path(rng), sequence.seconds, sequence.stops, sequence.speed)
        pitch = transform(Rotation.from_euler("x", sequence.right_pitch_deg, degrees=True).as_matrix())
        self._routes = [mounted(route, T) for T in (np.eye(4), np.linalg.inv(pitch @ T_right_left))]
        self._scene = sequence.scene(rng)
        self.rectangles = np.array(self._scene.rectangles)
        *self._sensor_rngs, mover_rng, fault_rng, people_rng, imu_rng = rng.spawn(6)
        self._board = Board(self._cameras[LEFT], sequence.mover_share, mover_rng)
        self._people = People(sequence.people, people_rng)

        ticks_ms = np.arange(0, self.duration_ms + TICK_MS, TICK_MS)
        positions, rotations = route(ticks_ms / 1000)
        self.truth = np.column_stack([ticks_ms / 1000 + START_US / 1e6, positions, rotations.as_quat()])
        R_left_imu = Rotation.from_euler("xyz", sequence.imu_euler_deg, degrees=True).as_matrix()
        T_left_imu = transform(R_left_imu, np.array(sequence.imu_offset_m))
        imu = np.empty(len(ticks_ms), IMU)
        imu["t"] = START_US + 1000 * ticks_ms
        readings = np.hstack(imu_readings(mounted(route, T_left_imu), ticks_ms / 1000, rng))
        if sequence.cheap_imu:
            readings = cheapened(readings, ticks_ms / 1000, imu_rng)
        imu["gyro"], imu["accel"] = np.hsplit(readings, 2)
        self.imu = _with_fault(imu[1:], sequence.imu_fault, fault_rng)

        self.true_rig = Rig(self._cameras[LEFT], self._cameras[RIGHT], pitch @ T_right_left, T_left_imu)
        left, right = (_as_calibrated(camera, sequence.calibration_error_px, rng) for camera in self._cameras)
        self.rig = Rig(left, right, T_right_left, T_left_imu)

    def chunks(self) -> Iterator[Chunk]:
        """Renders the recording, CHUNK_MS at a time. Every call gives the same one."""
        textures = mipmaps(self._scene.textures + self._board.scene.textures + self._people.scene.textures)
        streams = [self._events(side, Renderer(self._cameras[side], *textures)) for side in (LEFT, RIGHT)]
        with ThreadPoolExecutor(2) as pool:
            for start_us in range(START_US, START_US + 1000 * self.duration_ms, 1000 * CHUNK_MS):
                left, right = pool.map(lambda stream: next(stream), streams)
                until_us = start_us + 1000 * CHUNK_MS
                first, last = np.searchsorted(self.imu["t"], (start_us, until_us))
                yield Chunk(left, right, self.imu[first:last], until_us)

    def true_depth(self, t_us: int, rectified: Rectified) -> Array:
        """The depth (height, width) in metres that the rectified left camera sees; infinite for the sky."""
        t = np.array([(t_us - START_US) / 1e6])
        position, rotation = self._routes[LEFT](t)
        pixels = np.stack(np.meshgrid(np.arange(rectified.size[0]), np.arange(rectified.size[1])), -1)
        rays = (pixels - rectified.K[:2, 2]) / rectified.K.diagonal()[:2]
        rectangles = np.concatenate([self.rectangles, self.movers(t)[0]])
        return ray_depth(rectangles, position[0], rotation.as_matrix()[0] @ rectified.R_rect[LEFT].T, rays)

    def movers(self, t: Array) -> Array:
        """The moving rectangles (n, k, 3, 3) in the world, at n times in seconds from the start."""
        return np.concatenate([self._board.at(t, *self._routes[LEFT](t)), self._people.at(t)], axis=1)

    def _events(self, side: int, renderer: Renderer) -> Iterator[Array]:
        sequence = self.sequence
        first = next(self._log_images(side, renderer, np.zeros(1)))
        sensor = Sensor(sequence.pixels, first, deepcopy(self._sensor_rngs[side]))
        frames = ceil(sequence.frames_per_s * max(sequence.speed, 1) * CHUNK_MS / 1000)
        for start_ms in range(0, self.duration_ms, CHUNK_MS):
            times = np.linspace(start_ms, start_ms + CHUNK_MS, frames + 1)[1:] / 1000
            blind = np.array([any(start < t <= end for start, end in sequence.blackouts) for t in times])
            events = sensor.record(times, self._log_images(side, renderer, times), blind)
            events["t"] += START_US
            yield events

    def _log_images(self, side: int, renderer: Renderer, times: Array) -> Iterator[Array]:
        seen = times - side * self.sequence.right_lag_s
        positions, rotations = self._routes[side](seen)
        for t, position, R, movers in zip(times, positions, rotations.as_matrix(), self.movers(seen)):
            rectangles = np.concatenate([self.rectangles, movers])
            gains = np.ones(len(rectangles))
            gains[2::4] = np.exp(self.sequence.pixels.flicker * np.sin(2 * np.pi * 100 * t))
            gains *= np.prod([factor for start, factor in self.sequence.light_steps if t > start])
            image, blur_px = renderer.image(rectangles, gains, position, R), self.sequence.pixels.blur_px
            yield np.log(cv2.GaussianBlur(image, (0, 0), blur_px) if blur_px else image)


def _assemble(design: RigDesign, rng: Generator) -> tuple[list[Camera], Array]:
    """Two cameras and T_right_left, each a little off its nominal value as in a real rig."""
    cameras = []
    for _ in (LEFT, RIGHT):
        fx, fy = design.focal_px * rng.normal(1, 0.002, 2)
        cx, cy = design.size * rng.normal(0.5, 0.01, 2)
        K = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        cameras.append(Camera(design.size, K, design.model, design.distortion * rng.normal(1, 0.05, 4)))
    offset = design.baseline_m * (rng.normal(0, 0.008, 3) - design.towards_right)
    return cameras, transform(Rotation.from_rotvec(rng.normal(0, 0.01, 3)).as_matrix(), offset)


def _as_calibrated(camera: Camera, error_px: float, rng: Generator) -> Camera:
    K = camera.K.copy()
    K[[0, 1, 0, 1], [0, 1, 2, 2]] += error_px * rng.choice((-1, 1), 4) * (1, 1, 0.5, 1)
    return replace(camera, K=K)


def _with_fault(imu: Array, fault: str | None, rng: Generator) -> Array:
    if fault == "stops":
        return imu[: len(imu) // 2]
    if fault == "spikes":  # twice a second, at a sensor's full scale
        spikes = imu[99::100]
        spikes["gyro"], spikes["accel"] = rng.choice((-1, 1), (2, len(spikes), 3)) * [[[35.0]], [[16 * GRAVITY]]]
    elif fault == "axes":  # x and z negated, as between DAVIS drivers
        imu["gyro"], imu["accel"] = imu["gyro"] * (-1, 1, -1), imu["accel"] * (-1, 1, -1)
    elif fault == "units":
        imu["gyro"], imu["accel"] = np.degrees(imu["gyro"]), imu["accel"] / GRAVITY
    return imu
