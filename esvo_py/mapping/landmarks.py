"""The map's points: short pieces of edge in the world, each anchored where it was first seen.

A point lies at `origin + (ray + shift * across) / rho`. Its place along the edge cannot be observed, so it stays fixed.
The edge runs on in the direction `along + turn * across`, while rho changes by `slope`.
"""

import math

import numpy as np

from esvo_py.data import EDGE, Array
from esvo_py.numerics import edges as e
from esvo_py.numerics.edges import rotate
from esvo_py.numerics.jit import inline, kernel

POINT = np.dtype(
    [
        *((name, "f8", 3) for name in ("origin", "ray", "across", "along")),
        *((name, "f8") for name in ("shift", "rho", "lag", "turn", "slope")),
        ("matched_rho", "f8"),  # what block matching said, and with what inverse variance
        ("matched_weight", "f8"),
        ("say", "f8"),  # as in an EdgeMap
        ("covariance", "f8", 3),  # of shift, of shift with rho, of rho
        ("direction", "f8", 5),  # normal equations of turn and slope: three of the matrix, two of the right side
        ("health", "i8"),  # rises with each keyframe that confirms the point; a slot under 1 is free
        ("confirmed", "i8"),  # by how many keyframes
        ("trusted", "i8"),  # its depth is sure, and like that of its neighbours
    ]
)
SUM_FIELDS = e.EVENT_SUMS.itemsize // 4  # all are float32
USUAL_LAG_PX = 0.25
VIEW_MARGIN = 0.15  # of the focal length; points this far outside the image may enter it before the next map
TURN_WEIGHT = 1 / 0.2**2
DIRECTION_MEMORY = 0.95


@inline
def to_camera(T_rect_world: Array, point: Array, offset: float) -> tuple[float, ...]:
    """In the axes of a camera `offset` metres along the rig: the point times rho, `across`, and the origin."""
    ox, oy, oz = rotate(T_rect_world, point["origin"][0], point["origin"][1], point["origin"][2])
    ox, oy, oz = ox + T_rect_world[0, 3] - offset, oy + T_rect_world[1, 3], oz + T_rect_world[2, 3]
    ax, ay, az = rotate(T_rect_world, point["across"][0], point["across"][1], point["across"][2])
    x, y, z = rotate(T_rect_world, point["ray"][0], point["ray"][1], point["ray"][2])
    shift, rho = point["shift"], point["rho"]
    return x + shift * ax + rho * ox, y + shift * ay + rho * oy, z + shift * az + rho * oz, ax, ay, az, ox, oy, oz


def new_points(
    rays: Array, normals: Array, rho: Array, rho_variance: Array, T_world_rect: Array, focal: float
) -> Array:
    """Points from normalised image coordinates (n, 2), unit normals (n, 2) and inverse depths."""
    points, R = np.zeros(len(rho), POINT), T_world_rect[:3, :3]
    points["origin"] = T_world_rect[:3, 3]
    points["ray"] = rays @ R[:, :2].T + R[:, 2]
    points["across"] = normals @ R[:, :2].T
    points["along"] = normals[:, ::-1] * (-1, 1) @ R[:, :2].T
    points["rho"] = points["matched_rho"] = rho
    points["matched_weight"] = 1 / rho_variance
    points["covariance"][:, 0], points["covariance"][:, 2] = (0.7 / focal) ** 2, rho_variance
    points["lag"], points["health"], points["say"] = USUAL_LAG_PX, 2, 1
    return points


def positions(points: Array, slots: Array) -> Array:
    """World coordinates of the points in `slots`, (n, 3)."""
    origin, ray, across, shift, rho = (points[name][slots] for name in ("origin", "ray", "across", "shift", "rho"))
    return origin + (ray + shift[:, None] * across) / rho[:, None]


@kernel
def add_sums(totals: Array, slots: Array, sums: Array) -> None:
    """`totals[:, slots] += sums`, ten times as fast."""
    for side in range(2):
        total, more = totals[side].view(np.float32), sums[side].view(np.float32)
        for i in range(len(slots)):
            for field in range(SUM_FIELDS):
                total[slots[i] * SUM_FIELDS + field] += more[i * SUM_FIELDS + field]


