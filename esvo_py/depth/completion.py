"""Fills the gaps in a disparity image with planes, which spread until they meet an edge or each other.

A plane in space is linear in disparity: three numbers, to be multiplied with (column, row, 1).
"""

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.depth.shared import AGREEMENT_PX, LEAST_DISPARITY_PX
from esvo_py.numerics.jit import kernel

COLUMNS = 115  # of the grid of cells that planes are chosen on
HALF_WEIGHT = 0.5  # a cell with this much measured weight counts half
SAMPLES, TRIALS, MOST_PLANES = 1500, 200, 20
TRIAL_CELLS = (4, 24)
ON_PLANE_PX, ON_PLANE_SHARE = 0.4, 0.03  # of the disparity, if that is more
WALL_SHARE, SEEN_THROUGH = 0.02, 0.2
REACH_CELLS, EDGE_COST = 4.0, 20.0
FAINT = 1e-7  # votes this weak have come too far to be believed
BEND_CELLS, STIFFNESS = 3.0, 0.1
MOST_DOUBT_PX, LEAST_PERCENT = 0.3, 86


def complete(disparity: Array, weight: Array, edges: Array) -> tuple[Array, Array]:
    """The disparity of every pixel, and a mask of those to trust. `edges` is 0 to 1; some `weight` must be above 0."""
    height, width = disparity.shape
    grid = COLUMNS, max(COLUMNS * height // width, 1)
    mass, moment, edges = (
        cv2.resize(image, grid, interpolation=cv2.INTER_AREA) for image in (weight, weight * disparity, edges)
    )
    measured, trust = moment / (mass + 1e-9), mass / (mass + HALF_WEIGHT)
    rows, columns = np.indices(mass.shape, np.float32)
    places = np.dstack([columns, rows, np.ones_like(rows)])
    planes, walls = find_planes(np.dstack([places, measured, trust])[mass > 0])

    offers = places @ planes.T
    votes = _closeness(offers, measured[..., None]) * trust[..., None]
    for _ in range(2):
        spread(votes, np.exp(-(1 + EDGE_COST * edges) / REACH_CELLS))
    offers = np.maximum(offers, offers[..., walls].max(-1, initial=LEAST_DISPARITY_PX, keepdims=True))
    chosen = np.take_along_axis(offers, votes.argmax(-1)[..., None], -1)
    doubt = ((votes * np.minimum(np.abs(offers - chosen), 3)).sum(-1) + FAINT) / (votes.sum(-1) + FAINT)

    # Surfaces are not all flat, so the planes bend towards the measurements.
    misfit = measured - chosen[..., 0]
    trust *= np.abs(misfit) < AGREEMENT_PX
    pull, hold = (cv2.GaussianBlur(image, (0, 0), BEND_CELLS) for image in (trust * misfit, trust))
    filled = cv2.resize(chosen[..., 0] + pull / (hold + STIFFNESS), (width, height))
    trusted = cv2.resize(doubt, (width, height)) <= max(np.percentile(doubt, LEAST_PERCENT), MOST_DOUBT_PX)
    apart = (weight > 0) & (np.abs(filled - disparity) > AGREEMENT_PX)  # such as a pole, which no plane explains
    return np.where(apart, disparity, filled), trusted | (weight > 0)


def find_planes(cells: Array) -> tuple[Array, Array]:
    """Planes (n, 3) through cells given as rows (column, row, 1, disparity, trust), and which of them are walls.

    A wall, or a floor, is a large plane with next to nothing seen behind it, so it hides what lies beyond it.
    """
    rng = np.random.default_rng(0)
    cells = cells[rng.permutation(len(cells))[:SAMPLES]]
    places, disparity, trust = cells[:, :3], cells[:, 3], cells[:, 4]
    products = (places[:, :, None] * cells[:, None, :4]).reshape(-1, 12).astype(float)

    def fit(weights: Array) -> Array:
        sums = (weights @ products).reshape(-1, 3, 4)
        prior = np.diag([0.1, 0.1, 0]) * sums[:, 2:, 2:3] + 1e-9 * np.eye(3)  # a lone edge gets no tilt across it
        return np.linalg.solve(sums[..., :3] + prior, sums[..., 3:])[..., 0].astype(np.float32)

    seeds, radius = cells[rng.integers(len(cells), size=(TRIALS, 1))], rng.uniform(*TRIAL_CELLS, (TRIALS, 1))
    distance = np.hypot(seeds[..., 0] - cells[:, 0], seeds[..., 1] - cells[:, 1])
    corners = (rng.random(distance.shape, np.float32) + (distance > radius)).argpartition(2)[:, :3]
    trials = (np.linalg.pinv(places[corners]) @ disparity[corners, None])[..., 0]
    for growth in (1, 3, 9):
        trials = fit(trust * (distance < growth * radius) * _closeness(trials @ places.T, disparity))

    closeness, unexplained, members = _closeness(trials @ places.T, disparity), trust, []
    for _ in range(MOST_PLANES):
        best = closeness[(closeness @ unexplained).argmax()]
        members.append(best * unexplained)
        unexplained = unexplained * (best == 0)
    planes, support = fit(np.array(members)), np.sum(members, 1)
    behind = (planes @ places.T > (1 + ON_PLANE_SHARE) * disparity + AGREEMENT_PX) @ trust
    return planes, (support > WALL_SHARE * trust.sum()) & (behind < SEEN_THROUGH * support)


def _closeness(offered: Array, measured: Array) -> Array:
    return np.maximum(1 - np.square((offered - measured) / np.maximum(ON_PLANE_SHARE * measured, ON_PLANE_PX)), 0)


@kernel
def spread(values: Array, passage: Array) -> None:
    """A recursive edge-aware blur (Gastal and Oliveira 2011) of (rows, columns, n); `passage` is 0 at a barrier."""
    rows, columns, count = values.shape
    for dy, dx in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        for j in range(abs(dy), rows):
            for i in range(abs(dx), columns):
                y, x = j if dy >= 0 else rows - 1 - j, i if dx >= 0 else columns - 1 - i
                share = min(passage[y, x], passage[y - dy, x - dx])
                for k in range(count):
                    blend = values[y, x, k] + share * (values[y - dy, x - dx, k] - values[y, x, k])
                    values[y, x, k] = blend if blend > 1e-25 else 0  # subnormal numbers are slow
