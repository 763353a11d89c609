"""Pairs events with the map's edges. The tracker and the mapper both measure through this file.

An edge is a few pixels of a line in space. An event says where the edge was along its normal at the event's own time,
and nothing about the direction along it.
"""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import inline, kernel
from esvo_py.numerics.lanes import LANE_NUMBERS, WIDTH, load, total, where

# Where one camera sees an edge (u, v, in px) and how fast it moves there (px/s). rho is negative if it is out of view.
PROJECTION = np.dtype([(name, "<f4") for name in ("u", "v", "rho", "nx", "ny", "lag", "flow_u", "flow_v")])

# Sums over the events that `observe` pairs with an edge: r is an event's residual along the normal, s its place along
# the edge and t its time. `by_chance` counts the events that the edge's null probe found.
EVENT_SUMS = np.dtype([(name, "<f4") for name in ("count", "r", "rr", "t", "polarity", "s", "ss", "rs", "by_chance")])

MISALIGNMENT_TERMS = 9  # see `misalignment_basis`
COLUMN_SHIFT, COLUMN_SCALE, YAW, PITCH, ROLL, ROW_SHIFT, ROW_SCALE, DELAY, LAG_DIFFERENCE = range(MISALIGNMENT_TERMS)

LEAST_DISPARITY_PX = 1.5  # of a typical edge; below it, the usual error of a calibration is a tenth of the depth
HALF_LENGTH_PX = 2.5  # of an edge: short enough for a curve to be straight
EVENT_VARIANCE = 0.55**2  # px², of one event about its edge: the pixel's width and the scatter of its threshold
CELL_WIDTH_PX, CELL_HEIGHT_PX = 4, 8  # events are sorted into cells; those of one row of cells are read in one run
NULL_PROBE_PX = 3  # how far beyond the gate a null probe lies: clear of the edge's events, but in the same texture
LONGEST_SWEEP_PX = 40.0  # bounds the search, and so the time, when the flow is absurd


def rays(edges: Array) -> Array:
    """The normalised image coordinates (n, 2) of EDGE records."""
    return np.column_stack([edges["x"], edges["y"]])


def normals(edges: Array) -> Array:
    """The unit normals (n, 2) of EDGE or PROJECTION records."""
    return np.column_stack([edges["nx"], edges["ny"]])


def is_distant(rho: float, pinhole: Array) -> bool:
    """Whether stereo says so little of a scene at this inverse depth that a translation can pass for a turn."""
    return bool(rho * pinhole[0] * pinhole[3] < LEAST_DISPARITY_PX)


def centre_shift(misalignment: Array) -> Array:
    """How far the terms move the centre of the right image, (u, v) in pixels."""
    return np.array([misalignment[COLUMN_SHIFT] + misalignment[YAW], misalignment[ROW_SHIFT] + misalignment[PITCH]])


@kernel
def tiles_of(edges: Array, shape: tuple[int, ...], pinhole: Array) -> Array:
    """For EDGE records, flat indices into a grid of this shape over the left image; the nearest tile if outside."""
    tiles, across, down = np.empty(len(edges), np.int64), shape[1] / pinhole[4], shape[0] / pinhole[5]
    for i in range(len(edges)):
        column = min(max(int((edges[i].x * pinhole[0] + pinhole[1]) * across), 0), shape[1] - 1)
        tiles[i] = min(max(int((edges[i].y * pinhole[0] + pinhole[2]) * down), 0), shape[0] - 1) * shape[1] + column
    return tiles


@inline
def misalignment_basis(x: float, y: float, nx: float, ny: float, flow: float, polarity: float) -> tuple[float, ...]:
    """How far each term moves a right-camera edge along (nx, ny), given its flow that way in pixels a second.

    The terms are errors of cx, fx, yaw, pitch, roll, cy and fy, in pixels; the camera's delay, in milliseconds;
    and how many pixels more than the left camera's its events lag their edges.
    """
    nx, ny = 1.0 * nx, 1.0 * ny  # widens them: a tuple that is indexed needs one type
    outward = nx * x + ny * y
    yaw, pitch, roll = nx + outward * x, ny + outward * y, ny * x - nx * y
    return nx, nx * x, yaw, pitch, roll, ny, ny * y, -1e-3 * flow, 1.0 * polarity


