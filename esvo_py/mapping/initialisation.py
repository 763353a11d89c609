"""Finds fresh edges that the map does not explain yet, and gives them a depth by block matching."""

import math

import numpy as np

from esvo_py.data import Array, Frame
from esvo_py.mapping import matching
from esvo_py.mapping.landmarks import USUAL_LAG_PX, new_landmarks
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import kernel
from esvo_py.numerics.lanes import LANE_NUMBERS, Lanes, converted, load, total, where
from esvo_py.rig import Rectified

FRESH, RECENT = 70, 40  # of 127. A pixel that is only recent lies behind its edge, so it takes a known flow to place
CLEAN = 0.55  # with less structure in the events, recent pixels are too often noise
PROFILE_PX = 4  # a trail whose front is wider than this has no sharp edge
FRONT_PX = 0.7  # how far the surface's half maximum lies ahead of the newest events: half a pixel and the interpolation
CELL_PX = 4  # each square of this side offers one candidate; landmarks are no closer than about this anyway
TENSOR_HALF_PX = 3  # the structure tensor spans a little more than an edge's length
LEAST_COHERENCE = 0.3  # below it a spot is a corner or noise, and has no normal
PATCH_HALF_PX = 5  # a smaller patch holds one edge alone, which matches any other
LEAST_SCORE, LEAST_MARGIN = 0.55, 0.08  # ZNCC of a match, and its lead over the next peak; chance stays below both
DISPARITY_SIGMA_PX = 0.5  # of a block match on an upright edge
POOLED_PX = 2.0  # of disparity; below it, the noise of a match is over a quarter of the depth
LEAST_DISPARITY_PX = 0.05  # keeps a match on the horizon in front of the camera


@kernel
def claim(taken: Array, u: float, v: float, radius: float, polarities: int) -> None:
    """Marks a disc as explained for ON (bit 0) and OFF (bit 1) events."""
    for y in range(max(math.ceil(v - radius), 0), min(int(v + radius) + 1, taken.shape[0])):
        reach = math.sqrt(max(radius * radius - (y - v) ** 2, 0.0))
        for x in range(max(math.ceil(u - reach), 0), min(int(u + reach) + 1, taken.shape[1])):
            taken[y, x] |= polarities


@kernel
def edge_normal(surface: Array, u: int, v: int) -> tuple[float, float, float]:
    """A unit normal by the structure tensor, and its coherence: 1 for a straight edge and 0 for a blob."""
    across, sum_xx, sum_xy, sum_yy = converted(load(LANE_NUMBERS, 0), np.float32) - TENSOR_HALF_PX, 0.0, 0.0, 0.0
    for j in range(-TENSOR_HALF_PX, TENSOR_HALF_PX + 1):
        y, x = v + j, u - TENSOR_HALF_PX  # a row at a time, by Sobel's kernels
        falling = _row_from(surface, x + 1, y + 1) - _row_from(surface, x - 1, y - 1)
        rising = _row_from(surface, x + 1, y - 1) - _row_from(surface, x - 1, y + 1)
        gx = 2 * (_row_from(surface, x + 1, y) - _row_from(surface, x - 1, y)) + falling + rising
        gy = 2 * (_row_from(surface, x, y + 1) - _row_from(surface, x, y - 1)) + falling - rising
        weight = where(across > TENSOR_HALF_PX, 0, 20 - j * j - across * across)
        sum_xx, sum_xy, sum_yy = sum_xx + weight * gx * gx, sum_xy + weight * gx * gy, sum_yy + weight * gy * gy
    xx, xy, yy = float(total(sum_xx)), float(total(sum_xy)), float(total(sum_yy))
    spread = math.sqrt((xx - yy) ** 2 + 4 * xy * xy) + 1e-9
    cosine = (xx - yy) / spread  # of twice the normal's angle
    nx, ny = math.sqrt(max(1 + cosine, 0.0) / 2), math.sqrt(max(1 - cosine, 0.0) / 2)
    return nx, math.copysign(ny, xy), spread / (xx + yy + 1e-6)


@kernel
def _row_from(surface: Array, x: int, y: int) -> Lanes:
    return converted(load(surface, y * surface.shape[1] + x), np.float32)


@kernel
def half_width(surface: Array, u: int, v: int, nx: float, ny: float) -> float:
    """How far along (nx, ny) the surface, averaged along the edge, falls to half of its peak. At most PROFILE_PX."""
    sign, peak, before = math.copysign(1.0, float(surface[v, u])), 1.0, 1.0
    for k in range(PROFILE_PX + 1):
        level = 0.0
        for s in range(-2, 3):
            level += max(
                sign * surface[np.uint32(v + k * ny + s * nx + 0.5), np.uint32(u + k * nx - s * ny + 0.5)], 0.0
            )
        if level < peak / 2:
            return k - (peak / 2 - level) / (before - level)
        peak, before = max(peak, level), level
    return float(PROFILE_PX)


