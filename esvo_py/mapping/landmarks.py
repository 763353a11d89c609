"""The map's landmarks: short pieces of edge in the world, each anchored where it was first seen.

A landmark lies at `origin + (ray + shift * across) / rho`. Its place along the edge is unobservable, and stays fixed.
The edge runs on in the direction `along + turn * across`, while rho changes by `slope`.
"""

import math

import numpy as np

from esvo_py.data import EDGE, Array
from esvo_py.numerics import edges as e
from esvo_py.numerics.edges import rotate
from esvo_py.numerics.jit import inline, kernel

LANDMARK = np.dtype(
    [
        *((name, "f8", 3) for name in ("origin", "ray", "across", "along")),
        *((name, "f8") for name in ("shift", "rho", "lag", "turn", "slope")),
        ("matched_rho", "f8"),  # what block matching said, and with what inverse variance
        ("matched_weight", "f8"),
        ("weight", "f8"),  # as in an EdgeMap
        ("covariance", "f8", 3),  # of shift, of shift with rho, of rho
        ("direction", "f8", 5),  # normal equations of turn and slope: three of the matrix, two of the right side
        ("health", "i8"),  # rises with each keyframe that confirms the landmark; a slot under 1 is free
        ("confirmed", "i8"),  # by how many keyframes
        ("trusted", "i8"),  # its depth is certain, and like that of its neighbours
    ]
)
SUM_FIELDS = e.EVENT_SUMS.itemsize // 4  # all are float32
PROVEN = 3  # keyframes that must confirm a landmark before it counts as more than a stereo match
USUAL_LAG_PX = 0.25  # by which events trail their edge, since a pixel fires only after some change of contrast
VIEW_MARGIN = 0.15  # of the focal length; landmarks this far outside the image may enter it before the next map
TURN_WEIGHT = 1 / 0.2**2  # 1/rad²: the structure tensor gives an edge's direction to about 0.2 rad
DIRECTION_MEMORY = 0.95  # from observation to observation, so that early linearisations are forgotten


@inline
def to_camera(T_rect_world: Array, landmark: Array, offset: float) -> tuple[float, ...]:
    """In the axes of a camera `offset` metres along the rig: the landmark times rho, `across`, and the origin."""
    ox, oy, oz = rotate(T_rect_world, landmark["origin"][0], landmark["origin"][1], landmark["origin"][2])
    ox, oy, oz = ox + T_rect_world[0, 3] - offset, oy + T_rect_world[1, 3], oz + T_rect_world[2, 3]
    ax, ay, az = rotate(T_rect_world, landmark["across"][0], landmark["across"][1], landmark["across"][2])
    x, y, z = rotate(T_rect_world, landmark["ray"][0], landmark["ray"][1], landmark["ray"][2])
    shift, rho = landmark["shift"], landmark["rho"]
    return x + shift * ax + rho * ox, y + shift * ay + rho * oy, z + shift * az + rho * oz, ax, ay, az, ox, oy, oz


@inline
def tangent_in(
    T_rect_world: Array, landmark: Array, across: tuple[float, ...], origin: tuple[float, ...]
) -> tuple[float, float, float]:
    """How `to_camera`'s first result changes along the edge. `across` and `origin` are its other two."""
    x, y, z = rotate(T_rect_world, landmark["along"][0], landmark["along"][1], landmark["along"][2])
    turn, slope = landmark["turn"], landmark["slope"]
    x, y = x + turn * across[0] + slope * origin[0], y + turn * across[1] + slope * origin[1]
    return x, y, z + turn * across[2] + slope * origin[2]


@kernel
def carry(landmarks: Array, T: Array) -> None:
    """Moves all landmarks by a rigid transform of the world."""
    for landmark in landmarks:
        if landmark.health > 0:
            for v in (landmark.origin, landmark.ray, landmark.across, landmark.along):
                v[0], v[1], v[2] = rotate(T, v[0], v[1], v[2])
            for axis in range(3):
                landmark.origin[axis] += T[axis, 3]


def new_landmarks(
    rays: Array, normals: Array, rho: Array, rho_variance: Array, T_world_rect: Array, focal: float
) -> Array:
    """Landmarks from normalised image coordinates (n, 2), unit normals (n, 2) and inverse depths."""
    landmarks, R = np.zeros(len(rho), LANDMARK), T_world_rect[:3, :3]
    landmarks["origin"] = T_world_rect[:3, 3]
    landmarks["ray"] = rays @ R[:, :2].T + R[:, 2]
    landmarks["across"] = normals @ R[:, :2].T
    landmarks["along"] = normals[:, ::-1] * (-1, 1) @ R[:, :2].T
    landmarks["rho"] = landmarks["matched_rho"] = rho
    landmarks["matched_weight"] = 1 / rho_variance
    landmarks["covariance"][:, 0], landmarks["covariance"][:, 2] = (0.7 / focal) ** 2, rho_variance
    landmarks["lag"], landmarks["health"], landmarks["weight"] = USUAL_LAG_PX, 2, 1
    return landmarks


