"""The sliding window: keyframes, their observations of landmarks, and the visual-inertial bundle adjustment."""

from dataclasses import dataclass

import numpy as np

from esvo_py.calibration.alignment import moves_along_baseline
from esvo_py.data import Array
from esvo_py.mapping import bundle_adjustment as ba
from esvo_py.mapping import states as s
from esvo_py.mapping.inertial import InertialStates, Waypoint
from esvo_py.mapping.landmarks import PROVEN, carry
from esvo_py.mapping.prior import Prior
from esvo_py.mapping.states import KEYFRAMES
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import adjoint, inverse, moved
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rig

KEPT_RECENT = 3  # keyframes that are never the ones to go
UNSURE_TWISTS = 6  # the first keyframes of a map, whose flow is too rough to time the right camera by
MOST_LANDMARKS = 800  # in a step of the poses; more cost time and bring little
FEWEST_OBSERVATIONS = 30  # of a keyframe that is worth keeping
OBSERVATION_VARIANCE = 0.1**2  # px²: what no number of events averages away
WIDEST_SCATTER_PX = 0.75  # events that scatter more than this come from more than one edge
VISUAL_WEIGHT = 0.5  # observations share errors of lag and lens, so together they say less than they seem to

# The tracker's step from one keyframe to the next is a weak prior, for the directions that nothing else measures.
ODOMETRY_SIGMA_PX, ODOMETRY_SPAN_S = 2.0, 0.15  # over this time; it grows in proportion
ANCHOR_SIGMA_RAD = 1e-3  # the first keyframe's attitude defines the world's
GAUGE_SIGMA = np.repeat([1.0, 0.1], 3)  # m and rad: damps the steps that nothing observes, such as of the whole window

# In the order of `edges.misalignment_basis`: how good a usual calibration is, and how far it drifts in a second.
MISALIGNMENT_SIGMA = np.array([0.15, 0.3, 0.15, 3.0, 1.0, 1.0, 0.3, 1.0, 0.1])
MISALIGNMENT_WALK = 0.01 * np.minimum(MISALIGNMENT_SIGMA, 0.5)
RELEASED_YAW_PX = 0.5  # yaw trades against depth, so its prior is tight; this is over two of its standard deviations


@dataclass
class WindowKeyframe:
    """A keyframe in the window."""

    index: int  # of its pose among the states, and of its observations
    t_us: int
    twist: Array
    rested_us: int  # since the start


