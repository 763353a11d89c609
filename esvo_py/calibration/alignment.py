"""Checks that the two cameras stand as the calibration says, and applies what bundle adjustment has found."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from esvo_py.data import Array, Finding, Frame
from esvo_py.mapping import initialisation, matching
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.rig import Rig

ROW_SHIFTS = np.arange(-12, 13)  # px; about three degrees on a small sensor
REALIGNED_PX = 0.5  # a smaller shift rounds to no pixel
MISALIGNED_PX = 0.8  # three standard deviations of a usual calibration
PROBES, FEWEST_MATCHES = 120, 15  # patches of a frame; fewer matches than this give no verdict
SHIFT_EVIDENCE = 2.0  # in scores above the least: about eight patches must match better than on their own rows
CHANCE_SCORE = 0.4  # what a patch's best match mostly reaches in an unrelated image
SURE_AGREEMENT = 0.3  # of the way from that score to 1, on average: no unrelated views agree so well
OVER_NULL = 1.5  # weaker views, as real ones often are, must agree this much better than with a flipped right image
BEHIND_SHARE = 0.6  # of the matches, with a negative disparity: the pair is swapped
STRIKES = 4  # frames with a fault, less those without, before it is named; a repeating texture can mislead one or two
ALONG_BASELINE = 6.0  # times the flow from all other motion, as on a rail

FAULTS = {
    "swapped": "things appear behind the cameras: left and right are swapped, so exchange the two event streams or "
    "their topics; or the calibration's baseline has the wrong sign (the right camera's Tx must be negative); or a "
    "camera has turned sideways by degrees since it was calibrated",
    "mirrored": "the two views do not match, so there is no pose: one image is mirrored or upside down; undo that in "
    "the driver, or calibrate with it",
    "polarity": "one camera's polarity seems inverted, so there is no pose until that is undone",
    "unmatched": "the two views do not match, so there is no pose: the calibration may be another rig's, a camera may "
    "have been knocked, an image may be mirrored, a lens may be covered or out of focus, or the cameras' clocks may be "
    "far apart",
}


class Survey:
    """Matches patches between the two views: over nearby rows until they show a sound pair, and then on its own."""

    def __init__(self) -> None:
        self.passed = False
        self.row_shift_px = 0.0  # how far too low the right image lay when it passed
        self._fault, self._strikes = "", 0

    @property
    def findings(self) -> list[Finding]:
        """The pair's fault, once that is sure."""
        return [Finding(self._fault, FAULTS[self._fault])] if self._fault else []

    @property
    def calm(self) -> bool:
        """Whether the pair has passed, and no frame has spoken against it lately."""
        return self.passed and not self._strikes

    def add(self, frame: Frame, known_shift_px: float) -> None:
        """Takes a frame in which edges move, and the row shift as it is estimated now."""
        pixels = initialisation.fresh_edges(frame.left, frame.left.shape[1] / 40, PROBES)[:, :2].astype(np.int32)
        if len(pixels) < FEWEST_MATCHES:
            return
        if self.passed:
            shift_px, (disparity, score, margin) = known_shift_px, _match(frame, pixels, round(known_shift_px))
        else:
            shift_px, (disparity, score, margin) = _best_rows(frame, pixels)
        clear = (score > initialisation.LEAST_SCORE) & (margin > initialisation.LEAST_MARGIN)
        agreement, null = _agreement(score), 0.0
        if agreement < SURE_AGREEMENT or not self.passed:
            null = max(_agreement(_match(other, pixels, 0)[matching.SCORE]) for other in _flipped(frame))
        better = max(OVER_NULL * agreement, SURE_AGREEMENT)
        if not self.passed and _inverted_agreement(frame, pixels, round(shift_px)) > better:
            self._strike("polarity")  # a thin line would match, with its two edges exchanged and the wrong depth
        elif null > better:
            self._strike("mirrored")
        elif agreement > min(OVER_NULL * null, SURE_AGREEMENT):
            if not self.passed and clear.sum() >= FEWEST_MATCHES and np.mean(disparity[clear] < -1) > BEHIND_SHARE:
                self._strike("swapped")
            else:
                self._strikes = max(self._strikes - 1, 0)
                if not (self._strikes or self.passed) and clear.sum() >= FEWEST_MATCHES:
                    self.passed, self.row_shift_px, self._fault = True, shift_px, ""
        elif len(pixels) == PROBES and not _is_very_near(frame, pixels, round(shift_px)):  # fewer patches may be noise
            # A flip about the sensor's middle also moves the principal point, and so the rows.
            best = max(_agreement(_best_rows(other, pixels)[1][matching.SCORE]) for other in _flipped(frame))
            self._strike("mirrored" if best > better else "unmatched")

    def _strike(self, fault: str) -> None:
        self._strikes = min(self._strikes + 1, STRIKES)
        if self._strikes == STRIKES:
            self.passed, self._fault = False, fault


