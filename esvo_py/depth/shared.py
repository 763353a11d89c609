"""What the depth methods have in common. They work on disparities: float32 pixels, not positive where unknown."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import Rectified

LEAST_DISPARITY_PX = 0.5  # anything further cannot be told from infinity
FRESH_SLICES = 2  # events of the last 20 ms are where things are now; older ones are their trails
AGREEMENT_PX = 1.0  # two disparities this close are taken as one surface
HALF_CONFIDENCE_PX = 0.5  # the sigma of disparity whose confidence is one half
MATCH_VARIANCE = 0.25**2  # px², of a disparity whose neighbours all agree: what sub-pixel interpolation leaves
PEAK_HALF_WIDTH = 2  # in steps of disparity: a local maximum this near the highest is part of it


def depth_image(t_us: int, disparity: Array, variance: Array, rectified: Rectified) -> DepthImage:
    """Turns disparity into depth, and its variance into confidence. A filled-in pixel has infinite variance."""
    known = disparity >= LEAST_DISPARITY_PX
    depth = rectified.focal_times_baseline / np.where(known, disparity, np.float32(np.nan))
    return DepthImage(t_us, depth, np.where(known, 1 / (1 + variance / HALF_CONFIDENCE_PX**2), np.float32(0)))


def confidence_of(image: DepthImage) -> Array:
    """An image that gives none is taken at its word."""
    return (image.depth > 0).astype(np.float32) if image.confidence is None else image.confidence


def points_of(image: DepthImage, pixels: Array, rectified: Rectified) -> Array:
    """The points (n, 3) in the rectified frame of the pixels with these flat indices."""
    v, u = np.divmod(pixels, rectified.size[0])
    rays = np.column_stack([u, v, np.ones(len(u))]) @ np.linalg.inv(rectified.K).T
    return rays * image.depth[v, u, None]


def measured_points(image: DepthImage, rectified: Rectified, most: int) -> Array:
    """An even sample of the pixels that were not filled in, as points (n, 3) in the rectified frame."""
    pixels = np.flatnonzero(confidence_of(image))
    return points_of(image, pixels[:: len(pixels) // most + 1], rectified)


def mask_of(pixels: Array, shape: tuple[int, ...], radius: int) -> Array:
    """True within `radius` of any of the pixels (u, v)."""
    mask = np.zeros(shape, np.uint8)
    mask[pixels[:, 1], pixels[:, 0]] = 1
    return grown(mask, radius).view(bool)


def grown(image: Array, radius: int) -> Array:
    """The largest value within a square around each pixel."""
    return cv2.dilate(image, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))


def pixels_of(events: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """Those of a slice's events that lie in the image, and their pixels (u, v) as int32."""
    pixels = np.rint(events[:, :2]).astype(np.int32)
    inside = ((pixels >= 0) & (pixels < size)).all(1)
    return events[inside], pixels[inside]


def fresh_events(frame: Frame, size: tuple[int, int]) -> tuple[Array, Array]:
    """The latest left events, none older than the surface's decay, and their pixels (u, v)."""
    events = []
    for piece in frame.slices[-FRESH_SLICES:]:
        events.append(piece.left[piece.left[:, 2].searchsorted((frame.t_us - piece.t_us) * 1e-6 - frame.decay_s) :])
    return pixels_of(np.concatenate(events), size)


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


@inline
def image_flow(twist: Array, x: float, y: float, rho: float) -> tuple[float, float]:
    """The velocity of a still point at normalised (x, y) and inverse depth `rho`, in focal lengths a second."""
    dz = twist[4] * x - twist[3] * y - twist[2] * rho
    return twist[5] * y - twist[4] - twist[0] * rho - x * dz, twist[3] - twist[5] * x - twist[1] * rho - y * dz


@inline
def parabola_peak(before: float, peak: float, after: float) -> float:
    """How far from the middle of three evenly spaced scores their parabola's vertex lies, in steps."""
    return (after - before) / (2 * (2 * peak - before - after) + 1e-9)


@kernel
def clear_peak(scores: Array, least: float, most_rivalry: float) -> float:
    """The sub-pixel place of the highest score. NaN if it is at an end, too low, or fails the peak ratio test."""
    best, rival = 0, 0.0
    for k in range(len(scores)):
        best = k if scores[k] > scores[best] else best
    if best == 0 or best == len(scores) - 1 or scores[best] < least:
        return np.nan
    for k in range(1, len(scores) - 1):
        if scores[k] > rival and abs(k - best) > PEAK_HALF_WIDTH and scores[k] >= max(scores[k - 1], scores[k + 1]):
            rival = scores[k]
    if rival >= most_rivalry * scores[best]:
        return np.nan
    return best + parabola_peak(scores[best - 1], scores[best], scores[best + 1])


@kernel
def median_filter(disparity: Array, wanted: Array, radius: int, fewest: int) -> tuple[Array, Array]:
    """At the wanted pixels, the median of the disparities within `radius`, and their variance about it.

    It is NaN unless two in three of them, and at least `fewest`, lie within AGREEMENT_PX of it.
    """
    height, width = disparity.shape
    medians, variance = np.full((height, width), np.nan, np.float32), np.zeros((height, width), np.float32)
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
            median, inliers, squares = np.float32(np.inf), 0, 0.0
            for i in range(n):  # counting has no branches, and beats sorting for so few
                below = 0
                for j in range(n):
                    below += near[j] <= near[i]
                if 2 * below > n:
                    median = min(median, near[i])
            for i in range(n):
                inliers += abs(near[i] - median) <= AGREEMENT_PX
                squares += min(abs(near[i] - median), AGREEMENT_PX) ** 2
            if inliers >= fewest and 3 * inliers >= 2 * n:
                medians[v, u], variance[v, u] = median, MATCH_VARIANCE + squares / n
    return medians, variance


@kernel
def spread(values: Array, passage: Array) -> None:
    """A recursive edge-aware blur of (rows, columns, n), in place. `passage` is 0 at a barrier and 1 where free."""
    rows, columns, count = values.shape
    for dy, dx in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        for j in range(abs(dy), rows):
            for i in range(abs(dx), columns):
                y, x = j if dy >= 0 else rows - 1 - j, i if dx >= 0 else columns - 1 - i
                share, here, before = min(passage[y, x], passage[y - dy, x - dx]), values[y, x], values[y - dy, x - dx]
                for k in range(count):
                    blend = here[k] + share * (before[k] - here[k])
                    here[k] = blend if blend > np.float32(1e-25) else np.float32(0)  # subnormal numbers are slow