def positions(landmarks: Array, slots: Array) -> Array:
    """World coordinates of the landmarks in `slots`, (n, 3)."""
    origin, ray, across, shift, rho = (landmarks[name][slots] for name in ("origin", "ray", "across", "shift", "rho"))
    return origin + (ray + shift[:, None] * across) / rho[:, None]


@kernel
def add_sums(totals: Array, slots: Array, sums: Array, left_out: Array) -> None:
    """`totals[:, slots] += sums`, ten times as fast, but for those `left_out`."""
    for side in range(2):
        total, more = totals[side].view(np.float32), sums[side].view(np.float32)
        for i in range(len(slots)):
            for field in range(0 if left_out[i] else SUM_FIELDS):
                total[slots[i] * SUM_FIELDS + field] += more[i * SUM_FIELDS + field]


@kernel
def view(landmarks: Array, T_rect_world: Array, pinhole: Array) -> tuple[Array, Array]:
    """The slots of the landmarks in or near the left camera's view, and their rows of an EdgeMap."""
    focal = pinhole[0]
    left, top = -pinhole[1] / focal - VIEW_MARGIN, -pinhole[2] / focal - VIEW_MARGIN
    right, bottom = (pinhole[4] - pinhole[1]) / focal + VIEW_MARGIN, (pinhole[5] - pinhole[2]) / focal + VIEW_MARGIN
    slots, edges, n = np.empty(len(landmarks), np.int64), np.empty(len(landmarks), EDGE), 0
    for slot in range(len(landmarks)):
        landmark = landmarks[slot]
        if landmark.health < 1:
            continue
        x, y, z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world, landmark, 0.0)
        x, y, rho = x / z, y / z, landmark.rho / z
        if not (z > 0.05 and left < x < right and top < y < bottom):
            continue
        dx, dy, dz = tangent_in(T_rect_world, landmark, (ax, ay, az), (ox, oy, oz))
        nx, ny = dy - y * dz, x * dz - dx
        length = math.sqrt(nx * nx + ny * ny) + 1e-9
        nx, ny = nx / length, ny / length
        by_shift = (nx * (ax - x * az) + ny * (ay - y * az)) * focal / z
        by_rho = (nx * (ox - x * oz) + ny * (oy - y * oz)) * focal / z
        c = landmark.covariance
        edges[n].x, edges[n].y, edges[n].rho, edges[n].nx, edges[n].ny = x, y, rho, nx, ny
        edges[n].slope, edges[n].lag = (landmark.slope - rho * dz) / length, landmark.lag
        edges[n].variance = by_shift * (by_shift * c[0] + 2 * by_rho * c[1]) + by_rho * by_rho * c[2]
        edges[n].rho_variance = c[2] * ((1 - rho * oz) / z) ** 2
        slots[n], edges[n].weight = slot, landmark.weight
        n += 1
    return slots[:n], edges[:n]


@kernel
def refine_directions(
    landmarks: Array, slots: Array, seen: Array, sums: Array, T_rect_world: Array, side: int, pinhole: Array
) -> None:
    """Refines each edge's direction in space from how its events' distances grow along it in one camera."""
    for i in range(len(slots)):
        landmark, count = landmarks[slots[i]], sums[i].count
        if count < 3:
            continue
        spread = sums[i].ss - sums[i].s ** 2 / count + 1e-6
        tilt = (sums[i].rs - sums[i].r * sums[i].s / count) / spread
        weight = 1 / (e.EVENT_VARIANCE / spread + 0.03**2)
        nx, ny = seen[i].nx + tilt * seen[i].ny, seen[i].ny - tilt * seen[i].nx

        # The edge must lie in the plane through the camera and the line that the events drew.
        x, y, z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world, landmark, side * pinhole[3])
        dx, dy, dz = rotate(T_rect_world, landmark.along[0], landmark.along[1], landmark.along[2])
        nz = -(nx * x + ny * y) / z
        by_turn, by_slope = (nx * ax + ny * ay + nz * az) / z, (nx * ox + ny * oy + nz * oz) / z
        residual = (nx * dx + ny * dy + nz * dz) / z
        d = landmark.direction
        d[0] = DIRECTION_MEMORY * d[0] + weight * by_turn * by_turn
        d[1] = DIRECTION_MEMORY * d[1] + weight * by_turn * by_slope
        d[2] = DIRECTION_MEMORY * d[2] + weight * by_slope * by_slope
        d[3] = DIRECTION_MEMORY * d[3] - weight * by_turn * residual
        d[4] = DIRECTION_MEMORY * d[4] - weight * by_slope * residual
        turns, slopes = d[0] + TURN_WEIGHT, d[2] + 1 / landmark.rho**2  # surfaces lean by about 45 degrees
        determinant = turns * slopes - d[1] * d[1]
        landmark.turn = (slopes * d[3] - d[1] * d[4]) / determinant
        landmark.slope = (turns * d[4] - d[1] * d[3]) / determinant
