"""Depth for most pixels: semi-global matching (Hirschmüller 2008) of event images, fused over time and filled in."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.completion import complete
from esvo_py.depth.history import POLARITY, U_STEP, V_STEP, History, U, V
from esvo_py.depth.shared import AGREEMENT_PX, depth_image, fresh_pixels, splat
from esvo_py.mapping import matching
from esvo_py.numerics.geometry import inverse
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

PERIOD_US, LONGEST_US = 100_000, 300_000
TRAVEL_BASELINES = 1.0  # a longer way would blur the places where the last depth was wrong
SPARE_RANGE = 2.0
REACH_PX, ENOUGH_EVENTS = 7, 200  # a pixel's time window goes back until this many events lie this near
BLUR_PX, HALF_BRIGHT = 0.7, 0.7  # the count that is drawn at half of full scale
PROBES, BLOCK_PX, WINDOW_PX = 400, 7, 4.0
LEAST_BRIGHTNESS, LEAST_TEXTURE, MOST_MISFIT, NOISE = 6, 10, 0.4, 50  # in grey levels and their squares
FADE, LEAST_WEIGHT = 0.95, 0.05


class Dense:
    """Keeps at most one measured point for each pixel. Filled pixels are made anew for every image."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified, self._history = rectified, History(rectified, LONGEST_US, PERIOD_US)
        self._filled = np.zeros(rectified.size[::-1], np.float32)
        self._points = np.zeros((4, *self._filled.shape), np.float32)  # u, v, disparity, weight
        self._T_world_rect = np.eye(4)
        self._outline: Array = np.empty((0, 2), np.int32)  # of all events so far, as the lens may not fill the image

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The confidence is exactly 0 at the pixels that were filled in."""
        if not self._history.add(frame, poses):
            return None
        left, right = self._event_images()
        pixels = fresh_pixels(frame, self._rectified.size)
        self._carry(poses[frame.t_us][0])
        if len(pixels):
            self._outline = cv2.convexHull(np.concatenate([self._outline, pixels])).reshape(-1, 2)
            fuse(self._points, *_refine(left, right, _semi_global(left, right, pixels)))
        disparity, weight = self._points[2:]
        if not weight.any():
            return None
        self._filled, trusted = complete(disparity, weight, np.abs(left) / np.float32(127))
        trusted &= cv2.fillConvexPoly(np.zeros(left.shape, np.uint8), self._outline, (1,)) > 0
        return depth_image(frame.t_us, self._filled * trusted, self._rectified, weight / (weight + 1))

    def _event_images(self) -> list[Array]:
        """Left and right as int8, signed by polarity. The last image's depth is close enough to undo the motion."""
        counts = np.zeros((2, *self._filled.shape), np.float32)
        newer = np.zeros(counts.shape, np.int16)
        for age, *sides in self._history.rays(self._filled.size, TRAVEL_BASELINES * self._rectified.baseline_m):
            for side, rays in enumerate(sides):
                count_back(rays, self._filled, side, 1 - age, newer[side], counts[side])
        blurred = (cv2.GaussianBlur(image, (0, 0), BLUR_PX) for image in counts)
        return [(127 * image / (np.abs(image) + HALF_BRIGHT)).astype(np.int8) for image in blurred]

    def _carry(self, T_world_rect: Array) -> None:
        K, T_now_then = self._rectified.K, inverse(T_world_rect) @ self._T_world_rect
        turn, shift = K @ T_now_then[:3, :3] @ np.linalg.inv(K), K @ T_now_then[:3, 3]
        self._points = carry(self._points, np.column_stack([turn, shift / self._rectified.focal_times_baseline]))
        self._T_world_rect = T_world_rect