def _inverted_agreement(frame: Frame, pixels: Array, shift: int) -> float:
    return _agreement(_match(replace(frame, right_surface=-frame.right), pixels, shift)[matching.SCORE])


def _is_very_near(frame: Frame, pixels: Array, shift: int) -> bool:
    """Whether the views match beyond the usual disparities, as when someone passes right in front of the rig."""
    width = frame.left.shape[1]
    search = pixels, matching.widest_disparity(width), width // 2, shift, initialisation.PATCH_HALF_PX
    own, *nulls = (matching.match(frame.left, f.right, *search)[:, matching.SCORE] for f in (frame, *_flipped(frame)))
    return _agreement(own) > OVER_NULL * max(map(_agreement, nulls))


def _flipped(frame: Frame) -> list[Frame]:
    return [replace(frame, right_surface=np.flip(frame.right, axes).copy()) for axes in (0, 1, (0, 1))]


def _agreement(scores: Array) -> float:
    return float(np.mean(np.maximum(scores - CHANCE_SCORE, 0)) / (1 - CHANCE_SCORE))


def _match(frame: Frame, pixels: Array, shift: int) -> Array:
    """The patches' disparities, scores and margins (3, n)."""
    widest = matching.widest_disparity(frame.left.shape[1])
    return matching.match(frame.left, frame.right, pixels, -widest, widest, shift, initialisation.PATCH_HALF_PX).T


def _best_rows(frame: Frame, pixels: Array) -> tuple[float, Array]:
    """The row shift at which the patches match best, and their matches there."""
    trials = np.array([_match(frame, pixels, shift) for shift in ROW_SHIFTS.tolist()])
    evidence = np.maximum(trials[:, matching.SCORE] - initialisation.LEAST_SCORE, 0).sum(1)
    best, unshifted = int(evidence[1:-1].argmax()) + 1, len(ROW_SHIFTS) // 2
    before, peak, after = evidence[best - 1 : best + 2]
    if peak < max(1.5 * np.median(evidence), evidence[unshifted] + SHIFT_EVIDENCE):  # upright edges match on any row
        return 0.0, trials[unshifted]
    vertex = np.clip((after - before) / (2 * (2 * peak - before - after) + 1e-9), -0.5, 0.5)
    return float(ROW_SHIFTS[best] + vertex), trials[best]


def moves_along_baseline(twist: Array, typical_rho: float) -> bool:
    """Whether the rig moves so nearly along its baseline that a camera's delay would only look like another scale."""
    along, *others = twist * np.repeat([typical_rho, 1], 3)
    return bool(abs(along) > ALONG_BASELINE * math.hypot(*others))


def misalignment_findings(shift_px: Array, focal_px: float) -> list[Finding]:
    """Names a right image whose centre lies (u, v) away from where the calibration puts it."""
    parts = [
        f"{math.degrees(abs(px) / focal_px):.2f} degrees ({px:+.1f} px) of {axis}"
        for px, axis in zip(shift_px, ("yaw", "pitch"))
        if abs(px) > MISALIGNED_PX
    ]
    what = f"the right camera is misaligned by {' and '.join(parts)}"
    return [Finding("misaligned", f"{what}; this is corrected, but calibrate again")] if parts else []


def realigned(frame: Frame, shift_px: Array) -> Frame:
    """The frame with its right side moved back by (u, v), for methods that do not model the misalignment."""
    shift_px = np.where(np.abs(shift_px) > REALIGNED_PX, shift_px, 0)
    if not shift_px.any():
        return frame
    back = np.array([*shift_px, 0, 0], np.float32)
    slices = tuple(replace(piece, right=piece.right - back) for piece in frame.slices)
    moved = partial(np.roll, shift=np.rint(-shift_px).astype(int), axis=(1, 0))
    grey = tuple(replace(shot, image=moved(shot.image)) if shot.side else shot for shot in frame.grey)
    return replace(frame, right_surface=moved(frame.right), slices=slices, grey=grey)


def turned_rig(rig: Rig, misalignment: Array) -> Rig:
    """The rig with its right camera turned as these terms say. An error of the principal point counts as a turn."""
    (u, v), R_rect = e.centre_shift(misalignment), rig.rectified.R_rect[1]
    turn = rotation(np.array([-v, u, misalignment[e.ROLL]]) / rig.rectified.K[0, 0])
    return replace(rig, T_right_left=transform(R_rect.T @ turn @ R_rect) @ rig.T_right_left)
