"""Credits the points that both cameras confirm, and wears down the wrong and the hidden."""

import numpy as np

from esvo_py.data import Array

FITS_PX = 0.5
EXPECTED_EVENTS = 4  # a point that should have had this many, and does not fit, is in doubt
BEST_HEALTH, DOUBT = 8, 2


def judge(points: Array, slots: Array, seen: Array, counts: Array, errors_px: Array, span_s: float) -> None:
    """Takes each camera's projections, event counts and errors (2, n, ...) over the `span_s` of one keyframe.

    An edge that moves along itself makes no events, so their lack counts only as far as it moved across.
    """
    visible = seen["rho"] >= 0
    travel_px = np.abs(seen["nx"] * seen["flow_u"] + seen["ny"] * seen["flow_v"]) * span_s
    per_px = [np.median(n[n > 0] / (px[n > 0] + 0.1)) if n.any() else 0 for n, px in zip(counts, travel_px)]
    fits = errors_px < FITS_PX
    confirmed = fits[0] & (fits[1] | ~visible[1])
    doubted = (visible & ~fits & (travel_px * np.array(per_px)[:, None] > EXPECTED_EVENTS)).any(0)
    points["confirmed"][slots] += confirmed
    points["health"][slots] = np.minimum(points["health"][slots] + confirmed - DOUBT * doubted, BEST_HEALTH)
