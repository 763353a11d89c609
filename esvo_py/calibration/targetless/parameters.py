"""The unknowns of a rig as one vector of changes to a guess, and how far a guess is usually off."""

from dataclasses import replace

import cv2
import numpy as np

from esvo_py.data import LEFT, RIGHT, Array
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.rig import Camera, Rig

LENS = np.arange(16).reshape(2, 8)  # of each camera: fx, fy, cx, cy, and the first four distortion coefficients
STEREO = np.arange(16, 22)  # T_right_left: translation in m, and a rotation vector in the right camera's axes
LAG = np.arange(22, 24)  # px by which each camera's events trail their edges
RIGHT_AHEAD = 24  # s by which the right camera's stamps are ahead, after the synchroniser's correction
VISUAL = 25  # the unknowns that edges depend on come first
MOUNTING = np.arange(25, 31)  # T_left_imu, as STEREO
IMU_SHIFT = 31  # s
GAINS = np.arange(32, 38)  # of the gyroscope's and the accelerometer's axes; estimated so that they bias nothing else
SIZE = 38

FOCAL_SIGMA, ASPECT_SIGMA, CENTRE_SIGMA = 0.05, 0.003, 0.03  # shares of the focal length, and of the sensor's width
DISTORTION_SIGMA = {"radtan": (0.2, 0.2, 0.003, 0.003), "equidistant": (0.1, 0.1, 0.1, 0.05)}
RULER_SIGMA, TURN_SIGMA_RAD = 0.03, 0.05  # the first is a share of the baseline
LAG_SIGMA_PX, RIGHT_AHEAD_SIGMA_S = 0.5, 0.005
LEVER_SIGMA_M, MOUNTING_SIGMA_RAD, IMU_SHIFT_SIGMA_S, GAIN_SIGMA = 0.05, 0.2, 0.05, 0.01


def prior_rows(guess: Rig) -> Array:
    """The matrix (SIZE, SIZE) that takes the changes to independent numbers of unit variance."""
    sigma = np.empty(SIZE)
    for lens, camera in zip(LENS, guess.cameras):
        focal, centre = camera.K[0, 0] * np.array([FOCAL_SIGMA, ASPECT_SIGMA]), CENTRE_SIGMA * camera.size[0]
        sigma[lens] = *focal, centre, centre, *DISTORTION_SIGMA[camera.model]
    sigma[STEREO] = np.repeat([RULER_SIGMA * guess.baseline_m, TURN_SIGMA_RAD], 3)
    sigma[MOUNTING] = np.repeat([LEVER_SIGMA_M, MOUNTING_SIGMA_RAD], 3)
    sigma[LAG], sigma[GAINS] = LAG_SIGMA_PX, GAIN_SIGMA
    sigma[RIGHT_AHEAD], sigma[IMU_SHIFT] = RIGHT_AHEAD_SIGMA_S, IMU_SHIFT_SIGMA_S
    rows = np.eye(SIZE)
    rows[LENS[:, 1], LENS[:, 0]] = -1  # pixels are square, so fy changes as fx does
    return rows / sigma[:, None]


def changed_rig(guess: Rig, change: Array) -> Rig:
    """The guess with these changes."""
    left, right = (changed_camera(guess.cameras[side], change[LENS[side]]) for side in (LEFT, RIGHT))
    T_left_imu = None if guess.T_left_imu is None else changed_transform(guess.T_left_imu, change[MOUNTING])
    T_right_left = changed_transform(guess.T_right_left, change[STEREO])
    return Rig(left, right, T_right_left, T_left_imu, guess.imu_shift_s + float(change[IMU_SHIFT]))


def changed_camera(camera: Camera, change: Array) -> Camera:
    """Takes the eight changes of one row of LENS."""
    K, distortion = camera.K.copy(), np.array(camera.distortion, float)
    K[[0, 1, 0, 1], [0, 1, 2, 2]] += change[:4]
    distortion[:4] += change[4:]
    return replace(camera, K=K, distortion=distortion)


def changed_transform(T: Array, change: Array) -> Array:
    """Takes a change of the translation, then one of the rotation."""
    return transform(rotation(change[3:]) @ T[:3, :3], T[:3, 3] + change[:3])


def project(camera: Camera, points: Array) -> tuple[Array, Array, Array]:
    """The sensor pixels (n, 2) of points (n, 3), with their derivatives by the point and by a row of LENS."""
    points, zero = np.ascontiguousarray(points, float)[None], np.zeros(3)
    if camera.model == "equidistant":
        pixels, jacobian = cv2.fisheye.projectPoints(points, zero, zero, camera.K, camera.distortion)
        by_point, by_lens = slice(11, 14), slice(0, 8)
    else:
        pixels, jacobian = cv2.projectPoints(points, zero, zero, camera.K, camera.distortion)
        by_point, by_lens = slice(3, 6), slice(6, 14)
    jacobian = jacobian.reshape(points.shape[1], 2, -1)
    return pixels.reshape(-1, 2), jacobian[..., by_point], jacobian[..., by_lens]
