"""Depth completion: fills the gaps in a disparity image with planes, which spread until they meet an edge.

A plane in space is linear in disparity: three numbers, to be multiplied with (column, row, 1).
"""

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.depth.shared import AGREEMENT_PX, LEAST_DISPARITY_PX, spread

COLUMNS = 115  # of the grid of cells that planes are chosen on: 4 px each on a small sensor
HALF_WEIGHT_PX2 = 0.6  # a cell whose pixels are all measured with this variance has half of the full weight

SAMPLES, TRIALS, MOST_PLANES = 1500, 300, 44  # of RANSAC; these bound its cost, and a cluttered room has some 40 faces
TRIAL_CELLS = (3, 16)  # the radii within which a trial's three cells lie: from a small thing to a wall
TILT_PRIOR = 0.1  # in cells squared: a lone edge gets no tilt across it
INLIER_PX, INLIER_SHARE = 0.4, 0.02  # how far off its plane a cell may lie; the share is of its disparity
WALL_SHARE, SEEN_THROUGH = 0.02, 0.2  # a wall has this share of all weight, and under this share of that behind it

REACH_CELLS = 2.0  # over this distance a vote falls to a third
EDGE_COST = 20.0  # crossing a cell of full brightness weakens a vote as much as this many empty cells do
FAINT = 1e-7  # votes this weak have come too far to be believed
BLEND_SHARE = 0.15  # of the disparity: planes this near the winner are facets of one curved surface, and are averaged
BEND_CELLS, STIFFNESS = 3.0, 0.1  # the sigma over which a measurement bends its plane; the weight that resists it
MOST_DISAGREEMENT = 0.08  # of the disparity: where the planes' votes differ by more on average, depth stays unknown
OUTVOTED_PX = 3.0  # a plane further from the winner than this disagrees no more than one at this distance


def complete(disparity: Array, variance: Array, edges: Array) -> tuple[Array, Array]:
    """The disparity of every pixel, and a mask of those to trust.

    `variance` is infinite where nothing was measured, and must be finite somewhere. `edges` is from 0 to 1.
    """
    (height, width), information = disparity.shape, HALF_WEIGHT_PX2 / variance
    grid = COLUMNS, max(COLUMNS * height // width, 1)
    mass, moment, edges = (
        cv2.resize(image, grid, interpolation=cv2.INTER_AREA) for image in (information, information * disparity, edges)
    )
    measured, weight = moment / (mass + 1e-9), mass / (mass + 1)
    rows, columns = np.indices(mass.shape, np.float32)
    places = np.dstack([columns, rows, np.ones_like(rows)])
    planes, walls = find_planes(places[mass > 0], measured[mass > 0], weight[mass > 0])

    # Each measured cell votes for the planes that pass through it, and the votes spread.
    offers = places @ planes.T
    votes = _inlier_weight(offers, measured[..., None]) * weight[..., None]
    for _ in range(2):
        spread(votes, np.exp(-(1 + EDGE_COST * edges) / REACH_CELLS))
    offers = np.maximum(offers, offers[..., walls].max(-1, initial=LEAST_DISPARITY_PX, keepdims=True))
    winner = np.take_along_axis(offers, votes.argmax(-1)[..., None], -1)
    offsets, winner = offers - winner, winner[..., 0]
    disagreement = ((votes * np.minimum(np.abs(offsets), OUTVOTED_PX)).sum(-1) + FAINT) / (votes.sum(-1) + FAINT)
    votes *= np.abs(offsets) < BLEND_SHARE * winner[..., None]
    surface = winner + (votes * offsets).sum(-1) / (votes.sum(-1) + 1e-30)

    # Surfaces are not all flat, so they bend towards the measurements.
    residual: Array = measured - surface
    near: Array = weight * (np.abs(residual) < AGREEMENT_PX + 3 * INLIER_SHARE * measured)
    pull, hold = (cv2.GaussianBlur(image, (0, 0), BEND_CELLS) for image in (near * residual, near))
    filled = cv2.resize(surface + pull / (hold + STIFFNESS), (width, height))
    trusted = cv2.resize(disagreement / winner, (width, height)) <= MOST_DISAGREEMENT
    apart = (information > 0) & (np.abs(filled - disparity) > AGREEMENT_PX)  # such as a pole, which no plane explains
    return np.where(apart, disparity, filled), trusted | (information > 0)


def find_planes(places: Array, disparity: Array, weight: Array) -> tuple[Array, Array]:
    """Planes (n, 3) through cells at `places` (column, row, 1), and which of them are walls.

    A wall, or a floor, is a large plane with next to nothing seen behind it, so it hides what lies beyond it.
    """
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(places))[:SAMPLES]
    places, disparity, weight = places[sample], disparity[sample], weight[sample]
    products = (places[:, :, None] * np.column_stack([places, disparity])[:, None]).reshape(-1, 12).astype(float)

    def fit(weights: Array) -> Array:
        """Weighted least squares, for each row of weights."""
        sums = (weights @ products).reshape(-1, 3, 4)
        prior = np.diag([TILT_PRIOR, TILT_PRIOR, 0]) * sums[:, 2:, 2:3] + 1e-9 * np.eye(3)
        return np.linalg.solve(sums[..., :3] + prior, sums[..., 3:])[..., 0].astype(np.float32)

    seeds, radius = places[rng.integers(len(places), size=(TRIALS, 1))], rng.uniform(*TRIAL_CELLS, (TRIALS, 1))
    distance = np.hypot(seeds[..., 0] - places[:, 0], seeds[..., 1] - places[:, 1])
    corners = (rng.random(distance.shape, np.float32) + (distance > radius)).argpartition(min(2, len(places) - 1))[
        :, :3
    ]
    trials = (np.linalg.pinv(places[corners]) @ disparity[corners, None])[..., 0]
    for growth in (1, 3, 9):  # each trial is refitted to its inliers in a growing circle
        trials = fit(weight * (distance < growth * radius) * _inlier_weight(trials @ places.T, disparity))

    inliers, unexplained, members = _inlier_weight(trials @ places.T, disparity), weight, []
    for _ in range(MOST_PLANES):  # greedily, the trial that explains most of what is left
        best = inliers[(inliers @ unexplained).argmax()]
        members.append(best * unexplained)
        unexplained = unexplained * (best == 0)
    planes, support = fit(np.array(members)), np.sum(members, 1)
    behind = (planes @ places.T > (1 + INLIER_SHARE) * disparity + AGREEMENT_PX) @ weight
    return planes, (support > WALL_SHARE * weight.sum()) & (behind < SEEN_THROUGH * support)


def _inlier_weight(offered: Array, measured: Array) -> Array:
    return np.maximum(1 - np.square((offered - measured) / np.maximum(INLIER_SHARE * measured, INLIER_PX)), 0)
