"""A proposed correction of the right camera must earn its place: the images must match better with it than without."""

from dataclasses import dataclass, field

import numpy as np

from esvo_py.data import Array
from esvo_py.sync.agreement import LEAST_SCORE, UNMATCHED, USABLE_SCORE, Agreement, best_row_shift, compare
from esvo_py.sync.offset import Line

TRIAL_SNAPSHOTS = 3
ZERO_DISPARITY_PX = 0.25  # about the noise of a match
SIGMAS_TO_WIN = 3.0  # of a sign test over the patches
# The share by which the median patch's mismatch must fall. Chance has given a searched offset 0.04, but never twice.
FITTED_GAIN, SEARCHED_GAIN, REPEATED_GAIN = 0.01, 0.1, 0.05
LARGEST_LOG_RATIO = 0.3  # a patch that changes by more has changed its match


@dataclass
class Trial:
    """A proposal, and how each patch has fared under it."""

    line: Line
    invert: bool = False
    searched: bool = True  # from the wide search or a hint, as opposed to the fit
    repeated: bool = False  # whether the search has found the same before
    sideways: int = 0  # snapshots in which the image moved along the rows
    planned: int = 0  # snapshots
    ratios: list[Array] = field(default_factory=list)  # of the mismatch with it to that without; one array a snapshot
    scores: list[tuple[float, float]] = field(default_factory=list)  # without it and with it; one pair a snapshot
    row_shifts: tuple[int, ...] = ()  # likewise, those that fit the first snapshot best

    def add(self, present: Agreement, proposed: Agreement) -> None:
        """A match at zero disparity proves nothing: on a rail, one camera later sees just what the other saw."""
        telling = (present.mismatch < UNMATCHED) | (proposed.mismatch < UNMATCHED)
        at_infinity = len(proposed.disparity) > 0 and np.median(np.abs(proposed.disparity)) < ZERO_DISPARITY_PX
        self.sideways += present.sideways or proposed.sideways
        self.scores.append((present.score, proposed.score))
        self.ratios.append((proposed.mismatch / present.mismatch)[telling & (not at_infinity)])

    def add_searched(self, left: Array, present: Array, proposed: Array, pixels: Array) -> None:
        """Takes images. Each right one is matched on its best rows, or a tilted camera could pass for a delay."""
        images = present, -proposed if self.invert else proposed
        self.row_shifts = self.row_shifts or tuple(best_row_shift(left, image, pixels) for image in images)
        self.add(*(compare(left, image, pixels, shift) for image, shift in zip(images, self.row_shifts)))

    def won(self, in_use: Line, agreed: bool) -> bool:
        """Whether the images match with it, clearly more patches got better than worse, and by enough.

        `agreed` says that they have matched without it before. A thing that leaves one view can hide that for a while.
        """
        matches_as_it_is = agreed or self.matches(proposed=False, least=LEAST_SCORE)
        if self.sideways > TRIAL_SNAPSHOTS / 2 and not self.invert and matches_as_it_is:
            return False  # the images match either way, and a delay would only look like another depth
        if not self.matches(proposed=True):
            return False
        ratios = np.concatenate(self.ratios)
        if in_use.offset_us and not self.searched:  # the clocks are known to differ, so any gain will do
            return bool(np.log(ratios).clip(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).sum() < 0)
        searched_gain = REPEATED_GAIN if self.repeated or in_use.offset_us else SEARCHED_GAIN
        gain = searched_gain if self.searched else FITTED_GAIN
        lead = np.count_nonzero(ratios < 1) - np.count_nonzero(ratios > 1)
        return bool(lead > SIGMAS_TO_WIN * np.sqrt(len(ratios)) and np.median(ratios) <= 1 - gain)

    def row_shift(self, proposed: bool) -> int:
        """How many rows lower the right image lies, with or without the correction; 0 unless it matches there."""
        return self.row_shifts[proposed] if self.row_shifts and self.matches(proposed) else 0

    def matches(self, proposed: bool, least: float = USABLE_SCORE) -> bool:
        """Whether most snapshots match, with or without the correction."""
        return sum(pair[proposed] >= least for pair in self.scores) > TRIAL_SNAPSHOTS / 2
