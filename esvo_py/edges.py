"""Pairs events with the map's edges. The tracker and the mapper both measure through this file.

An edge is a few pixels of a line in space. An event says where the edge was along its normal at the event's own time,
and nothing about the direction along it.
"""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.jit import inline, kernel

# Columns of `EdgeMap.edges`.
X, Y, RHO = 0, 1, 2  # normalised image coordinates and inverse depth
NX, NY = 3, 4  # the unit normal, towards the bright side
SLOPE = 5  # change of RHO per unit of normalised length along the tangent (-NY, NX)
LAG = 6  # pixels by which events trail the edge, as a pixel needs some contrast before it fires
VARIANCE, RHO_VARIANCE = 7, 8  # of the position along the normal, in pixels squared, and of RHO
SAY = 9  # up to 1: how much the edge may pull on the pose
EDGE_COLUMNS = 10

# Columns of `project`'s result; they reuse RHO, NX and NY. RHO is negative for an edge that is out of view.
U, V, FLOW_U, FLOW_V = 0, 1, 5, 7

# Columns of the sums that `observe` keeps for each edge: r is an event's distance from the edge, s its place along it.
COUNT, SUM_R, SUM_RR, SUM_T, SUM_POLARITY, SUM_S, SUM_SS, SUM_RS, BY_CHANCE = range(9)
SUM_COLUMNS = 9

MISALIGNMENT_TERMS = 8
COLUMN_SHIFT, YAW, PITCH, ROW_SHIFT = 0, 2, 3, 5  # the terms that move the centre of the right image
HALF_LENGTH_PX = 2.5
EVENT_VARIANCE = 0.55**2  # of one event about its edge, in pixels squared
CELL_PX = 8
LONGEST_SWEEP_PX = 40.0


@inline
def misalignment_basis(x: float, y: float, nx: float, ny: float, flow: float) -> tuple[float, ...]:
    """How far each term moves a right-camera edge along (nx, ny), given its flow that way in pixels a second.

    The terms are errors of cx, fx, yaw, pitch, roll, cy and fy, in pixels, and the camera's delay, in milliseconds.
    """
    nx, ny = np.float64(nx), np.float64(ny)  # a tuple that is indexed needs one type
    outward = nx * x + ny * y
    return nx, nx * x, nx + outward * x, ny + outward * y, ny * x - nx * y, ny, ny * y, -1e-3 * flow


@inline
def misalignment_shift(terms: Array, x: float, y: float, nx: float, ny: float, flow: float) -> float:
    """The sum of all terms, in pixels along (nx, ny)."""
    b = misalignment_basis(x, y, nx, ny, flow)
    shift = terms[0] * b[0] + terms[1] * b[1] + terms[2] * b[2] + terms[3] * b[3]
    return shift + terms[4] * b[4] + terms[5] * b[5] + terms[6] * b[6] + terms[7] * b[7]


@inline
def pose_jacobian(x: float, y: float, rho: float, nx: float, ny: float, offset: float) -> tuple[float, ...]:
    """How an edge moves along its normal, in normalised units, when the rig moves in its own frame.

    (x, y) and `rho` are as seen by a camera that sits `offset` metres along the rig's x axis.
    """
    nx, ny = np.float64(nx), np.float64(ny)  # a tuple that is indexed needs one type
    nz = -(nx * x + ny * y)
    x += offset * rho
    return -nx * rho, -ny * rho, -nz * rho, ny - nz * y, nz * x - nx, nx * y - ny * x


