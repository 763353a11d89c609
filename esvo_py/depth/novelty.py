"""Tells the events of moving things from those of the still world, by looking for each in an earlier time surface."""

import numpy as np

from esvo_py.data import Array, MapView
from esvo_py.depth.fusion import reprojection
from esvo_py.depth.shared import image_flow
from esvo_py.numerics.geometry import inverse
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import Rectified

LEAST_BRIGHTNESS = 30  # of 127: a surface this bright holds an edge there, not a trail
TOLERANCE_PX, TOLERANCE_SHARE = 1.0, 0.15  # of the predicted image motion, for errors of depth and of the poses
EDGE_RADIUS_PX = 4  # of the window that gives an edge's direction
SLOW_PX_S = 10.0  # a still edge that crosses the pixels more slowly fires too seldom to pass for a moving thing
LEAST_EARLIER_FLOW = 0.5  # of its present flow: an edge that moved more slowly, or the other way, may have left no mark


def new_events(events: Array, disparity: Array, view: MapView, earlier: MapView, rectified: Rectified) -> Array:
    """Which events have no edge of their polarity in the earlier surface, where a still thing would have left one.

    `disparity` is each event's, or 0 if it has none.
    """
    step = inverse(earlier.T_world_rect) @ view.T_world_rect
    P = reprojection(step, rectified.K, rectified.focal_times_baseline)
    twists = np.array([v.poses[v.frame.t_us][1] if v.frame.t_us in v.poses else np.zeros(6) for v in (view, earlier)])
    return _new_events(events, disparity, view.frame.left, earlier.frame.left, P, twists, rectified.pinhole)


@kernel
def _new_events(
    events: Array, disparity: Array, now: Array, earlier: Array, P: Array, twists: Array, pinhole: Array
) -> Array:
    (height, width), new = now.shape, np.zeros(len(events), np.bool_)
    for k in range(len(events)):
        u, v, polarity, d = events[k, 0], events[k, 1], events[k, 3], disparity[k]
        scale = max(P[2, 0] * u + P[2, 1] * v + P[2, 2] + P[2, 3] * d, 1e-6)
        old_u = (P[0, 0] * u + P[0, 1] * v + P[0, 2] + P[0, 3] * d) / scale
        old_v = (P[1, 0] * u + P[1, 1] * v + P[1, 2] + P[1, 3] * d) / scale
        if d > 0 and 0 <= old_u < width - 1 and 0 <= old_v < height - 1:
            reach = int(TOLERANCE_PX + TOLERANCE_SHARE * np.hypot(old_u - u, old_v - v))
            if not _has_edge(earlier, round(old_u), round(old_v), reach, polarity):
                new[k] = _would_have_fired(now, round(u), round(v), polarity, d, twists, pinhole)
    return new


@inline
def _has_edge(surface: Array, u: int, v: int, reach: int, polarity: float) -> bool:
    found = False
    for y in range(max(v - reach, 0), min(v + reach + 1, surface.shape[0])):
        for x in range(max(u - reach, 0), min(u + reach + 1, surface.shape[1])):
            found |= surface[y, x] * polarity >= LEAST_BRIGHTNESS
    return found


@kernel
def _would_have_fired(now: Array, u: int, v: int, polarity: float, d: float, twists: Array, pinhole: Array) -> bool:
    """Whether a still edge at this pixel would have fired alike earlier. If the rig has changed course, it may not.

    Only the flow across an edge makes events, so the two flows are compared along its normal.
    """
    xx, xy, yy = 1e-3, 0.0, 1e-3  # the second moments of the pixels that fired alike, which lie along the edge
    for y in range(max(v - EDGE_RADIUS_PX, 0), min(v + EDGE_RADIUS_PX + 1, now.shape[0])):
        for x in range(max(u - EDGE_RADIUS_PX, 0), min(u + EDGE_RADIUS_PX + 1, now.shape[1])):
            if now[y, x] * polarity >= LEAST_BRIGHTNESS:
                xx, xy, yy = xx + (x - u) ** 2, xy + (x - u) * (y - v), yy + (y - v) ** 2
    focal = pinhole[0]
    ray_x, ray_y, rho = (u - pinhole[1]) / focal, (v - pinhole[2]) / focal, d / (focal * pinhole[3])
    du, dv = image_flow(twists[0], ray_x, ray_y, rho)
    old_du, old_dv = image_flow(twists[1], ray_x, ray_y, rho)
    across_u, across_v = (yy * du - xy * dv) / (xx + yy), (xx * dv - xy * du) / (xx + yy)  # the present normal flow
    squared = across_u * du + across_v * dv
    return squared < (SLOW_PX_S / focal) ** 2 or across_u * old_du + across_v * old_dv > LEAST_EARLIER_FLOW * squared
