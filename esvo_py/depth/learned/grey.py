"""The stereo network's second input: the latest grey frames, moved to where their pixels would be now."""

import cv2
import numpy as np

from esvo_py.data import LEFT, Array, Frame, Grey
from esvo_py.depth.fusion import reprojection
from esvo_py.depth.history import History
from esvo_py.depth.learned.stacks import LOOKUPS, Stacker
from esvo_py.numerics.geometry import inverse, transform
from esvo_py.rig import Rectified

FILL_PX = 31  # beyond the sensor a frame fades out over this distance, so that its border is no edge to match


def grey_now(
    frame: Frame, history: History, guess: Array, rectified: Rectified, stacker: Stacker
) -> tuple[Array, Array | None]:
    """Both frames (2, 1, height, width) from 0 to 1, and where the left one shows anything; or zeros and None."""
    grey, seen = np.zeros((2, 1, *stacker.shape), np.float32), None
    (width, height), (rows, columns) = stacker.size, stacker.shape
    for shot in frame.grey:
        x, y = _sources(shot, inverse(history.pose_at(shot.t_us)) @ history.pose_at(frame.t_us), guess, rectified)
        inside = (shot.image > 0).astype(np.float32)
        image: Array = shot.image.astype(np.float32) / 255
        if not inside.all():
            total, weight = (cv2.blur(part, (FILL_PX, FILL_PX)) for part in (image, inside))
            image += (1 - inside) * (total + 0.05 * image.mean()) / (weight + 0.05)
        image = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        image = cv2.resize(image, stacker.size, interpolation=cv2.INTER_AREA)
        grey[shot.side, 0] = np.pad(image, ((0, rows - height), (0, columns - width)), "edge")
        seen = shot.image > 0 if shot.side == LEFT else seen
    return grey, seen


def _sources(shot: Grey, T_then_now: Array, guess: Array, rectified: Rectified) -> tuple[Array, Array]:
    """For each pixel of the shot's camera now, where it lay in the shot, if the left disparities are `guess`."""
    u, v = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in rectified.size))
    disparity = guess
    for _ in range(LOOKUPS * shot.side):
        disparity = cv2.remap(guess, u + disparity, v, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    T_left_own = transform(np.eye(3), np.array([shot.side * rectified.baseline_m, 0, 0]))
    P = reprojection(inverse(T_left_own) @ T_then_now @ T_left_own, rectified.K, rectified.focal_times_baseline)
    x, y, z = (a * u + b * v + c + d * disparity for a, b, c, d in P.astype(np.float32))
    return x / z, y / z