@inline
def rotate(T: Array, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Applies the rotation part of T."""
    return (
        T[0, 0] * x + T[0, 1] * y + T[0, 2] * z,
        T[1, 0] * x + T[1, 1] * y + T[1, 2] * z,
        T[2, 0] * x + T[2, 1] * y + T[2, 2] * z,
    )


@kernel
def project(edges: Array, T_rect_map: Array, twist: Array, side: int, pinhole: Array, misalignment: Array) -> Array:
    """Where one camera sees each edge, in pixels, and how fast it moves there. `twist` is in the rectified frame."""
    focal, cx, cy, offset = pinhole[0], pinhole[1], pinhole[2], side * pinhole[3]
    tx, ty, tz = T_rect_map[0, 3] - offset, T_rect_map[1, 3], T_rect_map[2, 3]
    seen = np.empty((len(edges), 8), np.float32)
    for i in range(len(edges)):
        rho, slope = edges[i, RHO], edges[i, SLOPE]
        px, py, pz = rotate(T_rect_map, edges[i, X], edges[i, Y], 1.0)
        dx, dy, dz = rotate(T_rect_map, -edges[i, NY], edges[i, NX], 0.0)
        scale = 1 / max(pz + rho * tz, 1e-3)
        x, y, rho = (px + rho * tx) * scale, (py + rho * ty) * scale, rho * scale
        dz += slope * tz
        nx, ny = dy + slope * ty - y * dz, x * dz - dx - slope * tx
        length = 1 / math.sqrt(nx * nx + ny * ny + 1e-12)

        along_x, along_y = pose_jacobian(x, y, rho, 1.0, 0.0, offset), pose_jacobian(x, y, rho, 0.0, 1.0, offset)
        flow_u = flow_v = 0.0
        for k in range(6):
            flow_u += focal * along_x[k] * twist[k]
            flow_v += focal * along_y[k] * twist[k]
        u = focal * x + cx + side * misalignment_shift(misalignment, x, y, 1.0, 0.0, flow_u)
        v = focal * y + cy + side * misalignment_shift(misalignment, x, y, 0.0, 1.0, flow_v)
        inside = 0 <= u < pinhole[4] and 0 <= v < pinhole[5] and scale < 10
        seen[i, U], seen[i, V], seen[i, RHO] = u, v, rho if inside else -1
        seen[i, NX], seen[i, NY], seen[i, LAG] = nx * length, ny * length, edges[i, LAG]
        seen[i, FLOW_U], seen[i, FLOW_V] = flow_u, flow_v
    return seen


@kernel
def index_cells(seen: Array, half_span_s: float, reach: float, pinhole: Array) -> tuple[Array, Array]:
    """Lists for each cell of the image the edges that pass within `reach` of it: starts, and edge numbers."""
    columns, rows = int(pinhole[4]) // CELL_PX + 1, int(pinhole[5]) // CELL_PX + 1
    boxes = np.zeros((len(seen), 4), np.int32)
    starts = np.zeros(columns * rows + 2, np.int32)
    for i in range(len(seen)):
        if seen[i, RHO] >= 0:
            nx, ny = abs(seen[i, NX]), abs(seen[i, NY])
            du = nx * reach + ny * HALF_LENGTH_PX + min(abs(seen[i, FLOW_U]) * half_span_s, LONGEST_SWEEP_PX)
            dv = ny * reach + nx * HALF_LENGTH_PX + min(abs(seen[i, FLOW_V]) * half_span_s, LONGEST_SWEEP_PX)
            boxes[i, 0] = max(int((seen[i, U] - du) / CELL_PX), 0)
            boxes[i, 1] = min(int((seen[i, U] + du) / CELL_PX) + 1, columns)
            boxes[i, 2] = max(int((seen[i, V] - dv) / CELL_PX), 0)
            boxes[i, 3] = min(int((seen[i, V] + dv) / CELL_PX) + 1, rows)
            for row in range(boxes[i, 2], boxes[i, 3]):
                for column in range(boxes[i, 0], boxes[i, 1]):
                    starts[row * columns + column + 2] += 1
    for cell in range(2, len(starts)):
        starts[cell] += starts[cell - 1]
    members = np.empty(starts[-1], np.int32)
    for i in range(len(seen)):
        for row in range(boxes[i, 2], boxes[i, 3]):
            for column in range(boxes[i, 0], boxes[i, 1]):
                members[starts[row * columns + column + 1]] = i
                starts[row * columns + column + 1] += 1
    return starts, members


@inline
def nearest(
    seen: Array, starts: Array, members: Array, pinhole: Array, event: tuple[float, ...], gate_px: float, doubt: float
) -> tuple[int, float, float]:
    """The nearest edge that could have made the event (u, v, t, polarity), or -1; and the offsets across and along it.

    An edge that moves towards its dark side makes ON events. The sign of a flow under `doubt` is not trusted.
    """
    u, v, t, polarity = event
    best, least, r, s = -1, np.float32(np.inf), np.float32(0), np.float32(0)
    if 0 <= u < pinhole[4] and 0 <= v < pinhole[5]:
        cell = int(v) // CELL_PX * (int(pinhole[4]) // CELL_PX + 1) + int(u) // CELL_PX
        for m in range(starts[cell], starts[cell + 1]):
            i = np.uint32(members[np.uint32(m)])
            nx, ny, flow_u, flow_v = seen[i, NX], seen[i, NY], seen[i, FLOW_U], seen[i, FLOW_V]
            du, dv = u - seen[i, U] - flow_u * t, v - seen[i, V] - flow_v * t
            across, along = nx * du + ny * dv - polarity * seen[i, LAG], nx * dv - ny * du
            cost = across * across + np.float32(0.25) * along * along
            possible = polarity * (nx * flow_u + ny * flow_v) < doubt
            if (cost < least) & (abs(across) < gate_px) & (abs(along) < np.float32(HALF_LENGTH_PX)) & possible:
                best, least, r, s = np.int64(i), cost, across, along
    return best, r, s


@kernel
def select(events: Array, at_s: float, span_s: float, most: int) -> Array:
    """Up to `most` of a Slice's events within a span about `at_s`, evenly picked and timed from `at_s`."""
    first, end = 0, len(events)
    while first < end and events[first, 2] < at_s - span_s / 2 - 1e-7:
        first += 1
    while first < end and events[end - 1, 2] >= at_s + span_s / 2 - 1e-7:
        end -= 1
    picked = np.empty((min(end - first, most), 4), np.float32)
    stride = (end - first) / max(len(picked), 1)
    for k in range(len(picked)):
        for column in range(4):
            picked[k, column] = events[first + int(k * stride), column]
        picked[k, 2] -= at_s
    return picked


@kernel
def observe(
    seen: Array, events: Array, gate_px: float, flow_doubt: float, decoys: int, pinhole: Array, sums: Array
) -> None:
    """Adds each event to the sums of its nearest edge. The events are timed from the moment of `seen`.

    Up to `decoys` events are paired once more after being moved aside, to tell how many would find an edge by chance.
    """
    if len(events) == 0:
        return
    starts, members = index_cells(seen, max(-events[0, 2], events[-1, 2]), gate_px + 0.3, pinhole)
    gate, doubt = np.float32(gate_px), np.float32(flow_doubt)
    decoy_every = len(events) // (decoys + 1) + 1
    for k in range(len(events) + len(events) // decoy_every):
        source, du, dv = k, np.float32(0), np.float32(0)
        if k >= len(events):
            source, du, dv = (k - len(events)) * decoy_every, np.float32(k % 2 * 12 - 6), np.float32((k & 2) * 5 - 5)
        t, polarity = events[source, 2], events[source, 3]
        event = events[source, 0] + du, events[source, 1] + dv, t, polarity
        i, r, s = nearest(seen, starts, members, pinhole, event, gate, doubt)
        if i >= 0 and k >= len(events):
            sums[i, BY_CHANCE] += decoy_every
        elif i >= 0:
            sums[i, COUNT] += 1
            sums[i, SUM_R] += r
            sums[i, SUM_RR] += r * r
            sums[i, SUM_T] += t
            sums[i, SUM_POLARITY] += polarity
            sums[i, SUM_S] += s
            sums[i, SUM_SS] += s * s
            sums[i, SUM_RS] += r * s
