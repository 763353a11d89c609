"""Depth completion: fills the gaps in a disparity image with planes, which spread until they meet an edge.

A plane in space is linear in disparity: three numbers, to be multiplied with (column, row, 1).
"""

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.depth.shared import AGREEMENT_PX, LEAST_DISPARITY_PX, spread
from esvo_py.numerics.jit import inline, kernel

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

    offers = (places.reshape(-1, 3) @ planes.T).reshape(*mass.shape, -1)
    votes, passage = _votes(offers, measured, weight), np.exp(-(1 + EDGE_COST * edges) / REACH_CELLS)
    for _ in range(2):
        spread(votes, passage)
    surface, disagreement = _elect(offers, votes, offers[..., walls].max(-1, initial=LEAST_DISPARITY_PX))

    # Surfaces are not all flat, so they bend towards the measurements.
    residual: Array = measured - surface
    near: Array = weight * (np.abs(residual) < AGREEMENT_PX + 3 * INLIER_SHARE * measured)
    pull, hold = (cv2.GaussianBlur(image, (0, 0), BEND_CELLS) for image in (near * residual, near))
    filled = cv2.resize(surface + pull / (hold + STIFFNESS), (width, height))
    trusted = cv2.resize(disagreement, (width, height)) <= MOST_DISAGREEMENT
    apart = (information > 0) & (np.abs(filled - disparity) > AGREEMENT_PX)  # such as a pole, which no plane explains
    return np.where(apart, disparity, filled), trusted | (information > 0)


def find_planes(places: Array, disparity: Array, weight: Array) -> tuple[Array, Array]:
    """Planes (n, 3) through cells at `places` (column, row, 1), and which of them are walls.

    A wall, or a floor, is a large plane with next to nothing seen behind it, so it hides what lies beyond it.
    """
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(places))[:SAMPLES]
    places, disparity, weight = places[sample], disparity[sample], weight[sample]
    products = (places[:, :, None] * np.column_stack([places, disparity])[:, None]).reshape(-1, 12)
    columns, rows = places[:, 0].copy(), places[:, 1].copy()

    def fit(weights: Array) -> Array:
        """Weighted least squares, for each row of weights."""
        sums = (weights @ products).reshape(-1, 3, 4).astype(float)
        prior = np.diag([TILT_PRIOR, TILT_PRIOR, 0]) * sums[:, 2:, 2:3] + 1e-9 * np.eye(3)
        return np.linalg.solve(sums[..., :3] + prior, sums[..., 3:])[..., 0].astype(np.float32)

    def inliers_of(planes: Array, radii: Array) -> Array:
        return _inliers_within(planes, seeds, radii, columns, rows, disparity)

    seeds, radii = rng.integers(len(places), size=TRIALS), rng.uniform(*TRIAL_CELLS, TRIALS)
    corners = _corners(seeds, radii, rng.integers(len(places), size=(TRIALS, 3)), columns, rows)
    trials = (np.linalg.pinv(places[corners]) @ disparity[corners, None])[..., 0]
    for growth in (1, 3, 9):  # each trial is refitted to its inliers in a growing circle
        trials = fit(weight * inliers_of(trials, growth * radii))

    inliers, unexplained, members = inliers_of(trials, np.full(TRIALS, np.inf)), weight, []
    for _ in range(MOST_PLANES):  # greedily, the trial that explains most of what is left
        best = inliers[(inliers @ unexplained).argmax()]
        members.append(best * unexplained)
        unexplained = unexplained * (best == 0)
    planes, support = fit(np.array(members)), np.sum(members, 1)
    behind = (planes @ places.T > (1 + INLIER_SHARE) * disparity + AGREEMENT_PX) @ weight
    return planes, (support > WALL_SHARE * weight.sum()) & (behind < SEEN_THROUGH * support)


@kernel
def _corners(seeds: Array, radii: Array, starts: Array, columns: Array, rows: Array) -> Array:
    """For each start, the first cell from there on that lies within its seed's radius. Cells are in random order."""
    corners = starts.copy()
    for trial, seed in enumerate(seeds):
        for corner in range(3):
            k = starts[trial, corner]
            while (columns[k] - columns[seed]) ** 2 + (rows[k] - rows[seed]) ** 2 > radii[trial] ** 2:
                k = k + 1 if k + 1 < len(columns) else 0
            corners[trial, corner] = k
    return corners


@kernel
def _inliers_within(planes: Array, seeds: Array, radii: Array, columns: Array, rows: Array, disparity: Array) -> Array:
    """For each plane, the inlier weight of each cell within the radius of its seed, and 0 for the others."""
    weights = np.empty((len(planes), len(columns)), np.float32)
    for trial, seed in enumerate(seeds):
        (a, b, c), reach = planes[trial], np.float32(radii[trial] ** 2)
        for k in range(len(columns)):
            near = (columns[k] - columns[seed]) ** 2 + (rows[k] - rows[seed]) ** 2 < reach
            weights[trial, k] = _inlier_weight(a * columns[k] + b * rows[k] + c, disparity[k]) if near else 0
    return weights


@kernel
def _votes(offers: Array, measured: Array, weight: Array) -> Array:
    """Each measured cell votes for the planes that pass through it."""
    votes = np.zeros_like(offers)
    for row, column in zip(*np.nonzero(weight)):
        for k, offered in enumerate(offers[row, column]):
            votes[row, column, k] = weight[row, column] * _inlier_weight(offered, measured[row, column])
    return votes


@kernel
def _elect(offers: Array, votes: Array, nearest_wall: Array) -> tuple[Array, Array]:
    """Each cell's disparity, and how far its planes disagree as a share of that. No plane is seen through a wall."""
    surface, disagreement = np.empty_like(nearest_wall), np.empty_like(nearest_wall)
    for row, column in np.ndindex(surface.shape):
        own, offered, wall = votes[row, column], offers[row, column], nearest_wall[row, column]
        winner = max(offered[own.argmax()], wall)
        apart = total = blend = blended = 0.0
        for k in range(len(own)):
            offset = max(offered[k], wall) - winner
            facet = own[k] * (abs(offset) < BLEND_SHARE * winner)
            apart, total = apart + own[k] * min(abs(offset), OUTVOTED_PX), total + own[k]
            blend, blended = blend + facet * offset, blended + facet
        surface[row, column] = winner + blend / (blended + 1e-30)
        disagreement[row, column] = (apart + FAINT) / (total + FAINT) / winner
    return surface, disagreement


@inline
def _inlier_weight(offered: np.float32, measured: np.float32) -> np.float32:
    error = (offered - measured) / max(np.float32(INLIER_SHARE) * measured, np.float32(INLIER_PX))
    return max(np.float32(1) - error * error, np.float32(0))