@inline
def misalignment_shift(terms: Array, x: float, y: float, nx: float, ny: float, flow: float) -> float:
    """The sum of all terms but the lag, in pixels along (nx, ny)."""
    b = misalignment_basis(x, y, nx, ny, flow, 0.0)
    shift = terms[0] * b[0] + terms[1] * b[1] + terms[2] * b[2] + terms[3] * b[3]
    return shift + terms[4] * b[4] + terms[5] * b[5] + terms[6] * b[6] + terms[7] * b[7]


@inline
def pose_jacobian(x: float, y: float, rho: float, nx: float, ny: float, offset: float) -> tuple[float, ...]:
    """How an edge moves along its normal, in normalised units, when the rig moves in its own frame.

    (x, y) and `rho` are as seen by a camera that sits `offset` metres along the rig's x axis.
    """
    nx, ny = 1.0 * nx, 1.0 * ny  # widens them: a tuple that is indexed needs one type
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
    seen = np.empty(len(edges), PROJECTION)
    for i in range(len(edges)):
        rho, slope = edges[i].rho, edges[i].slope
        px, py, pz = rotate(T_rect_map, edges[i].x, edges[i].y, 1.0)
        dx, dy, dz = rotate(T_rect_map, -edges[i].ny, edges[i].nx, 0.0)
        scale = 1 / max(pz + rho * tz, 1e-3)
        x, y, rho = (px + rho * tx) * scale, (py + rho * ty) * scale, rho * scale
        dz += slope * tz
        nx, ny = dy + slope * ty - y * dz, x * dz - dx - slope * tx
        length = 1 / math.sqrt(nx * nx + ny * ny + 1e-12)

        left_x = x + offset * rho  # the rig turns about the left camera
        dz = twist[4] * left_x - twist[3] * y - twist[2] * rho
        flow_u = focal * (twist[5] * y - twist[4] - twist[0] * rho - x * dz)
        flow_v = focal * (twist[3] - twist[5] * left_x - twist[1] * rho - y * dz)
        u, v = focal * x + cx, focal * y + cy
        if side:
            u += misalignment_shift(misalignment, x, y, 1.0, 0.0, flow_u)
            v += misalignment_shift(misalignment, x, y, 0.0, 1.0, flow_v)
        inside = 0 <= u < pinhole[4] and 0 <= v < pinhole[5] and scale < 10
        seen[i].u, seen[i].v, seen[i].rho = u, v, rho if inside else -1
        seen[i].nx, seen[i].ny = nx * length, ny * length
        seen[i].lag = edges[i].lag + side * misalignment[LAG_DIFFERENCE]
        seen[i].flow_u, seen[i].flow_v = flow_u, flow_v
    return seen


@kernel
def sort_into_cells(events: Array, at_s: float, span_s: float, pinhole: Array) -> tuple[Array, Array]:
    """A Slice's events within a span about `at_s`, timed from it and ordered by cell; and where each cell starts.

    The events are returned as four rows, with room for Lanes to read past the last one.
    """
    columns, rows = int(pinhole[4]) // CELL_WIDTH_PX + 1, int(pinhole[5]) // CELL_HEIGHT_PX + 1
    cells, starts = np.empty(len(events), np.uint32), np.zeros(columns * rows + 3, np.uint32)
    for k in range(len(events)):
        u, v, t = events[k, 0], events[k, 1], events[k, 2] - at_s + 1e-7
        inside = (u >= 0) & (u < pinhole[4]) & (v >= 0) & (v < pinhole[5]) & (abs(t) < span_s / 2)
        cells[k] = int(v) // CELL_HEIGHT_PX * columns + int(u) // CELL_WIDTH_PX + 1 if inside else len(starts) - 2
        starts[cells[k] + np.uint32(1)] += 1
    before = 0
    for cell in range(len(starts)):
        before += starts[cell]
        starts[cell] = before
    ordered = np.empty((4, len(events) + WIDTH), np.float32)
    ordered[:, len(events) :] = 0
    for k in range(len(events)):
        place = starts[cells[k]]
        starts[cells[k]] += 1
        ordered[0, place], ordered[1, place] = events[k, 0], events[k, 1]
        ordered[2, place], ordered[3, place] = events[k, 2] - at_s, events[k, 3]
    return ordered, starts


