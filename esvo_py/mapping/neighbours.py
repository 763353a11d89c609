"""Checks each landmark's depth against its neighbours' in the image, and finds duplicates."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

AGREEMENT = 0.03  # of the depth: two standard deviations of a trusted landmark
NEIGHBOURHOOD_PX = 12.0  # at least; it holds a few landmarks of the same edge
SAME_PLACE_PX = 1.8  # parallel edges that are closer than this share their events
CELLS = 80  # a side of the search grid; with cells of a fiftieth of the width, it covers the view and its margin


@kernel
def compare_neighbours(edges: Array, certain: Array, rank: Array, pinhole: Array) -> tuple[Array, Array]:
    """For each edge, whether its neighbours bear out its depth, and whether it only doubles one of higher rank.

    Wrong matches stand alone, so it takes two `certain` neighbours at the same depth, and a third of them all.
    """
    reach = max(NEIGHBOURHOOD_PX, pinhole[4] / 50) / pinhole[0]
    heads, following = np.full((CELLS, CELLS), -1, np.int32), np.empty(len(edges), np.int32)
    places = np.empty((len(edges), 2), np.int32)
    for i in range(len(edges)):
        for axis, coordinate in enumerate((edges[i].x, edges[i].y)):
            places[i, axis] = min(max(int(coordinate / reach + CELLS / 2), 1), CELLS - 2)
        following[i], heads[places[i, 0], places[i, 1]] = heads[places[i, 0], places[i, 1]], i
    agreed, doubled = np.zeros(len(edges), np.bool_), np.zeros(len(edges), np.bool_)
    for i in range(len(edges)):
        nearby = alike = 0
        for cell in range(9):
            j = heads[places[i, 0] + cell // 3 - 1, places[i, 1] + cell % 3 - 1]
            while j >= 0:
                squared = (edges[j].x - edges[i].x) ** 2 + (edges[j].y - edges[i].y) ** 2
                near = (squared < reach**2) & certain[j] & (j != i)
                nearby += near
                alike += near & (abs(edges[j].rho - edges[i].rho) < AGREEMENT * edges[i].rho)
                if squared < (SAME_PLACE_PX / pinhole[0]) ** 2 and (
                    rank[j] > rank[i] or (rank[j] == rank[i] and j < i)
                ):
                    doubled[i] |= edges[j].nx * edges[i].nx + edges[j].ny * edges[i].ny > 0.8
                j = following[j]
        agreed[i] = certain[i] and alike >= 2 and 3 * alike >= nearby
    return agreed, doubled