@kernel
def find_edges(surface: Array, seen: Array, spacing_px: float, most: int, fresh: int) -> Array:
    """The freshest pixels on straight edges, at least `spacing_px` from each other and from those `seen`.

    A row is u, v, the normal nx, ny, and the trail's half widths along the normal and against it.
    """
    height, width = surface.shape
    taken = np.zeros((height, width), np.uint8)
    for i in range(len(seen)):
        if seen[i].rho >= 0:
            flow = seen[i].nx * seen[i].flow_u + seen[i].ny * seen[i].flow_v
            sideways = abs(flow) < 0.2 * math.sqrt(seen[i].flow_u ** 2 + seen[i].flow_v ** 2)
            claim(
                taken, np.float64(seen[i].u), np.float64(seen[i].v), spacing_px, 3 if sideways else 1 if flow < 0 else 2
            )

    # Each cell offers its freshest free pixel, on a linked list for that freshness.
    border = PATCH_HALF_PX + 1
    columns = width // CELL_PX + 1
    offers = np.empty(((height // CELL_PX + 1) * columns, 3), np.int32)  # u, v, next
    heads, keys = np.full(129, -1, np.int32), np.empty(columns * CELL_PX, np.int16)
    for top in range(0, height, CELL_PX):
        keys[:] = 0  # freshness, then the place in the cell backwards, so that a maximum finds both without a branch
        for v in range(max(top, border), min(top + CELL_PX, height - border)):
            for u in range(np.uint64(border), np.uint64(max(width - border, 0))):
                value, place = surface[v, u], (v - top) * CELL_PX + np.int64(u) % CELL_PX
                free = not taken[v, u] & (1 if value > 0 else 2)
                keys[u] = max(keys[u], np.int16(free * ((abs(value) + 1) * CELL_PX**2 - 1 - place)))
        for column in range(columns):
            key, cell = 0, top // CELL_PX * columns + column
            for i in range(CELL_PX):
                key = max(key, keys[column * CELL_PX + i])
            freshness, spot = key // CELL_PX**2, CELL_PX**2 - 1 - key % CELL_PX**2
            offers[cell, 0], offers[cell, 1] = column * CELL_PX + spot % CELL_PX, top + spot // CELL_PX
            offers[cell, 2], heads[freshness] = heads[freshness], cell

    found, n, tries = np.empty((most, 6)), 0, 0
    for freshness in range(128, fresh, -1):
        cell = heads[freshness]
        while cell >= 0 and n < most and tries < 3 * most:
            u, v, cell = offers[cell, 0], offers[cell, 1], offers[cell, 2]
            polarity = 1 if surface[v, u] > 0 else 2
            if not taken[v, u] & polarity:
                nx, ny, coherence = edge_normal(surface, u, v)
                tries += 1
                if coherence > LEAST_COHERENCE:
                    found[n, 0], found[n, 1], found[n, 2], found[n, 3] = u, v, nx, ny
                    found[n, 4], found[n, 5] = half_width(surface, u, v, nx, ny), half_width(surface, u, v, -nx, -ny)
                    claim(taken, float(u), float(v), spacing_px, polarity)
                    n += 1
    return found[:n]


def fresh_edges(surface: Array, spacing_px: float, most: int) -> Array:
    """`find_edges` where neither a map nor the motion is known."""
    return find_edges(surface, np.empty(0, e.PROJECTION), spacing_px, most, FRESH)


def triangulate(
    frame: Frame,
    found: Array,
    T_world_rect: Array,
    twist: Array,
    misalignment: Array,
    rectified: Rectified,
    most_rho: float,
) -> Array:
    """Landmarks for those rows of `find_edges` that match clearly, at an inverse depth of up to about `most_rho`."""
    pixels, widest = found[:, :2].astype(np.int32), matching.widest_disparity(rectified.size[0])
    widest = int(min(widest, most_rho * rectified.focal_times_baseline + 8))
    shift_u, shift_v = e.centre_shift(misalignment)
    search = -2 - round(shift_u), widest - round(shift_u), round(shift_v)
    disparity, _, margin = matching.match(frame.left, frame.right, pixels, *search, PATCH_HALF_PX, LEAST_SCORE).T
    clear = margin > LEAST_MARGIN
    rho = np.maximum(_pooled(disparity[clear] + shift_u), LEAST_DISPARITY_PX) / rectified.focal_times_baseline
    return place(frame, found[clear], rho, T_world_rect, twist, rectified)


def _pooled(disparities: Array) -> Array:
    """Gives the matches of a distant scene their median, if they differ from it by no more than noise.

    Noise in the depths would make the flow of a translation look uneven, and so let it pass for a rotation.
    """
    if not len(disparities) or (median := np.median(disparities)) > POOLED_PX:
        return disparities
    return np.where(np.abs(disparities - median) < 2 * DISPARITY_SIGMA_PX, median, disparities)


def place(frame: Frame, found: Array, rho: Array, T_world_rect: Array, twist: Array, rectified: Rectified) -> Array:
    """Landmarks at the fronts of the trails that `find_edges` found, given their inverse depths."""
    focal, pixels, normals, (forth, back) = rectified.K[0, 0], found[:, :2], found[:, 2:4].copy(), found[:, 4:].T
    rays = (pixels - rectified.K[:2, 2]) / focal

    # The way that each edge moves along its normal. Without a known flow, the trail's steeper side is its front.
    moving = -np.cross(twist[3:], np.column_stack([rays, np.ones(len(rays))])) - np.outer(rho, twist[:3])
    flow = np.sum(normals * (moving[:, :2] - rays * moving[:, 2:]), axis=1)
    direction = np.where(flow == 0, np.where(forth < back, 1, -1), np.sign(flow))
    front_px = np.where(direction > 0, forth, back)
    rays += normals * (direction * (front_px - FRONT_PX + USUAL_LAG_PX) / focal)[:, None]
    columns, rows = pixels.astype(int).T
    normals[direction * frame.left[rows, columns] > 0] *= -1  # an edge that makes ON events has the bright side behind

    # An edge along the baseline is matched only by its surroundings; motion gives it a depth later.
    sigma_px = DISPARITY_SIGMA_PX / np.maximum(np.abs(normals[:, 0]), 0.3)
    new = new_landmarks(rays, normals, rho, (sigma_px / rectified.focal_times_baseline) ** 2, T_world_rect, focal)
    return new.compress(front_px < PROFILE_PX)
