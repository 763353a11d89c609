"""The offset between the cameras' clocks as a line in time, fitted to the recent comparisons of their images."""

from collections import deque
from typing import NamedTuple

import numpy as np

from esvo_py.data import Array
from esvo_py.sync.agreement import TERMS, Agreement

REMEMBERED = 60  # comparisons: a minute's worth, over which a crystal's drift is steady
# Prior standard deviations: the offset (ms), its drift (ms/s; crystals stay within 0.1), and the row shifts (px).
PRIOR_SIGMAS = np.array([100.0, 0.5, 2.0, 2.0, 1.0, 1.0])
OFFSET, DRIFT = 0, 1
SIGMAS_TO_BELIEVE = 2.0  # the sigmas are cautious, and a proposal must still win its trial
LINEAR_SHARE = 0.25  # of an exposure's length; an image changes linearly with a shorter delay
LINEAR_PX = 1.0  # and with a smaller shift than this
# A camera with a higher contrast threshold fires later, by a part of a pixel, which looks like a delay. An exposure
# lasts a few pixels of motion, so this share of its length is no evidence about clocks.
THRESHOLD_LAG = 0.03
SETTLED_SIGMA_US = 2000  # the mapper refines an offset of about this size
LEAST_CORRECTION_US = 1000  # not worth a trial


class Line(NamedTuple):
    """How far the right camera's clock is ahead: `offset_us` at `t_us`, and growing by `drift` µs in each µs."""

    t_us: int = 0
    offset_us: int = 0
    drift: float = 0.0

    def at(self, t_us: int) -> int:
        """The offset at another time."""
        return self.offset_us + round(self.drift * (t_us - self.t_us))


class Fit(NamedTuple):
    """What the comparisons say."""

    line: Line  # the one in use, unless they clearly show another
    misalignment: Array  # the four terms of the row shift, in px
    misalignment_sigma: Array
    settled: bool  # whether they show that the one in use is about right


class OffsetFit:
    """Weighted least squares. The row shift is fitted too: it is constant, while a delay's effect follows the flow."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int, int, Array, Array, Array]] = deque(maxlen=REMEMBERED)

    def add(self, t_us: int, length_us: int, line: Line, misalignment: Array, agreement: Agreement) -> None:
        """Takes the comparison of exposures of `length_us` at `t_us`, with the corrections that it was made under."""
        applied = np.array([line.at(t_us) / 1e3, *misalignment])
        self._seen.append((t_us, length_us, applied, agreement.information, agreement.gradient))

    def solve(self, now_us: int, in_use: Line) -> Fit:
        """The unknowns are the changes to the offset and the drift in use, and the misalignment."""
        t_us, length_us, applied, information, gradient = map(np.array, zip(*self._seen))
        applied[:, 0] -= [in_use.at(t) / 1e3 for t in t_us]
        gradient = gradient + np.einsum("nik,nk->ni", information, applied)
        jacobian = np.tile(np.eye(TERMS, TERMS + 1, 1), (len(t_us), 1, 1))  # from the unknowns to each one's terms
        jacobian[:, 0, 0], jacobian[:, 0, 1] = 1, (t_us - now_us) / 1e6
        reach = np.column_stack([LINEAR_SHARE * length_us / 1e3, np.full((len(t_us), TERMS - 1), LINEAR_PX)])
        weights = np.ones(len(t_us))
        for _ in range(2):  # the second time, a comparison counts less the further it was made from the answer
            weighted = jacobian.transpose(0, 2, 1) * weights[:, None, None]
            covariance = np.linalg.inv((weighted @ information @ jacobian).sum(0) + np.diag(PRIOR_SIGMAS**-2.0))
            pull = np.einsum("nik,nk->i", weighted, gradient)
            drifts = abs(covariance[DRIFT] @ pull) > SIGMAS_TO_BELIEVE * np.sqrt(covariance[DRIFT, DRIFT])
            if not (drifts or in_use.drift):
                column = covariance[DRIFT].copy()  # condition on there being no drift
                covariance -= np.outer(column, column) / column[DRIFT]
            solution = covariance @ pull
            weights = 1 / (1 + (((jacobian @ solution - applied) / reach) ** 2).sum(1))

        change_us, sigma_us = 1e3 * float(solution[OFFSET]), 1e3 * float(np.sqrt(covariance[OFFSET, OFFSET]))
        bias_us = THRESHOLD_LAG * float(np.average(length_us, weights=information[:, 0, 0] + 1e-12))
        # Equal clocks are exactly equal, so leaving zero takes proof. Unequal ones have no favoured value.
        if not in_use.offset_us:
            least_us = SIGMAS_TO_BELIEVE * sigma_us + bias_us
        else:
            least_us = sigma_us if sigma_us < SETTLED_SIGMA_US else SIGMAS_TO_BELIEVE * sigma_us
        misalignment = solution[2:], np.sqrt(covariance.diagonal()[2:])
        if abs(change_us) > max(least_us, LEAST_CORRECTION_US):
            drift = round(in_use.drift + float(solution[DRIFT]) / 1e3, 9)
            return Fit(Line(now_us, in_use.at(now_us) + round(change_us), drift), *misalignment, settled=False)
        settled = sigma_us < SETTLED_SIGMA_US and abs(change_us) < max(sigma_us, LEAST_CORRECTION_US)
        return Fit(in_use, *misalignment, settled)
