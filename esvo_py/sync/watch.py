"""Compares the two cameras' events, to find an offset between their clocks, an inverted polarity or a doubled stream.

Three things can propose a correction: the fit to small delays (`offset`), the wide search (`rows`), and a hint from
outside. A proposal goes on trial: the cameras' next images are matched with it and without it, and it is applied only
if they then agree better.
"""

from collections import deque

import numpy as np

from esvo_py.data import EVENT, LEFT, RIGHT, Array, Finding
from esvo_py.rig import Rig
from esvo_py.sync.agreement import (
    FEWEST_EVENTS,
    USABLE_SCORE,
    Exposure,
    best_row_shift,
    compare,
    row_basis,
    strongest_patches,
)
from esvo_py.sync.offset import LINEAR_PX, LINEAR_SHARE, SIGMAS_TO_BELIEVE, Line, OffsetFit
from esvo_py.sync.queues import NEVER
from esvo_py.sync.rows import RowPictures
from esvo_py.sync.trial import TRIAL_SNAPSHOTS, Trial

TICK_US = 250_000  # everything is decided at multiples of this, so that nothing depends on the packets
EAGER_US, CALM_US = 8_000_000, 2_000_000  # a comparison each tick for so long after a start, then one in so long
MOST_PIXELS = 100_000  # larger sensors' images are shrunk to this, which bounds the cost
EVENTS_PER_PIXEL = 0.3  # in an exposure; edges move by a few pixels in that time
EXPOSURE_US = 4000, 200_000  # the shortest and the longest
MOST_ROW_EVENTS = 50_000  # a tick and camera, for the wide search
LATEST_US = 1_500_000  # a live camera may be this far behind the other; exposures wait no longer for it
SOUND_SCORE = 0.85  # with this agreement nothing large is wrong, so nothing is searched for
LEAST_HINT_US = 5000  # hints are not more exact than this
SEARCH_US = 1_000_000  # between two wide searches
SAME_SHARE = 0.1  # two searches whose lags differ by less have found the same
COMPARED_EVENTS = 100
REALIGN_PX = 0.25  # a smaller error of the rows hardly changes a match


