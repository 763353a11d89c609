"""Credits the landmarks that both cameras confirm, and wears down the wrong and the hidden."""

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping.landmarks import PROVEN

FITS_PX = 0.5  # the largest residual of an observation that confirms its landmark
EXPECTED_EVENTS = 4  # a landmark that should have had this many, and does not fit, is contradicted
BEST_HEALTH, PENALTY = 8, 2  # so the oldest landmark goes after four contradictions in a row, and a new one after one


def update_health(
    landmarks: Array, slots: Array, seen: Array, counts: Array, residuals_px: Array, span_s: float, hidden: Array
) -> None:
    """Takes each camera's projections, event counts and errors (2, n, ...) over the `span_s` of one keyframe.

    An edge that moves along itself makes no events, so their lack counts only as far as it moved across.
    """
    visible = seen["rho"] >= 0
    travel_px = np.abs(seen["nx"] * seen["flow_u"] + seen["ny"] * seen["flow_v"]) * span_s
    per_px = [np.median(n[n > 0] / (px[n > 0] + 0.1)) if n.any() else 0 for n, px in zip(counts, travel_px)]
    fits = residuals_px < FITS_PX
    confirmed = fits[0] & (fits[1] | ~visible[1])
    contradicted = (visible & ~fits & (travel_px * np.array(per_px)[:, None] > EXPECTED_EVENTS)).any(0)
    # Behind something that moves, a proven landmark waits. A young one is probably on that thing.
    proven = landmarks["confirmed"][slots] >= PROVEN
    confirmed, contradicted = confirmed & (proven | ~hidden), np.where(hidden, ~proven, contradicted)
    landmarks["confirmed"][slots] += confirmed
    health = landmarks["health"][slots] + confirmed - PENALTY * contradicted
    landmarks["health"][slots] = np.minimum(health, BEST_HEALTH)
