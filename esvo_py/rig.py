"""A calibrated stereo rig, and the ideal side-by-side pair that rectification makes of it."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import CalibrationError

MAX_SIDE_PX = 2048
MAX_GROWTH = 1.4  # of the rectified image over the sensor, for wide lenses
DISTORTION_COUNTS = {"radtan": (4, 5, 8), "equidistant": (4,)}


@dataclass(frozen=True, eq=False)
class Camera:
    """One camera's sensor and lens."""

    size: tuple[int, int]  # width, height
    K: Array
    model: str  # "radtan" or "equidistant"
    distortion: Array  # in OpenCV's order

    def __post_init__(self) -> None:
        if not all(16 <= side <= MAX_SIDE_PX for side in self.size):
            raise CalibrationError(
                f"the sensor is {self.size[0]}x{self.size[1]}; each side must be 16 to {MAX_SIDE_PX} px"
            )
        if len(self.distortion) not in DISTORTION_COUNTS.get(self.model, ()):
            raise CalibrationError(
                f"the lens is {self.model} with {len(self.distortion)} coefficients; "
                "calibrate as radtan (4, 5 or 8) or equidistant (4)"
            )
        if not (
            np.isfinite(self.K).all() and np.isfinite(self.distortion).all() and min(self.K[0, 0], self.K[1, 1]) > 1
        ):
            raise CalibrationError("the camera matrix or the distortion is empty or not finite; calibrate the camera")

    def undistort(self, pixels: Array) -> Array:
        """Normalised image coordinates (n, 2) of sensor pixels (n, 2)."""
        points = np.asarray(pixels, float).reshape(-1, 1, 2)
        until = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 40, 1e-6)
        if self.model == "equidistant":
            return cv2.fisheye.undistortPoints(points, self.K, self.distortion, criteria=until).reshape(-1, 2)
        iterate = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # one function since OpenCV 5
        return np.reshape(iterate(points, self.K, self.distortion, R=None, P=None, criteria=until), (-1, 2))

    def to_rectified(self, R_rect: Array, K_rect: Array) -> Array:
        """The rectified (u, v) of every sensor pixel, shape (height, width, 2)."""
        width, height = self.size
        step = 4 if width * height > 200_000 else 1  # a large sensor's map is smooth enough to interpolate
        xs, ys = (np.arange(-1, side // step + 2) * step + (step - 1) / 2 for side in self.size)
        rays = self.undistort(np.stack(np.meshgrid(xs, ys), -1))
        coarse = cv2.perspectiveTransform(rays.reshape(len(ys), len(xs), 2), K_rect @ R_rect).astype(np.float32)
        fine = cv2.resize(coarse, None, fx=step, fy=step, interpolation=cv2.INTER_LINEAR)
        return np.ascontiguousarray(fine[step : step + height, step : step + width])

    def from_rectified(self, R_rect: Array, K_rect: Array, size: tuple[int, int]) -> tuple[Array, Array]:
        """The sensor x and y of every rectified pixel, as `cv2.remap` takes them."""
        lens = cv2.fisheye if self.model == "equidistant" else cv2
        x, y = lens.initUndistortRectifyMap(self.K, self.distortion, R_rect, K_rect, size, cv2.CV_32FC1)
        return x, y


@dataclass(frozen=True, eq=False)
class Rectified:
    """Two equal pinhole cameras, the right one `baseline_m` along the left one's x axis."""

    size: tuple[int, int]  # width, height
    K: Array
    baseline_m: float
    R_rect: tuple[Array, Array]  # from each camera as calibrated to its rectified frame

    @property
    def focal_times_baseline(self) -> float:
        """Disparity in pixels times depth in metres."""
        return float(self.K[0, 0] * self.baseline_m)

    @cached_property
    def T_left_rect(self) -> Array:
        """From the rectified left camera to the left camera as calibrated."""
        T = np.eye(4)
        T[:3, :3] = self.R_rect[0].T
        return T

    @cached_property
    def pinhole(self) -> Array:
        """For kernels: focal length, cx, cy, baseline, width, height."""
        return np.array([self.K[0, 0], self.K[0, 2], self.K[1, 2], self.baseline_m, *self.size])


@dataclass(frozen=True, eq=False)
class Rig:
    """Two event cameras and, if its mounting is known, an IMU."""

    left: Camera
    right: Camera
    T_right_left: Array
    T_left_imu: Array | None = None
    imu_shift_s: float = 0.0  # Kalibr's timeshift_cam_imu: IMU time is camera time plus this

    def __post_init__(self) -> None:
        for name, T in (("left-to-right", self.T_right_left), ("IMU", self.T_left_imu)):
            if T is not None and not _is_rigid(T):
                raise CalibrationError(f"the {name} transform is not a rotation and a translation; check its values")
        for K, (width, height) in ((camera.K, camera.size) for camera in self.cameras):
            if not (0 <= K[0, 2] <= width and 0 <= K[1, 2] <= height):
                raise CalibrationError(
                    f"the principal point ({K[0, 2]:.1f}, {K[1, 2]:.1f}) lies outside the {width}x{height} sensor; "
                    "give this camera's calibration, at this resolution"
                )
        if not 1e-3 <= self.baseline_m <= 10:
            raise CalibrationError(f"the baseline is {self.baseline_m:g} m; expected 0.001 to 10, in metres")

    @property
    def cameras(self) -> tuple[Camera, Camera]:
        """Left, then right."""
        return self.left, self.right

    @property
    def baseline_m(self) -> float:
        """The distance between the cameras."""
        return float(np.linalg.norm(self.T_right_left[:3, 3]))

    @cached_property
    def rectified(self) -> Rectified:
        """Rows run along the baseline, so a vertical pair is turned on its side. The focal length is kept."""
        R = self.T_right_left[:3, :3]
        along = -R.T @ self.T_right_left[:3, 3] / self.baseline_m
        down = np.cross(R[2] + (0, 0, 1), along)
        if np.linalg.norm(down) < 1:
            raise CalibrationError("the cameras do not look the same way from side by side; check the extrinsics")
        down /= np.linalg.norm(down)
        R_left = np.array([along, down, np.cross(along, down)])

        focal = float(np.mean([camera.K.diagonal()[:2] for camera in self.cameras]))
        edge_middles = np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)]) * np.subtract(self.left.size, 1)
        reach = focal * cv2.perspectiveTransform(self.left.undistort(edge_middles)[None], R_left)[0]
        extent = np.minimum(np.ptp(reach, axis=0), MAX_GROWTH * np.abs(R_left[:2, :2]) @ self.left.size)
        size = np.rint(extent).astype(int) + 1
        cx, cy = (size - 1 - reach.min(0) - reach.max(0)) / 2
        K = np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]])
        return Rectified((int(size[0]), int(size[1])), K, self.baseline_m, (R_left, R_left @ R.T))


def _is_rigid(T: Array) -> bool:
    if T.shape != (4, 4) or not np.isfinite(T).all():
        return False
    R = T[:3, :3]
    return bool(np.allclose(R @ R.T, np.eye(3), atol=5e-3) and np.linalg.det(R) > 0)