class StereoWatch:
    """Sees the events as they are corrected so far. `line` and `inverted` are the corrections of the right camera."""

    def __init__(self, rig: Rig) -> None:
        rectified = rig.rectified
        scale = min((MOST_PIXELS / np.prod(rectified.size)) ** 0.5, 1.0)
        self._size = round(rectified.size[0] * scale), round(rectified.size[1] * scale)
        self._maps = [c.to_rectified(R, rectified.K) * np.float32(scale) for c, R in zip(rig.cameras, rectified.R_rect)]
        self._exposure_events = EVENTS_PER_PIXEL * np.prod(rig.left.size) / scale
        self.line, self.inverted, self.doubled = Line(), False, False
        self.scores: deque[float] = deque(maxlen=8)  # of the latest comparisons
        self.agreed = False  # whether the cameras have matched well under the present corrections
        self.settled = False  # whether the offset is also known to be small
        self.upheavals = 0  # corrections so large that a map made before them is wrong
        self.sideways = False  # whether the image last moved along its rows, which hides an offset
        self.tried_us = NEVER  # when the latest trial ended
        self._now_us = self._due_us = self._eager_until_us = NEVER
        self._counts, self._strides, self._newest_us = [0, 0], [1, 1], [self._now_us] * 2
        self._identical, self._length_us = True, EXPOSURE_US[1]
        self._snapshots: list[list[Exposure]] = []  # left, right and, in a trial, right as proposed
        self._fit, self._misalignment = OffsetFit(), np.zeros(4)  # which is removed from the right camera's map
        self._rows: RowPictures | None = None
        self._trial: Trial | None = None
        self._matched_in_trial = False  # whether the cameras have matched without a proposal that was being tried
        self._searched_us = 0  # the lag that the wide search proposed last
        self._tried_hints: deque[int] = deque(maxlen=4)  # and the latest offsets that were given up

    @property
    def on_trial(self) -> bool:
        """Whether a correction is being tried."""
        return self._trial is not None

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the pair, apart from its clocks."""
        found = []
        if self.inverted:
            message = "one camera's polarity is inverted; this is undone, but check its driver or converter"
            found.append(Finding("polarity", message))
        if self.doubled:
            message = "the left and right events are identical; give each camera its own topic or file"
            found.append(Finding("same_stream", message))
        return found

    def forget(self) -> None:
        """Call when a camera's clock has jumped. The corrections stay."""
        self._snapshots, self._trial, self._rows, self._fit = [], None, None, OffsetFit()
        self._eager_until_us, self._due_us, self.settled = self._now_us + EAGER_US, self._now_us, False

    def add(self, left: list[Array], right: list[Array], until_us: int) -> None:
        """Takes both cameras' EVENT arrays, in time order and none empty. What it has seen before is ignored."""
        if until_us <= self._now_us:
            return
        self._identical = self._identical and np.array_equal(_columns(left), _columns(right))
        for side, events in ((side, events) for side, parts in enumerate((left, right)) for events in parts):
            first_us, self._newest_us[side] = int(events["t"][0]), int(events["t"][-1])
            stride = self._strides[side]
            if self._rows:
                self._rows.add(side, _every(events, stride, self._counts[side]))
            for exposure in (exposure for snapshot in self._snapshots for exposure in snapshot):
                if exposure.side == side and exposure.start_us <= self._newest_us[side] and first_us < exposure.end_us:
                    exposure.add(_every(events, exposure.stride, self._counts[side]), self._maps[side])
            self._counts[side] += len(events)

    def tick(self, now_us: int, hints_us: list[int]) -> None:
        """Call at each multiple of TICK_US. `hints_us` are offsets that are suspected for other reasons."""
        if now_us <= self._now_us:
            return
        if now_us - self._now_us > EAGER_US:  # the start, or the end of a long pause
            self._now_us = now_us
            self.forget()
        self._now_us = now_us
        if self._counts[LEFT] >= FEWEST_EVENTS:
            self.doubled = self._identical
        length_us = self._exposure_events * TICK_US / max(*self._counts, 1)
        self._length_us = int(np.clip(length_us, *EXPOSURE_US))
        events_in_exposure = max(self._counts) * self._length_us // TICK_US
        self._strides = [count // MOST_ROW_EVENTS + 1 for count in self._counts]
        self._counts, self._identical = [0, 0], True

        while self._snapshots and all(map(self._is_complete, self._snapshots[0])):
            self._evaluate(self._snapshots.pop(0), hints_us)
        if self._trial and self._trial.planned == TRIAL_SNAPSHOTS and not self._snapshots:
            self._conclude(self._trial)
        if self._rows:
            self._search(self._rows)
        self._plan(stride=events_in_exposure // MOST_PIXELS + 1)

    def _is_complete(self, exposure: Exposure) -> bool:
        return max(self._newest_us[exposure.side], self._now_us - LATEST_US) >= exposure.end_us

    def _plan(self, stride: int) -> None:
        """Opens the exposures of the next snapshot, if one is due."""
        now_us, trial = self._now_us, self._trial
        starts = [(LEFT, now_us), (RIGHT, now_us)]
        if trial:
            if trial.planned == TRIAL_SNAPSHOTS:
                return
            trial.planned += 1
            change_us = trial.line.at(now_us) - self.line.at(now_us)
            start_us = now_us + max(-change_us, 0)  # all three exposures must lie ahead
            starts = [(LEFT, start_us), (RIGHT, start_us), (RIGHT, start_us + change_us)]
        elif now_us < self._due_us:
            return
        self._due_us = now_us + (TICK_US if now_us < self._eager_until_us and not self.settled else CALM_US)
        self._snapshots.append([Exposure(side, self._size, t_us, self._length_us, stride) for side, t_us in starts])

    def _evaluate(self, snapshot: list[Exposure], hints_us: list[int]) -> None:
        if min(exposure.events for exposure in snapshot) < FEWEST_EVENTS:
            return
        left, right, *proposed = (exposure.image() for exposure in snapshot)
        pixels, trial = strongest_patches(left), self._trial
        if trial and proposed and trial.searched:
            trial.add_searched(left, right, proposed[0], pixels)
            return

        present = compare(left, right, pixels)
        self.scores.append(present.score)
        self.sideways = present.sideways
        self.agreed |= present.score >= SOUND_SCORE
        self.settled &= present.score >= USABLE_SCORE
        if present.score >= USABLE_SCORE:
            start_us, end_us = snapshot[LEFT].start_us, snapshot[LEFT].end_us
            self._fit.add(start_us, end_us - start_us, self.line, self._misalignment, present)
        if trial:
            is_first = not (trial.scores or self.line.offset_us)
            if proposed and is_first and (shift := best_row_shift(left, proposed[0], pixels)):
                self._start_fit_again(shift)  # the rows are off even with the correction, so the fit was misled
            elif proposed:
                trial.add(present, compare(left, proposed[0], pixels))
            return
        if present.score < SOUND_SCORE:
            if not (self._rows or self.settled):
                self._rows = RowPictures(self._maps, self._size[1], self._now_us)
            self._try_hints(hints_us)
            unproven = not (self._trial or self.agreed)
            if unproven and compare(left, -right, pixels).score > max(present.score, USABLE_SCORE):
                self._trial = Trial(self.line, invert=True)
        if not self._trial and present.score >= USABLE_SCORE:
            self._try_fit()

    def _try_hints(self, hints_us: list[int]) -> None:
        known_us = [self.line.at(self._now_us), *self._tried_hints]
        if fresh := [hint for hint in hints_us if min(abs(hint - known) for known in known_us) > LEAST_HINT_US]:
            self._tried_hints.append(fresh[0])
            self._trial = Trial(Line(self._now_us, fresh[0]))

    def _try_fit(self) -> None:
        """The rows are aligned first, or a tilted camera could pass for a delay."""
        fit = self._fit.solve(self._now_us, self.line)
        self.settled = fit.settled
        change_px = fit.misalignment - self._misalignment
        if (np.abs(change_px) > np.maximum(SIGMAS_TO_BELIEVE * fit.misalignment_sigma, REALIGN_PX)).any():
            self._realign(change_px)
        elif fit.line != self.line:
            self._trial = Trial(fit.line, searched=False)

    def _start_fit_again(self, row_shift: int) -> None:
        self._realign(np.array([row_shift, 0, 0, 0]))
        self._fit, self._trial = OffsetFit(), None

    def _realign(self, change_px: Array) -> None:
        """Only the watch's own view is aligned; the stages estimate the rig for themselves."""
        to_rectified = self._maps[RIGHT]
        to_rectified[..., 1] -= row_basis(to_rectified, self._size) @ change_px.astype(np.float32)
        self._misalignment, self._snapshots = self._misalignment + change_px, []

    def _search(self, rows: RowPictures) -> None:
        """The wide search. A trial of the fit gives way to it, since the fit holds only for a part of an exposure."""
        span_us, most_us = rows.span_us(self._now_us)
        if span_us and span_us % SEARCH_US == 0 and not (self._trial and self._trial.searched):
            peak = rows.peak()
            lag_us = peak.lag_us if peak and abs(peak.lag_us) > LINEAR_SHARE * self._length_us else 0  # else the fit's
            if peak and (lag_us or peak.inverted or peak.misaligned):
                line = Line(self._now_us, self.line.at(self._now_us) + lag_us, self.line.drift)
                repeated = abs(lag_us - self._searched_us) < SAME_SHARE * abs(lag_us)
                self._snapshots, self._searched_us = [], lag_us
                self._trial = Trial(line, peak.inverted, repeated=repeated)
        if self.settled or (span_us + TICK_US > most_us and not rows.widen()):
            self._rows = None

    def _conclude(self, trial: Trial) -> None:
        self._trial, won = None, trial.won(self.line, self.agreed or self._matched_in_trial)
        self._matched_in_trial |= trial.matches(proposed=False)
        self.tried_us = self._now_us
        if abs(shift_px := trial.row_shift(won)) > LINEAR_PX:  # less is left to the fit
            self._start_fit_again(shift_px)
        if won:
            self._tried_hints.append(self.line.at(self._now_us))
            self.line, self.inverted = trial.line, self.inverted != trial.invert
            self._rows, self._eager_until_us = None, self._now_us + EAGER_US
        if won and trial.searched:
            self.upheavals += 1
            self.forget()


def compile_watch() -> None:
    """Compiles or loads the kernels now, since a live node cannot wait for that later."""
    size, events, to_rectified = (64, 64), np.zeros(1, EVENT), np.zeros((1, 1, 2), np.float32)
    exposure = Exposure(LEFT, size, 0, 1, 1)
    exposure.add(events, to_rectified)
    compare(image := exposure.image(), image, strongest_patches(image))
    RowPictures([to_rectified], size[1], 0).add(LEFT, events)


def _columns(parts: list[Array]) -> Array:
    """The x of the first events, which are enough to tell two streams apart."""
    return np.concatenate([[], *(events["x"][:COMPARED_EVENTS] for events in parts)])[:COMPARED_EVENTS]


def _every(events: Array, stride: int, before: int) -> Array:
    """Every so-many-th event of a stream of which `before` have gone by."""
    return events if stride == 1 else events.take(np.arange(-before % stride, len(events), stride))
