"""Checks on the first frames that the two cameras stand as the calibration says."""

from dataclasses import replace

import numpy as np

from esvo_py.data import Frame
from esvo_py.mapping import initialisation, matching

ROW_SHIFTS = np.arange(-12, 13)
MISALIGNED_PX = 0.5
PROBES, FEWEST_MATCHES = 120, 15


def survey(frame: Frame) -> tuple[float, bool] | None:
    """How many pixels too low the right image lies, and whether disparities are negative, as in a swapped pair.

    None if the frame shows too little to tell.
    """
    spacing_px = frame.left.shape[1] / 40
    pixels = initialisation.fresh_edges(frame.left, spacing_px, PROBES)[:, :2].astype(np.int32)
    widest = matching.widest_disparity(frame.left.shape[1])
    trials = np.array(
        [
            matching.match(frame.left, frame.right, pixels, -widest, widest, shift, initialisation.PATCH_HALF_PX)
            for shift in ROW_SHIFTS.tolist()
        ]
    )
    evidence = np.maximum(trials[..., matching.SCORE] - initialisation.LEAST_SCORE, 0).sum(1)
    best = int(evidence[1:-1].argmax()) + 1
    before, peak, after = evidence[best - 1 : best + 2]
    shift = ROW_SHIFTS[best] + np.clip((after - before) / (2 * (2 * peak - before - after) + 1e-9), -0.5, 0.5)
    if peak < 1.5 * np.median(evidence):  # upright edges match on any row, so the calibration is believed
        best, shift = len(ROW_SHIFTS) // 2, 0
    disparity, score, margin = trials[best].T
    clear = (score > initialisation.LEAST_SCORE) & (margin > initialisation.LEAST_MARGIN)
    return (float(shift), bool(np.mean(disparity[clear] < -1) > 0.6)) if clear.sum() >= FEWEST_MATCHES else None


def realigned(frame: Frame, shift_px: float) -> Frame:
    """The frame with its right side raised, for methods that do not model the misalignment themselves."""
    if abs(shift_px) <= MISALIGNED_PX:
        return frame
    lift = np.array([0, shift_px, 0, 0], np.float32)
    slices = tuple(replace(piece, right=piece.right - lift) for piece in frame.slices)
    return replace(frame, right=np.roll(frame.right, -round(shift_px), axis=0), slices=slices)