@kernel
def observe(
    seen: Array,
    events: Array,
    span: tuple[float, float],
    gate: tuple[float, float],
    null_probes: int,
    pinhole: Array,
    sums: Array,
) -> None:
    """Adds to each edge's sums the events that it could have made: ON ones if it moves towards its dark side.

    `span` is the moment of `seen` on the events' scale of time, and how long a stretch about it to use. `gate` is the
    furthest an event may lie from the edge, and the flow in pixels a second under which its sign is not trusted.
    Up to `null_probes` edges look once more after being moved aside, to count the events that chance gives them.
    """
    events, starts = sort_into_cells(events, span[0], span[1], pinhole)
    columns, rows = int(pinhole[4]) // CELL_WIDTH_PX + 1, int(pinhole[5]) // CELL_HEIGHT_PX + 1
    gate_px, half_s, zero = np.float32(gate[0]), np.float32(span[1] / 2), np.float32(0)
    probe_every, length = len(seen) // (null_probes + 1) + 1, events.shape[1]
    for k in range(len(seen) + len(seen) // probe_every):
        is_probe = k >= len(seen)
        i = np.uint64((k - len(seen)) * probe_every if is_probe else k)
        if seen[i].rho < 0:
            continue
        nx, ny, lag, flow_u, flow_v = seen[i].nx, seen[i].ny, seen[i].lag, seen[i].flow_u, seen[i].flow_v
        aside = np.float32(is_probe * (k % 2 * 2 - 1) * (gate_px + NULL_PROBE_PX + k % 3))
        u, v, flow = seen[i].u + aside * nx, seen[i].v + aside * ny, nx * flow_u + ny * flow_v
        barred = zero if abs(flow) < gate[1] else np.float32(math.copysign(1, flow))
        reach, sweep = gate_px + abs(lag), np.float32(LONGEST_SWEEP_PX)
        du = abs(nx) * reach + abs(ny) * np.float32(HALF_LENGTH_PX) + min(abs(flow_u) * half_s, sweep)
        dv = abs(ny) * reach + abs(nx) * np.float32(HALF_LENGTH_PX) + min(abs(flow_v) * half_s, sweep)
        left = min(max(int(u - du) // CELL_WIDTH_PX, 0), columns - 1)
        right = min(max(int(u + du) // CELL_WIDTH_PX + 1, 0), columns)
        count = sum_r = sum_rr = sum_t = sum_p = sum_s = sum_ss = sum_rs = zero
        for row in range(max(int(v - dv) // CELL_HEIGHT_PX, 0), min(int(v + dv) // CELL_HEIGHT_PX + 1, rows)):
            end = np.int64(starts[np.uint64(row * columns + right)])
            for m in range(starts[np.uint64(row * columns + left)], end, WIDTH):
                t, polarity = load(events, 2 * length + m), load(events, 3 * length + m)
                off_u, off_v = load(events, m) - u - flow_u * t, load(events, length + m) - v - flow_v * t
                r, s = nx * off_u + ny * off_v - polarity * lag, nx * off_v - ny * off_u
                paired = (abs(r) < gate_px) & (abs(s) < HALF_LENGTH_PX) & (polarity != barred)
                paired &= load(LANE_NUMBERS, 0) < end - m
                t, polarity = where(paired, t, 0), where(paired, polarity, 0)
                r, s = where(paired, r, 0), where(paired, s, 0)
                count, sum_t, sum_p = count + polarity * polarity, sum_t + t, sum_p + polarity
                sum_r, sum_s = sum_r + r, sum_s + s
                sum_rr, sum_ss, sum_rs = sum_rr + r * r, sum_ss + s * s, sum_rs + r * s
        own = sums[i]
        if is_probe:
            own.by_chance += total(count) * probe_every
        else:
            own.count, own.t, own.polarity = own.count + total(count), own.t + total(sum_t), own.polarity + total(sum_p)
            own.r, own.s = own.r + total(sum_r), own.s + total(sum_s)
            own.rr, own.ss, own.rs = own.rr + total(sum_rr), own.ss + total(sum_ss), own.rs + total(sum_rs)
