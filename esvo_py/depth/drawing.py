"""Draws edges into a depth image."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import kernel


@kernel
def draw_edges(edges: Array, pinhole: Array) -> Array:
    """Each edge covers the 5 by 2 pixels on which most of its events fall; the nearer of two edges wins."""
    focal, width, height = pinhole[0], int(pinhole[4]), int(pinhole[5])
    depth = np.full((height, width), np.nan, np.float32)
    reach = int(e.HALF_LENGTH_PX)
    for i in range(len(edges)):
        for k in range(2 * (2 * reach + 1)):
            s, across = k // 2 - reach, k % 2 - 0.5
            u = round(focal * edges[i].x + pinhole[1] - s * edges[i].ny + across * edges[i].nx)
            v = round(focal * edges[i].y + pinhole[2] + s * edges[i].nx + across * edges[i].ny)
            rho = edges[i].rho + edges[i].slope * s / focal
            if 0 <= u < width and 0 <= v < height and rho > 0 and not depth[v, u] < 1 / rho:
                depth[v, u] = 1 / rho
    return depth