@kernel
def view(points: Array, T_rect_world: Array, pinhole: Array) -> tuple[Array, Array]:
    """The slots of the points in or near the left camera's view, and their rows of an EdgeMap."""
    focal = pinhole[0]
    left, top = -pinhole[1] / focal - VIEW_MARGIN, -pinhole[2] / focal - VIEW_MARGIN
    right, bottom = (pinhole[4] - pinhole[1]) / focal + VIEW_MARGIN, (pinhole[5] - pinhole[2]) / focal + VIEW_MARGIN
    slots, edges, n = np.empty(len(points), np.int64), np.empty(len(points), EDGE), 0
    for slot in range(len(points)):
        point = points[slot]
        if point.health < 1:
            continue
        x, y, z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world, point, 0.0)
        x, y, rho = x / z, y / z, point.rho / z
        if not (z > 0.05 and left < x < right and top < y < bottom):
            continue
        dx, dy, dz = rotate(T_rect_world, point.along[0], point.along[1], point.along[2])
        dx, dy = dx + point.turn * ax + point.slope * ox, dy + point.turn * ay + point.slope * oy
        dz += point.turn * az + point.slope * oz
        nx, ny = dy - y * dz, x * dz - dx
        length = math.sqrt(nx * nx + ny * ny) + 1e-9
        nx, ny = nx / length, ny / length
        by_shift = (nx * (ax - x * az) + ny * (ay - y * az)) * focal / z
        by_rho = (nx * (ox - x * oz) + ny * (oy - y * oz)) * focal / z
        c = point.covariance
        edges[n].x, edges[n].y, edges[n].rho, edges[n].nx, edges[n].ny = x, y, rho, nx, ny
        edges[n].slope, edges[n].lag = (point.slope - rho * dz) / length, point.lag
        edges[n].variance = by_shift * (by_shift * c[0] + 2 * by_rho * c[1]) + by_rho * by_rho * c[2]
        edges[n].rho_variance = c[2] * ((1 - rho * oz) / z) ** 2
        slots[n], edges[n].weight = slot, point.say
        n += 1
    return slots[:n], edges[:n]


@kernel
def steer(
    points: Array, slots: Array, seen: Array, sums: Array, T_rect_world: Array, side: int, pinhole: Array
) -> None:
    """Refines each edge's direction in space from how its events' distances grow along it in one camera."""
    for i in range(len(slots)):
        point, count = points[slots[i]], sums[i].count
        if count < 3:
            continue
        spread = sums[i].ss - sums[i].s ** 2 / count + 1e-6
        tilt = (sums[i].rs - sums[i].r * sums[i].s / count) / spread
        weight = 1 / (e.EVENT_VARIANCE / spread + 0.03**2)
        nx, ny = seen[i].nx + tilt * seen[i].ny, seen[i].ny - tilt * seen[i].nx

        # The edge must lie in the plane through the camera and the line that the events drew.
        x, y, z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world, point, side * pinhole[3])
        dx, dy, dz = rotate(T_rect_world, point.along[0], point.along[1], point.along[2])
        nz = -(nx * x + ny * y) / z
        by_turn, by_slope = (nx * ax + ny * ay + nz * az) / z, (nx * ox + ny * oy + nz * oz) / z
        miss = (nx * dx + ny * dy + nz * dz) / z
        d = point.direction
        d[0] = DIRECTION_MEMORY * d[0] + weight * by_turn * by_turn
        d[1] = DIRECTION_MEMORY * d[1] + weight * by_turn * by_slope
        d[2] = DIRECTION_MEMORY * d[2] + weight * by_slope * by_slope
        d[3] = DIRECTION_MEMORY * d[3] - weight * by_turn * miss
        d[4] = DIRECTION_MEMORY * d[4] - weight * by_slope * miss
        turns, slopes = d[0] + TURN_WEIGHT, d[2] + 1 / point.rho**2  # surfaces lean by about 45 degrees
        determinant = turns * slopes - d[1] * d[1]
        point.turn = (slopes * d[3] - d[1] * d[4]) / determinant
        point.slope = (turns * d[4] - d[1] * d[3]) / determinant
