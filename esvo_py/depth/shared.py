"""What the depth methods have in common. They work on disparities: float32 pixels, NaN where unknown."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import Rectified

LEAST_DISPARITY_PX = 0.5  # anything further cannot be told from infinity
FRESH_SLICES = 2
AGREEMENT_PX = 1.0


def depth_image(t_us: int, disparity: Array, rectified: Rectified, confidence: Array | None = None) -> DepthImage:
    """Turns disparity into depth."""
    depth = rectified.focal_times_baseline / np.where(disparity >= LEAST_DISPARITY_PX, disparity, np.float32(np.nan))
    return DepthImage(t_us, depth, None if confidence is None else np.where(depth > 0, confidence, np.float32(0)))


def pixels_of(events: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """Those of a slice's events that lie in the image, and their pixels (u, v) as int32."""
    pixels = np.rint(events[:, :2]).astype(np.int32)
    inside = ((pixels >= 0) & (pixels < size)).all(1)
    return events[inside], pixels[inside]


def fresh_pixels(frame: Frame, size: tuple[int, int]) -> Array:
    """The pixels (u, v) of the latest left events."""
    return pixels_of(np.concatenate([piece.left for piece in frame.slices[-FRESH_SLICES:]]), size)[1]


def at_events(frame: Frame, pixels: Array, found: Array, rectified: Rectified, radius: int, fewest: int) -> DepthImage:
    """The fresh pixels, and those next to them, take the `consensus` of the disparities found at `pixels`."""
    disparity, fresh = np.full(frame.left.shape, np.nan, np.float32), np.zeros(frame.left.shape, np.uint8)
    disparity[pixels[:, 1], pixels[:, 0]] = found
    u, v = fresh_pixels(frame, rectified.size).T
    fresh[v, u] = 1
    wanted = cv2.dilate(fresh, np.ones((3, 3), np.uint8))
    return depth_image(frame.t_us, consensus(disparity, wanted, radius, fewest), rectified)


@inline
def splat(image: Array, u: float, v: float, weight: float) -> None:
    """Shares a weight among the four pixels around (u, v), which must all exist."""
    x, y = np.uint32(u), np.uint32(v)
    across, lower = u - np.float32(x), (v - np.float32(y)) * weight
    upper, one = weight - lower, np.uint32(1)
    image[y, x] += upper - upper * across
    image[y, x + one] += upper * across
    image[y + one, x] += lower - lower * across
    image[y + one, x + one] += lower * across


@kernel
def clear_peak(scores: Array, least: float, most_rivalry: float) -> float:
    """Where the highest score is, with a fraction. NaN if it is at an end, too low, or rivalled by another peak."""
    best, rival = 0, 0.0
    for k in range(len(scores)):
        best = k if scores[k] > scores[best] else best
    if best == 0 or best == len(scores) - 1 or scores[best] < least:
        return np.nan
    for k in range(1, len(scores) - 1):
        if abs(k - best) > 2 and scores[k] >= max(scores[k - 1], scores[k + 1]):
            rival = max(rival, scores[k])
    before, peak, after = scores[best - 1], scores[best], scores[best + 1]
    return best + (after - before) / (2 * (2 * peak - before - after)) if rival < most_rivalry * peak else np.nan


@kernel
def consensus(disparity: Array, wanted: Array, radius: int, fewest: int) -> Array:
    """At the wanted pixels, the median of the disparities within `radius`.

    It is NaN unless two in three of them, and at least `fewest`, lie within AGREEMENT_PX of it.
    """
    height, width = disparity.shape
    agreed = np.full((height, width), np.nan, np.float32)
    near = np.empty((2 * radius + 1) ** 2, np.float32)
    for v in range(height):
        for u in range(width):
            if not wanted[v, u]:
                continue
            n = 0
            for y in range(max(v - radius, 0), min(v + radius + 1, height)):
                for x in range(max(u - radius, 0), min(u + radius + 1, width)):
                    near[n] = disparity[y, x]
                    n += disparity[y, x] > 0
            median, support = np.float32(np.inf), 0
            for i in range(n):  # counting has no branches, and beats sorting for so few
                below = 0
                for j in range(n):
                    below += near[j] <= near[i]
                if 2 * below > n:
                    median = min(median, near[i])
            for i in range(n):
                support += abs(near[i] - median) <= AGREEMENT_PX
            if support >= fewest and 3 * support >= 2 * n:
                agreed[v, u] = median
    return agreed
