"""Rotations and rigid transforms, one at a time. SciPy's are made for batches and cost twenty times as much here."""

import math

import cv2
import numpy as np

from esvo_py.data import Array

# Body axes are x forward, y left, z up; optical axes are x right, y down, z forward (REP 103).
R_BODY_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def skew(v: Array) -> Array:
    """The matrix that takes the cross product with `v`."""
    x, y, z = v.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def rotation(vector: Array) -> Array:
    """The matrix of a rotation vector."""
    return cv2.Rodrigues(vector)[0]


def rotation_vector(R: Array) -> Array:
    """Axis times angle."""
    q = quaternion(R)
    sine = math.hypot(*q[:3])
    return q[:3] * (2 * math.atan2(sine, q[3]) / sine if sine else 0.0)


def rotation_between(a: Array, b: Array) -> Array:
    """The smallest rotation that turns direction `a` into direction `b`."""
    axis = np.cross(a, b)
    sine = np.linalg.norm(axis)
    if sine == 0:
        axis = np.cross(a, np.eye(3)[np.abs(a).argmin()])
    return rotation(axis / np.linalg.norm(axis) * math.atan2(sine, a @ b))


def quaternion(R: Array) -> Array:
    """x, y, z, w, with w not negative."""
    (a, b, c), (d, e, f), (g, h, i) = R.tolist()
    multiples = (
        (1 + a - e - i, b + d, c + g, h - f),
        (b + d, 1 - a + e - i, f + h, c - g),
        (c + g, f + h, 1 - a - e + i, d - b),
        (h - f, c - g, d - b, 1 + a + e + i),
    )
    q = multiples[max(range(4), key=lambda k: multiples[k][k])]  # the one furthest from zero
    return np.array(q) / math.copysign(math.hypot(*q), q[3])


def from_quaternion(q: Array) -> Array:
    """The matrix of x, y, z, w."""
    q = np.asarray(q, float) / np.linalg.norm(q)
    S = skew(q[:3])
    return np.eye(3) + 2 * q[3] * S + 2 * S @ S


def transform(R: Array, translation: Array | float = 0.0) -> Array:
    """The 4x4 matrix that rotates and then translates."""
    T = np.zeros((4, 4))
    T[:3, :3], T[:3, 3], T[3, 3] = R, translation, 1
    return T


def inverse(T: Array) -> Array:
    """The inverse of a rigid transform."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z) = T[:3].tolist()  # half the time of NumPy's slices and products
    first, second, third = -a * x - d * y - g * z, -b * x - e * y - h * z, -c * x - f * y - i * z
    return np.array((a, d, g, first, b, e, h, second, c, f, i, third, 0.0, 0.0, 0.0, 1.0)).reshape(4, 4)


def moved(T: Array, step: Array) -> Array:
    """Pose `T` after a small step (translation, rotation vector) in its own frame."""
    return T @ transform(rotation(step[3:]), step[:3])


def adjoint(T_a_b: Array) -> Array:
    """The matrix (6, 6) that takes a twist or a small step of a rigid body from frame b to frame a."""
    A = np.zeros((6, 6))
    A[:3, :3] = A[3:, 3:] = T_a_b[:3, :3]
    A[:3, 3:] = skew(T_a_b[:3, 3]) @ T_a_b[:3, :3]
    return A


def rigid(T: Array) -> Array:
    """`T` without the rounding errors that would otherwise grow when it is fed back."""
    return transform(from_quaternion(quaternion(T[:3, :3])), T[:3, 3])


def apply(T: Array, points: Array) -> Array:
    """Transforms points of shape (n, 3)."""
    return points @ T[:3, :3].T + T[:3, 3]


def rotate_twist(R: Array, twist: Array) -> Array:
    """Linear and angular velocity in other axes."""
    return (twist.reshape(2, 3) @ R.T).ravel()
