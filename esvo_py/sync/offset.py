"""The offset between the cameras' clocks as a line in time, fitted to the recent comparisons of their images."""

from collections import deque
from typing import NamedTuple

import numpy as np

from esvo_py.data import Array
from esvo_py.sync.agreement import TERMS, Agreement

REMEMBERED = 60  # comparisons: a minute's worth, over which a crystal's drift is steady
# Prior standard deviations: the offset (ms), its drift (ms/s; crystals stay within 0.1), and the row shifts (px).
PRIOR_SIGMAS = np.array([100.0, 0.5, *[1.0] * (TERMS - 1)])
SIGMAS_TO_BELIEVE = 2.0  # the sigmas are cautious, and a proposal must still win its trial
LINEAR_SHARE = 0.25  # of an exposure's length; an image changes linearly with a shorter delay
# A camera with a higher contrast threshold fires later, by a part of a pixel, which looks like a delay. An exposure
# lasts a few pixels of motion, so this share of its length is no evidence about clocks.
THRESHOLD_LAG = 0.03
LEAST_CORRECTION_US = 1000  # the mapper refines less than this itself


class Line(NamedTuple):
    """How far the right camera's clock is ahead: `offset_us` at `t_us`, and growing by `drift` µs in each µs."""

    t_us: int = 0
    offset_us: int = 0
    drift: float = 0.0

    def at(self, t_us: int) -> int:
        """The offset at another time."""
        return self.offset_us + round(self.drift * (t_us - self.t_us))


class Fit(NamedTuple):
    """A line, and how sure its offset is."""

    line: Line
    sigma_us: float
    least_us: float  # a smaller difference from the offset in use may be chance or bias


class OffsetFit:
    """Weighted least squares. The row shift is fitted too: it is constant, while a delay's effect follows the flow."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int, int, int, Array, Array]] = deque(maxlen=REMEMBERED)

    def add(self, t_us: int, length_us: int, applied_us: int, agreement: Agreement) -> None:
        """Takes the comparison of exposures of `length_us` at `t_us`, made with the offset `applied_us` removed."""
        values, vectors = np.linalg.eigh(agreement.information)
        usable = vectors[:, values > 0]  # noise can make the information negative in some directions
        information, gradient = usable * values[values > 0] @ usable.T, usable @ usable.T @ agreement.gradient
        self._seen.append((t_us, length_us, applied_us, information, gradient))

    def solve(self, now_us: int, applied: Line) -> Fit:
        """The line through all that is remembered. The drift is left out unless it is clear."""
        t_us, length_us, offsets_us, information, gradient = map(np.array, zip(*self._seen))
        applied_us = applied.at(now_us)
        gradient = gradient + information[:, :, 0] * (offsets_us - applied_us)[:, None] / 1e3
        jacobian = np.tile(np.eye(TERMS, TERMS + 1, 1), (len(t_us), 1, 1))  # from the unknowns to each one's terms
        jacobian[:, 0, 0], jacobian[:, 0, 1] = 1, (t_us - now_us) / 1e6
        weights = np.ones(len(t_us))
        for _ in range(2):  # the second time, a comparison counts less the further it was made from the answer
            weighted = jacobian.transpose(0, 2, 1) * weights[:, None, None]
            covariance = np.linalg.inv((weighted @ information @ jacobian).sum(0) + np.diag(PRIOR_SIGMAS**-2.0))
            pull = np.einsum("nik,nk->i", weighted, gradient)
            if abs(covariance[1] @ pull) < SIGMAS_TO_BELIEVE * np.sqrt(covariance[1, 1]):
                covariance -= np.outer(covariance[1], covariance[1]) / covariance[1, 1]  # given that there is no drift
            solution = covariance @ pull
            distance_us = applied_us + 1e3 * jacobian[:, 0] @ solution - offsets_us
            weights = 1 / (1 + (distance_us / (LINEAR_SHARE * length_us)) ** 2)

        sigma_us = 1e3 * float(np.sqrt(covariance[0, 0]))
        bias_us = THRESHOLD_LAG * float(np.average(length_us, weights=information[:, 0, 0] + 1e-12))
        # Equal clocks are exactly equal, so leaving zero takes proof. Unequal ones have no favoured value.
        least_us = sigma_us if applied.offset_us else SIGMAS_TO_BELIEVE * sigma_us + bias_us
        line = Line(now_us, applied_us + round(1e3 * solution[0]), round(float(solution[1]) / 1e3, 9))
        return Fit(line, sigma_us, max(least_us, LEAST_CORRECTION_US))
