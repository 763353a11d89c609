"""The whole calibration. Odometry and batch adjustment take turns, since a better rig finds more and longer tracks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from esvo_py.calibration.targetless import parameters as p
from esvo_py.calibration.targetless.batch import Solution, Unknowns, adjust
from esvo_py.calibration.targetless.edge_factors import EdgeFactors
from esvo_py.calibration.targetless.guess import rough_alignment, snapshots
from esvo_py.calibration.targetless.imu_factors import ImuFactors, imu_links, with_mounting
from esvo_py.calibration.targetless.tracks import Tracks, collect_tracks
from esvo_py.data import Array, Chunk
from esvo_py.errors import CalibrationError
from esvo_py.rig import Rig

SNAPSHOTS, MOST_PASSES = 24, 12
# The tracks are found under the last estimate and lean towards it, so the errors exceed those that least squares gives.
SIGMA_FACTOR = 3.0
SETTLED_SIGMAS = 2.0  # a pass that moves no value of the cameras further is the last
CAMERAS = np.r_[p.LENS.ravel(), p.STEREO]
ALIGNED, SLOW = 0.7, 0.4  # a pass creeps if its step has this cosine with the last one, and this share of its length
MOST_IMU_MISFIT, MOST_GAIN = 4.0, 0.08  # standard deviations (a real IMU gives 2), and a share; more is a fault
MOST_RESIDUAL_PX = 0.25  # in the median; a sound fit has a third of it
LEAST_TRACKED_SHARE = 0.6
MOST_BEHIND = 0.2  # the share of landmarks that may seem behind the cameras, as very far ones do by chance


@dataclass(frozen=True)
class Calibration:
    """The rig that fits a recording best."""

    rig: Rig
    covariance: Array  # of its values, as `parameters` lays them out
    imu_used: bool  # if not, the rig has the mounting that was given, or none
    tracks: Tracks
    solution: Solution


def calibrate(guess: Rig, read: Callable[[Rig], Iterable[Chunk]]) -> Calibration:
    """`read` gives the recording anew for each pass, and may use the latest rig to correct its clocks."""
    change = rough_alignment(guess, islice(snapshots(guess, read(guess)), SNAPSHOTS))
    mounted, last_moves = None, np.zeros(len(CAMERAS))
    for done in range(MOST_PASSES):
        rig = p.changed_rig(mounted or guess, change)
        tracks = collect_tracks(rig, read(rig))
        solution, mounted = _adjust(tracks, guess, mounted, change)
        if np.mean(solution.unknowns.landmarks[:, 2] < 0) > MOST_BEHIND:
            raise CalibrationError("things appear behind the cameras, so left and right are swapped; exchange them")
        covariance = SIGMA_FACTOR**2 * solution.covariance
        step = (solution.change - change)[CAMERAS]
        moves, change = step / np.sqrt(covariance.diagonal()[CAMERAS]), solution.change.copy()
        if done and np.abs(moves).max() < SETTLED_SIGMAS:
            rig = p.changed_rig(mounted or guess, change)
            return _checked(Calibration(rig, covariance, mounted is not None, tracks, solution))
        # The tracks lean towards the last estimate, so a pass can go only a part of the way. It then goes on as far.
        onward = moves @ last_moves
        if onward > max(ALIGNED * np.linalg.norm(moves) * np.linalg.norm(last_moves), SLOW * last_moves @ last_moves):
            change[CAMERAS] += step
        last_moves = moves
    raise _failure(f"the estimate has not settled after {MOST_PASSES} passes")


def _adjust(tracks: Tracks, guess: Rig, mounted: Rig | None, change: Array) -> tuple[Solution, Rig | None]:
    """One pass's adjustment. `mounted` is the guess with a rough mounting, for as long as the IMU fits the cameras."""
    edges, prior = EdgeFactors(tracks, guess), p.prior_rows(guess)
    start = Unknowns(np.r_[change, np.zeros(6 * len(tracks.t_us))], tracks.T_world_left, edges.landmarks)
    cameras_alone = None
    if mounted is None:
        cameras_alone = adjust(start, prior, edges)
        start = cameras_alone.unknowns
        mounted = with_mounting(guess, tracks, start.T_world_left)
    if mounted and (links := imu_links(tracks, mounted.imu_shift_s + change[p.IMU_SHIFT])):
        imu = ImuFactors(tracks, links, mounted, *start)
        solution = adjust(start._replace(states=imu.states), prior, edges, imu)
        if solution.imu_misfit < MOST_IMU_MISFIT and np.abs(solution.change[p.GAINS]).max() < MOST_GAIN:
            return solution, mounted
    start.states[p.VISUAL :] = 0
    return cameras_alone or adjust(start, prior, edges), None


def _checked(found: Calibration) -> Calibration:
    if found.tracks.tracked_share < LEAST_TRACKED_SHARE:
        raise _failure(f"the best fit tracks only {found.tracks.tracked_share:.0%} of the motion")
    if found.solution.residual_px > MOST_RESIDUAL_PX:
        raise _failure(f"the best fit misses the edges by {found.solution.residual_px:.2f} px")
    return found


def _failure(what: str) -> CalibrationError:
    causes = "the lens model or the focal length may be wrong, left and right swapped, or the scene moving or bare"
    return CalibrationError(f"{what}: {causes}; check the guess, and record again with slower motion")
