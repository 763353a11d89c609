"""Chooses the edges that are fit to show, and draws them into a depth image."""

import numpy as np

from esvo_py import edges as e
from esvo_py.data import Array
from esvo_py.jit import kernel

AGREEMENT = 0.03  # of the depth
NEIGHBOURHOOD = 0.05  # in focal lengths


@kernel
def agree_with_neighbours(edges: Array) -> Array:
    """Whether two of the edges nearby, and a third of them all, have the same depth. Wrong matches stand alone."""
    cells = 64
    heads, following = np.full((cells, cells), -1, np.int32), np.empty(len(edges), np.int32)
    places = np.empty((len(edges), 2), np.int32)
    for i in range(len(edges)):
        for axis in (e.X, e.Y):
            places[i, axis] = min(max(int(edges[i, axis] / NEIGHBOURHOOD + cells / 2), 1), cells - 2)
        following[i], heads[places[i, 0], places[i, 1]] = heads[places[i, 0], places[i, 1]], i
    agreed = np.empty(len(edges), np.bool_)
    for i in range(len(edges)):
        nearby = alike = -1
        for cell in range(9):
            j = heads[places[i, 0] + cell // 3 - 1, places[i, 1] + cell % 3 - 1]
            while j >= 0:
                near = (edges[j, e.X] - edges[i, e.X]) ** 2 + (edges[j, e.Y] - edges[i, e.Y]) ** 2 < NEIGHBOURHOOD**2
                nearby += near
                alike += near & (abs(edges[j, e.RHO] - edges[i, e.RHO]) < AGREEMENT * edges[i, e.RHO])
                j = following[j]
        agreed[i] = alike >= 2 and 3 * alike >= nearby
    return agreed


@kernel
def draw_edges(edges: Array, pinhole: Array) -> Array:
    """Each edge covers the pixels along which its events are collected; the nearer of two edges wins."""
    focal, width, height = pinhole[0], int(pinhole[4]), int(pinhole[5])
    depth = np.full((height, width), np.nan, np.float32)
    reach = int(e.HALF_LENGTH_PX)
    for i in range(len(edges)):
        for s in range(-reach, reach + 1):
            u = round(focal * edges[i, e.X] + pinhole[1] - s * edges[i, e.NY])
            v = round(focal * edges[i, e.Y] + pinhole[2] + s * edges[i, e.NX])
            rho = edges[i, e.RHO] + edges[i, e.SLOPE] * s / focal
            if 0 <= u < width and 0 <= v < height and rho > 0 and not depth[v, u] < 1 / rho:
                depth[v, u] = 1 / rho
    return depth