class Window:
    """Recent keyframes are close together and old ones far apart, so that the window spans a long baseline.

    A keyframe that leaves is marginalised: what it knew about the others, the IMU and the rig stays in the prior.
    """

    def __init__(self, landmarks: Array, rig: Rig, poses_fixed: bool) -> None:
        self._landmarks, self._pinhole, self._poses_fixed = landmarks, rig.rectified.pinhole, poses_fixed
        self._T_rect_world = np.tile(np.eye(4), (KEYFRAMES, 1, 1))
        self._keyframes: list[WindowKeyframe] = []  # oldest first
        self._observations = ba.no_observations(len(landmarks))
        self._saw = np.zeros((KEYFRAMES, len(landmarks)), bool)
        self._prior = Prior(s.SIZE)
        self._prior.restart(s.MISALIGNMENT, MISALIGNMENT_SIGMA)
        self.inertial = InertialStates(rig, self._prior)
        self.misalignment = np.zeros(e.MISALIGNMENT_TERMS)
        self.covariance = np.eye(s.SIZE)  # of the states, after the last adjustment
        self._yaw_released = False
        self.rested_us = 0  # the time so far in which the rig stood still, and so did not drift
        self.linked = 0  # how many of the newest keyframes share the present landmarks

    @property
    def observation_counts(self) -> Array:
        """For each slot, the number of keyframes that saw it."""
        return self._saw.sum(0, dtype=np.uint8)

    def poses(self) -> tuple[Array, Array]:
        """The keyframes' times and T_world_rect, oldest first."""
        T_rect_world = self._T_rect_world[[keyframe.index for keyframe in self._keyframes]]
        return np.array([keyframe.t_us for keyframe in self._keyframes]), np.linalg.inv(T_rect_world)

    def add(self, t_us: int, T_world_rect: Array, twist: Array, typical_rho: float) -> None:
        """Makes a keyframe, and room for it."""
        if len(self._keyframes) == KEYFRAMES:
            self._marginalise(self._least_useful(typical_rho))
        index = min(set(range(KEYFRAMES)) - {keyframe.index for keyframe in self._keyframes})
        if self._keyframes:
            self._prior.diffuse(s.MISALIGNMENT, MISALIGNMENT_WALK**2 * (t_us - self._keyframes[-1].t_us) * 1e-6)
        else:
            self._prior.restart(s.pose_of(index)[3:], ANCHOR_SIGMA_RAD)
        self._keyframes.append(WindowKeyframe(index, t_us, twist, self.rested_us))
        self._T_rect_world[index], self.linked = inverse(T_world_rect), self.linked + 1

    def observe(self, slots: Array, seen: list[Array], sums: Array) -> None:
        """Gives the newest keyframe each camera's projection of the landmarks in `slots`, and their events' sums."""
        index, twist = self._keyframes[-1].index, self._keyframes[-1].twist
        along_baseline = moves_along_baseline(twist, float(np.median(seen[0]["rho"])))
        shows_delay = self.linked > UNSURE_TWISTS and not along_baseline
        for side in (0, 1):
            made, held_s = ba.of_keyframe(self._observations, index)[:, side], side * 1e-3 * self.misalignment[e.DELAY]
            _record(slots, seen[side], sums[side], self._pinhole, shows_delay, held_s, made, self._saw[index])

    def newest_observations(self, slots: Array) -> Array:
        """The newest keyframe's OBSERVATION records (n, 2) of these landmarks."""
        fields = ba.of_keyframe(self._observations, self._keyframes[-1].index)[slots]
        return np.ascontiguousarray(fields).view(ba.OBSERVATION)[..., 0]

    def forget(self, slots: Array) -> None:
        """Erases the observations of landmarks that are gone. Those of proven ones are marginalised."""
        proven = slots[(self._landmarks["confirmed"][slots] >= PROVEN) & self._saw[:, slots].any(0)]
        if len(proven):
            self._keep(self._visual_system(proven[:MOST_LANDMARKS]))
        self._observations[slots] = 0
        self._saw[:, slots] = False

    def refine_landmarks(self, slots: Array) -> Array:
        """Fits the landmarks to their observations; returns their residuals in px at the newest keyframe, (n, 2)."""
        return ba.refine_landmarks(self._landmarks, slots, self._observations, self._views, self._keyframes[-1].index)

    def adjust(self, typical_rho: float, nothing_moves: bool) -> Array:
        """One Gauss-Newton step on all states but the landmarks. Returns the newest keyframe's T_world_rect."""
        visual = self._visual_system(self._chosen())
        factor = None
        if not self._poses_fixed and len(self._keyframes) > 1:
            before, after = map(self._waypoint, self._keyframes[-2:])
            factor = self.inertial.factor(before, after, 1 / typical_rho)

        system = self._prior.copy()
        system.add_products(visual)
        system.add(np.vstack([self._odometry_rows(typical_rho), self.inertial.gravity_row()]))
        system.H[np.diag_indices(s.SIZE)] += self._damping()
        step, self.covariance = system.solve()
        if factor is not None:
            innovation, shared = factor[:, -1] - factor[:, :-1] @ step, factor[:, :-1] @ self.covariance
            whitening = np.linalg.inv(np.linalg.cholesky(shared @ factor[:, :-1].T + np.eye(len(factor))))
            innovation, shared = whitening @ innovation, whitening @ shared
            if self.inertial.judge(float(innovation @ innovation), nothing_moves):
                self._prior.add(factor)
                step, self.covariance = step + innovation @ shared, self.covariance - shared.T @ shared  # Kalman's
            elif not self.inertial.trusted:  # what its earlier factors said about the poses must go too
                self._prior.restart(s.POSES)
                self.linked = min(self.linked, 2)  # and the map is mended as a young one is
                self._prior.restart(s.pose_of(self._keyframes[0].index)[3:], ANCHOR_SIGMA_RAD)
        self._take(step)
        self._release_yaw()
        self.inertial.take(step, self._waypoint(self._keyframes[-1]))
        return inverse(self._T_rect_world[self._keyframes[-1].index])

    @property
    def _views(self) -> ba.Views:
        return ba.views_of(self._T_rect_world, self.misalignment, self._pinhole)

    def _waypoint(self, keyframe: WindowKeyframe) -> Waypoint:
        return Waypoint(
            keyframe.t_us, inverse(self._T_rect_world[keyframe.index]), keyframe.twist, s.pose_of(keyframe.index)
        )

    def _visual_system(self, slots: Array) -> Array:
        """The normal equations of these landmarks' observations, with the landmarks eliminated."""
        A, B = ba.schur_complement(self._landmarks, slots, self._observations, self._views)
        return VISUAL_WEIGHT * (A - B.T @ B)

    def _keep(self, products: Array) -> None:
        if self._poses_fixed:  # given poses are known, so nothing is learnt about them
            products[s.POSES] = products[:, s.POSES] = 0
        self._prior.add_products(products)

    def _chosen(self) -> Array:
        """The slots of the landmarks that the poses are fitted to: the best confirmed ones."""
        slots = np.flatnonzero(self.observation_counts > min(self.linked // 4, 1))
        return slots[np.argsort(-self._landmarks["confirmed"][slots].clip(max=PROVEN), kind="stable")][:MOST_LANDMARKS]

    def _damping(self) -> Array:
        damping = np.full(s.SIZE, 1e-2)
        damping[s.POSES] = 1e20 if self._poses_fixed else np.tile(GAUGE_SIGMA**-2, KEYFRAMES)
        return damping

    def _odometry_rows(self, typical_rho: float) -> Array:
        """Asks each keyframe to move as the one before it does."""
        indices = np.array([keyframe.index for keyframe in self._keyframes])
        spans = np.diff([keyframe.t_us - keyframe.rested_us for keyframe in self._keyframes]) * 1e-6 / ODOMETRY_SPAN_S
        weights = self._pinhole[0] / ODOMETRY_SIGMA_PX * np.repeat([typical_rho, 1], 3)
        rows = np.zeros((len(spans), 6, s.SIZE + 1))
        for row, before, after, span in zip(rows, indices, indices[1:], spans):
            row[:, 6 * after : 6 * after + 6] = np.eye(6)
            row[:, 6 * before : 6 * before + 6] = -adjoint(
                self._T_rect_world[after] @ inverse(self._T_rect_world[before])
            )
            row *= weights[:, None] / max(span, 1)
        return rows.reshape(-1, s.SIZE + 1)

    def _take(self, step: Array) -> None:
        """Moves the states, and the landmarks along with the newest keyframe."""
        self._prior.follow(step)
        self.misalignment = self.misalignment + step[s.MISALIGNMENT]
        if self._poses_fixed:
            return
        indices = [keyframe.index for keyframe in self._keyframes]
        before = np.linalg.inv(self._T_rect_world[indices])
        after = np.array([moved(T, step[6 * k : 6 * k + 6]) for T, k in zip(before, indices)])
        # Nothing observes where the whole window stands, so the keyframes before the newest stay put on average.
        after[:, :3, 3] -= (after - before)[-1 - KEPT_RECENT : max(len(indices) - 1, 1), :3, 3].mean(0)
        carry(self._landmarks, after[max(len(indices) - 2, 0)] @ inverse(before[max(len(indices) - 2, 0)]))
        self._T_rect_world[indices] = np.linalg.inv(after)

    def _release_yaw(self) -> None:
        """Once the yaw has pulled far against its prior, the calibration is not believed on it any more."""
        if not self._yaw_released and abs(e.centre_shift(self.misalignment)[0]) > RELEASED_YAW_PX:
            self._prior.diffuse(s.MISALIGNMENT[[e.YAW]], MISALIGNMENT_SIGMA[e.PITCH] ** 2)
            self._yaw_released = True

    def _least_useful(self, typical_rho: float) -> WindowKeyframe:
        """One that sees almost nothing any more, or else one that is close to others and far from the present."""
        indices = [keyframe.index for keyframe in self._keyframes]
        counts = np.count_nonzero(self._saw[indices[:-KEPT_RECENT]], axis=1)
        if counts.min() < FEWEST_OBSERVATIONS:
            return self._keyframes[counts.argmin()]
        T = self._T_rect_world[indices]
        centres = -np.einsum("kij,ki->kj", T[:, :3, :3], T[:, :3, 3])
        places = np.column_stack([centres * typical_rho, 0.3 * T[:, 2, :3]])  # a turn gives no parallax, so counts less
        apart = np.linalg.norm(places[: len(counts), None] - places, axis=2) + 1e-4
        crowding = (1 / apart).sum(1) - 1e4  # without itself
        return self._keyframes[np.argmax(crowding * np.sqrt(apart[:, -1]) / np.sqrt(counts))]

    def _marginalise(self, keyframe: WindowKeyframe) -> None:
        slots, index = self._chosen(), keyframe.index
        rows = ba.departing_rows(
            self._landmarks, slots[self._saw[index, slots]], self._observations, self._views, index
        )
        self._keep(VISUAL_WEIGHT * (rows.T @ rows))
        self._prior.restart(s.pose_of(index))
        self._keyframes = [other for other in self._keyframes if other is not keyframe]
        ba.of_keyframe(self._observations, index)[np.flatnonzero(self._saw[index]), :, ba.CERTAINTY] = 0
        self._saw[index] = False


@kernel
def _record(
    slots: Array,
    seen: Array,
    sums: Array,
    pinhole: Array,
    shows_delay: bool,
    held_s: float,
    observations: Array,
    saw: Array,
) -> None:
    """An observation is the projection, moved along its normal by the mean residual of its events.

    If the motion cannot show the camera's delay, the `held_s` that are estimated so far are removed for good.
    """
    for i in range(len(slots)):
        view, count = seen[i], sums[i].count
        if count < 2 or view.rho < 0:
            continue
        residual, polarity = sums[i].r / count, sums[i].polarity / count
        if sums[i].rr / count - residual**2 < WIDEST_SCATTER_PX**2:
            made, flow = observations[slots[i]], view.nx * view.flow_u + view.ny * view.flow_v
            across = residual + polarity * view.lag + (0.0 if shows_delay else held_s * flow)
            made[ba.U], made[ba.V] = view.u - pinhole[1] + across * view.nx, view.v - pinhole[2] + across * view.ny
            made[ba.CERTAINTY], made[ba.POLARITY] = 1 / (e.EVENT_VARIANCE / count + OBSERVATION_VARIANCE), polarity
            made[ba.FLOW], saw[slots[i]] = flow * shows_delay, True