def _semi_global(left: Array, right: Array, pixels: Array) -> Array:
    """Disparities, negative where unknown. Block matching at a few pixels finds the range that is worth searching."""
    probes, widest = pixels[:: len(pixels) // PROBES + 1].copy(), matching.widest_disparity(left.shape[1])
    disparity, score, margin = matching.match(left, right, probes, -1, widest, 0, BLOCK_PX).T
    nearest = np.percentile(np.append(disparity[(score > 0.7) & (margin > 0.1)], 0), 99.5)
    count = 16 * int(np.ceil(min(SPARE_RANGE * nearest + 2, widest) / 16))
    matcher = cv2.StereoSGBM.create(
        0, count, BLOCK_PX, 8 * BLOCK_PX**2, 64 * BLOCK_PX**2, preFilterCap=63, uniquenessRatio=10
    )
    matcher.setMode(cv2.STEREO_SGBM_MODE_SGBM_3WAY)
    matcher.setSpeckleWindowSize(2 * BLOCK_PX**2)
    matcher.setSpeckleRange(1)
    # OpenCV leaves out the first `count` columns.
    wide_left, wide_right = (np.pad(image, ((0, 0), (count, 0))).view(np.uint8) ^ 128 for image in (left, right))
    return matcher.compute(wide_left, wide_right)[:, count:] / np.float32(16)


def _refine(left: Array, right: Array, coarse: Array) -> tuple[Array, Array]:
    """One Lucas-Kanade step, since semi-global matching favours whole pixels. Returns disparities and their weights."""
    u, v = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in left.shape[::-1]))
    a, b = left.astype(np.float32), cv2.remap(right.astype(np.float32), u - coarse, v, cv2.INTER_LINEAR)
    slope_a, slope_b = (cv2.Sobel(image, -1, 1, 0, ksize=1, scale=0.5) * (coarse > 0) for image in (a, b))
    slope = (slope_a + slope_b) / 2
    terms = slope * (slope * coarse + b - a), slope * slope, slope_a * slope_b, (b - a) ** 2, a * a + b * b
    pull, hold, texture, misfit, energy = (cv2.GaussianBlur(term, (0, 0), WINDOW_PX) for term in terms)
    fine = pull / (hold + 1e-3)
    good = (coarse > 0) & (np.abs(fine - coarse) < AGREEMENT_PX) & (np.abs(a) > LEAST_BRIGHTNESS)
    good &= (texture > LEAST_TEXTURE) & (misfit < MOST_MISFIT * energy)
    return fine, good * texture / (misfit + NOISE)


@kernel
def count_back(rays: Array, guess: Array, side: int, fade: float, newer: Array, counts: Array) -> None:
    """Adds events, newest first, where their camera would see them now if the left disparities were `guess`.

    Each weighs less for every `newer` one near it, so busy places get short windows and quiet ones long.
    """
    height, width = counts.shape
    for k in range(rays.shape[1] - 1, -1, -1):
        u, v = rays[U, k], rays[V, k]
        for _ in range(3):
            d = guess[min(max(int(v), 0), height - 1), min(max(int(u), 0), width - 1)]
            u, v = rays[U, k] + d * rays[U_STEP, k], rays[V, k] + d * rays[V_STEP, k]
        u -= side * d
        if 0 <= u < width - 1 and 0 <= v < height - 1 and newer[int(v), int(u)] < ENOUGH_EVENTS:
            splat(counts, u, v, rays[POLARITY, k] * fade * (1 - newer[int(v), int(u)] / ENOUGH_EVENTS))
            for y in range(max(int(v) - REACH_PX, 0), min(int(v) + REACH_PX + 1, height)):
                for x in range(max(int(u) - REACH_PX, 0), min(int(u) + REACH_PX + 1, width)):
                    newer[y, np.uint64(x)] += 1


@kernel
def carry(points: Array, P: Array) -> Array:
    """Moves the points into a new view; P (3, 4) projects (u, v, 1, disparity). The surest keeps a pixel."""
    _, height, width = points.shape
    moved = np.zeros_like(points)
    for j in range(height):
        for i in range(width):
            u, v, d, weight = points[0, j, i], points[1, j, i], points[2, j, i], FADE * points[3, j, i]
            if weight > LEAST_WEIGHT:
                z = max(P[2, 0] * u + P[2, 1] * v + P[2, 2] + P[2, 3] * d, 1e-6)
                new_u = (P[0, 0] * u + P[0, 1] * v + P[0, 2] + P[0, 3] * d) / z
                new_v = (P[1, 0] * u + P[1, 1] * v + P[1, 2] + P[1, 3] * d) / z
                x, y = round(new_u), round(new_v)
                if 0 <= x < width and 0 <= y < height and weight > moved[3, y, x]:
                    moved[0, y, x], moved[1, y, x], moved[2, y, x], moved[3, y, x] = new_u, new_v, d / z, weight
    return moved


@kernel
def fuse(points: Array, disparity: Array, weight: Array) -> None:
    """Averages each new measurement with the point that it agrees with; if they differ, the weaker one gives way."""
    for v in range(weight.shape[0]):
        for u in range(weight.shape[1]):
            new, old = weight[v, u], points[3, v, u]
            if new > LEAST_WEIGHT:
                change = disparity[v, u] - points[2, v, u]
                agree = abs(change) < AGREEMENT_PX
                points[2, v, u] += change * (new / (new + old) if agree else 1.0 * (new > old))
                points[3, v, u] = new + old if agree else abs(new - old)
                if new > old:
                    points[0, v, u], points[1, v, u] = u, v
