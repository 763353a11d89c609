"""The block mapper: landmarks are initialised by block matching, and refined for as long as events confirm them."""

import math

import numpy as np

from esvo_py.data import FRAME_US, LEFT, RIGHT, SLICE_US, Array, Frame, Keyframe, Poses, Slice
from esvo_py.mapping import initialisation, landmarks
from esvo_py.mapping.cloud import Cloud
from esvo_py.mapping.health import update_health
from esvo_py.mapping.moving import MovingMask
from esvo_py.mapping.neighbours import compare_neighbours
from esvo_py.mapping.recovery import relocate
from esvo_py.mapping.weights import pose_weights
from esvo_py.mapping.window import FEWEST_OBSERVATIONS, Window
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import apply, inverse, moved
from esvo_py.rig import Rig
from esvo_py.settings import Settings

SLICE_S = SLICE_US * 1e-6
GATE_PX = 1.5  # the furthest that an event may lie from its edge: nearly three standard deviations
FLOW_SIGMA = 0.1  # of the typical flow; an edge that moves less across itself may make either polarity
STRAIGHT_PX = 5.0  # an edge is taken to move this far at constant speed, so slow slices are paired together

# A keyframe is due when the image has moved this far, in focal lengths, but not sooner or later than this.
KEYFRAME_TRAVEL, KEYFRAME_US = 0.035, (150_000, 400_000)
FAST_TRAVEL = 0.15  # after this it is due after two frames, or landmarks would leave the view before they are refined
WELL_KNOWN = 400  # proven landmarks in view; with more, keyframes twice as far apart are as accurate
YOUNG_KEYFRAMES = 6  # below this many, keyframes are inserted sooner, to mend the first stereo matches
LEAST_SPACING_PX = 3.0  # between landmarks: about their length. It grows when there are more than the budget
NEW_SHARE = 0.15  # of the budget: the most landmarks that one frame initialises, which bounds its time
NEW_PER_SIDE_PX = 1.6  # the same unless new views come fast; their edges grow with the sensor's side
FULL_SEARCH_EVERY = 3  # the other searches stop a little beyond the nearest landmarks, to save time
MANY_LANDMARKS = 2000  # in view; beyond this, half of the events still place them well
STRAY_MASK_SHARE = 0.15  # of the landmarks; in a still world, cluttered tiles put up to this many under the mask
TRUSTED_SIGMA = 0.015  # of the depth: a landmark that is known worse stays out of depth images and the cloud


class BlockMapper:
    """Holds the landmarks. Between keyframes it sums the residuals of each one's events; a keyframe acts on them."""

    def __init__(self, rig: Rig, settings: Settings, cloud: Cloud, poses_fixed: bool) -> None:
        self._rectified, self._pinhole, self._cloud = rig.rectified, rig.rectified.pinhole, cloud
        self._budget, self._poses_fixed = settings.edge_points, poses_fixed
        capacity = 3 * settings.edge_points
        self._landmarks = np.zeros(capacity, landmarks.LANDMARK)
        self._used = self._landmarks[:0]  # the lowest free slots are filled first, so all later ones are free
        self._sums = np.zeros((2, capacity), e.EVENT_SUMS)
        self._hidden = np.zeros(capacity, bool)  # whether each was under the mask since the last keyframe
        self._since_keyframe: list[tuple[Array, Array]] = []  # the pose and twist at the end of each slice
        self._travel, self._spacing_px, self._searches = 0.0, LEAST_SPACING_PX, 0
        self._hurried = False  # whether the image moves faster than keyframes follow at their usual rate
        self.window = Window(self._landmarks, rig, poses_fixed)
        self.moving = MovingMask(self._pinhole)
        self.keyframe: Keyframe | None = None  # the one that the last step made
        self.dense_keyframes = False  # whether to keep them close together even where the map is well known
        self.piece, self._keyframes, self._retired = 0, 0, [np.empty((0, 3))]
        self._look_from(np.eye(4))

    def step(self, frame: Frame, poses: Poses) -> Array:
        """Takes a frame and the poses of its slices. Returns the correction to apply, from the left, to all poses."""
        self._watch([piece for piece in frame.slices if piece.t_us in poses], poses)
        soonest_us, travel = self._keyframe_spacing()
        waited_us = len(self._since_keyframe) * SLICE_US
        due = waited_us >= KEYFRAME_US[1] or (waited_us >= soonest_us and self._travel >= travel)
        self.keyframe = None
        correction = self._make_keyframe(frame.t_us) if due else np.eye(4)
        T_world_rect, twist = poses[frame.t_us]
        self._look_from(correction @ T_world_rect)
        if due or self.window.linked < YOUNG_KEYFRAMES or self._travel > travel:
            self._add_landmarks(frame, twist)
        return correction

    def provisional_edges(self, frame: Frame, twist: Array) -> Array:
        """Edges from this frame alone, for a tracker that has no map. The map is not changed."""
        found = initialisation.fresh_edges(frame.left, LEAST_SPACING_PX, self._budget // 3)
        new = initialisation.triangulate(
            frame, found, np.eye(4), twist, self.window.misalignment, self._rectified, np.inf
        )
        edges = landmarks.view(new, np.eye(4), self._pinhole)[1]
        edges["weight"] = pose_weights(edges, np.zeros(len(edges)), self._rectified)
        return edges

    @property
    def proven(self) -> Array:
        """For each of `edges`, whether two keyframes have found it where a static edge would be."""
        return self._landmarks["confirmed"][self._slots] >= 2

    def recover(self, frame: Frame, T_world_rect: Array, twist: Array) -> Array | None:
        """After a loss, the correction that puts a guessed pose back into the map. If none does, the map is retired."""
        self._sums, self._since_keyframe, self._travel = np.zeros_like(self._sums), [], 0.0
        fresh = self.provisional_edges(frame, twist)
        for T_guess in (T_world_rect, self._T_world_rect):
            slots, edges = landmarks.view(self._used, inverse(T_guess), self._pinhole)
            T_guess_rect = relocate(edges[self._landmarks["confirmed"][slots] > 1], fresh, self._pinhole)
            if T_guess_rect is not None:
                self._look_from(T_guess @ T_guess_rect)
                return self._T_world_rect @ inverse(T_world_rect)
        self._remove(np.flatnonzero(self._used["health"] > 0))
        self.window.linked = 0
        self.piece += 1
        self._look_from(T_world_rect)
        return None

    def trusted_edges(self, T_world_rect: Array) -> Array:
        """The edges whose depth is worth showing, as seen from a pose."""
        slots, edges = self._slots, self.edges
        if np.abs(T_world_rect - self._T_world_rect).max() > 1e-9:
            slots, edges = landmarks.view(self._used, inverse(T_world_rect), self._pinhole)
        return edges.compress(self._landmarks["trusted"][slots] > 0)

    def observed(self, T_world_rect: Array) -> tuple[Array, Array, Array, Array]:
        """What the newest keyframe saw from this pose: slots, whether for the first time, edges, and observations."""
        slots, edges = landmarks.view(self._used, inverse(T_world_rect), self._pinhole)
        observations = self.window.newest_observations(slots)
        seen = observations["weight"].any(1)
        return slots[seen], self.window.observation_counts[slots[seen]] == 1, edges[seen], observations[seen]

    def local_points(self) -> Array:
        """The trusted landmarks that are still being refined, in the world."""
        return landmarks.positions(self._used, np.flatnonzero((self._used["health"] > 0) & (self._used["trusted"] > 0)))

    @property
    def _well_known(self) -> bool:
        return bool(np.count_nonzero(self.proven) > WELL_KNOWN)

    def _look_from(self, T_world_rect: Array) -> None:
        self._T_world_rect = T_world_rect
        self._slots, self.edges = landmarks.view(self._used, inverse(T_world_rect), self._pinhole)

    def _project(self, edges: Array, T_world_rect: Array, twist: Array) -> list[Array]:
        T_rect_map, misalignment = inverse(T_world_rect) @ self._T_world_rect, self.window.misalignment
        return [e.project(edges, T_rect_map, twist, side, self._pinhole, misalignment) for side in (LEFT, RIGHT)]

    def _watch(self, slices: list[Slice], poses: Poses) -> None:
        """Pairs the events with the landmarks. Many landmarks take turns, by frames, since a keyframe spans several."""
        slots, edges = self._slots, self.edges
        rho = float(edges["rho"].mean()) if len(edges) else 0.0
        self._since_keyframe += [poses[piece.t_us] for piece in slices]
        flow = math.hypot(*poses[slices[-1].t_us][1] * (rho, rho, rho, 1, 1, 1))
        self._travel += flow * SLICE_S * len(slices)
        self._hurried = flow * KEYFRAME_US[0] * 1e-6 >= 2 * KEYFRAME_TRAVEL
        if len(slots) > MANY_LANDMARKS and not self._hurried and self.window.linked >= YOUNG_KEYFRAMES:
            due = (slots + slices[-1].t_us // FRAME_US) & 1 == 0
            slots, edges = slots.compress(due), edges.compress(due)
        sums, flow_px = np.zeros((2, len(slots)), e.EVENT_SUMS), flow * self._pinhole[0]
        size = math.ceil(len(slices) / (1 + flow_px * SLICE_S * len(slices) // STRAIGHT_PX))
        stride = max(size, 2)  # in fast motion, every other slice has events enough
        for group in (slices[start : start + size] for start in range(0, len(slices), stride)):
            middle = group[(len(group) - 1) // 2]
            ends_s = [(piece.t_us - middle.t_us) * 1e-6 for piece in group]
            at_s, span_s = (ends_s[0] - SLICE_S + ends_s[-1]) / 2, ends_s[-1] - ends_s[0] + SLICE_S
            T_world_rect, twist = poses[middle.t_us]
            for side, seen in enumerate(self._project(edges, moved(T_world_rect, at_s * twist), twist)):
                events = _joined([piece.right if side else piece.left for piece in group], ends_s)
                e.observe(seen, events, (at_s, span_s), (GATE_PX, FLOW_SIGMA * flow_px), 0, self._pinhole, sums[side])
        hidden = self.moving.update(edges, sums, GATE_PX)
        self._hidden[slots[hidden]] = True
        landmarks.add_sums(self._sums, slots, sums, hidden)

    def _keyframe_spacing(self) -> tuple[int, float]:
        """The least time and the least travel from one keyframe to the next."""
        if self.window.linked < YOUNG_KEYFRAMES:
            return FRAME_US, KEYFRAME_TRAVEL / 2
        if self._travel > FAST_TRAVEL:
            return 2 * FRAME_US, FAST_TRAVEL
        attentive = self.dense_keyframes or self.window.inertial.in_question
        return KEYFRAME_US[0], KEYFRAME_TRAVEL * (2 if self._well_known and not attentive else 1)

    def _make_keyframe(self, now_us: int) -> Array:
        """Refines poses and landmarks with what was seen since the last one. Returns the correction of the poses."""
        T_world_rect, twist = self._since_keyframe[(len(self._since_keyframe) - 1) // 2]
        mean_twist = np.mean([twist for _, twist in self._since_keyframe], axis=0)
        span_s, t_us = len(self._since_keyframe) * SLICE_S, now_us - len(self._since_keyframe) // 2 * SLICE_US
        self._since_keyframe, self._travel = [], 0.0
        self._look_from(T_world_rect)
        slots, sums = self._slots, self._sums.take(self._slots, axis=1)
        self._sums.view(np.float32)[:, : len(self._used) * landmarks.SUM_FIELDS] = 0
        if np.count_nonzero(sums["count"] > 1) < (1 if self.window.linked < YOUNG_KEYFRAMES else FEWEST_OBSERVATIONS):
            return np.eye(4)

        seen, typical_rho = self._project(self.edges, T_world_rect, twist), float(np.median(self.edges["rho"]))
        self.window.add(t_us, T_world_rect, mean_twist, typical_rho)
        self.window.observe(slots, seen, sums)
        for side in (LEFT, RIGHT):
            landmarks.refine_directions(
                self._landmarks, slots, seen[side], sums[side], inverse(T_world_rect), side, self._pinhole
            )
        self.window.refine_landmarks(slots[self._landmarks["confirmed"][slots] < landmarks.PROVEN])
        T_refined = self.window.adjust(typical_rho, nothing_moves=bool(self._hidden[slots].mean() < STRAY_MASK_SHARE))
        residuals_px = self.window.refine_landmarks(slots)

        hidden, self._hidden = self._hidden[slots], np.zeros_like(self._hidden)
        update_health(self._landmarks, slots, np.stack(seen), sums["count"], residuals_px.T, span_s, hidden)
        unseen = (self.window.observation_counts[: len(self._used)] == 0) & (self._used["health"] > 0)
        unseen[slots[self._landmarks["health"][slots] < 1]] = True
        self._remove(np.flatnonzero(unseen))
        slots, edges = landmarks.view(self._used, inverse(T_refined), self._pinhole)
        self._trust(slots, edges)
        edges = edges.compress((self._landmarks["confirmed"][slots] > 1) & (self._landmarks["health"][slots] > 0))
        retired = apply(inverse(T_refined), np.concatenate(self._retired)).astype(np.float32)
        up = None if (up := self.window.inertial.up) is None else up @ T_refined[:3, :3]
        self.keyframe = Keyframe(self._keyframes, t_us, self.piece, T_refined, edges, up, retired)
        self._keyframes, self._retired = self._keyframes + 1, [np.empty((0, 3))]
        return T_refined @ inverse(T_world_rect)

    def _trust(self, slots: Array, edges: Array) -> None:
        confirmed = self._landmarks["confirmed"][slots]
        certain = (confirmed > 0) & (edges["rho_variance"] < (TRUSTED_SIGMA * edges["rho"]) ** 2)
        agreed, doubled = compare_neighbours(edges, certain, confirmed, self._pinhole)
        self._landmarks["trusted"][slots] = agreed & ~doubled
        self._landmarks["confirmed"][slots[doubled]] = 0  # what they saw, their doubles saw too
        self._remove(slots[doubled])

    def _add_landmarks(self, frame: Frame, twist: Array) -> None:
        seen = e.project(self.edges, np.eye(4), twist, LEFT, self._pinhole, self.window.misalignment)
        in_view = self._slots[seen["rho"] >= 0]
        crowded, room = len(in_view) > 0.9 * self._budget, max(self._budget - len(in_view), 0)
        self._spacing_px = max(self._spacing_px * (1.08 if crowded else 0.97), LEAST_SPACING_PX)
        clean = max(piece.structure for piece in frame.slices[-2:]) > initialisation.CLEAN
        most = int(NEW_SHARE * self._budget)
        if self._well_known or not self._hurried:
            most = min(most, int(NEW_PER_SIDE_PX * math.sqrt(math.prod(self._rectified.size))))
        fresh = initialisation.RECENT if clean else initialisation.FRESH
        found = initialisation.find_edges(frame.left, seen, self._spacing_px, min(most, room), fresh)

        self._searches += 1
        narrow = len(in_view) > 100 and self._searches % FULL_SEARCH_EVERY
        most_rho = 1.3 * np.partition(seen["rho"], -len(seen) // 100)[-len(seen) // 100] if narrow else np.inf
        misalignment = self.window.misalignment
        new = initialisation.triangulate(
            frame, found, self._T_world_rect, twist, misalignment, self._rectified, most_rho
        )

        self._insert(new, in_view)
        self._look_from(self._T_world_rect)
        weight = pose_weights(self.edges, self._landmarks["confirmed"][self._slots], self._rectified)
        self._landmarks["weight"][self._slots] = self.edges["weight"] = weight

    def _insert(self, new: Array, in_view: Array) -> None:
        """If the slots run out, the least observed landmarks outside the view make room."""
        health = self._landmarks["health"][: len(self._used) + len(new)]
        if (lacking := len(new) - np.count_nonzero(health < 1)) > 0:
            worth = np.where(health > 0, self.window.observation_counts, 255)
            worth[in_view] = 255
            self._remove(np.argsort(worth, kind="stable")[:lacking])
        slots = np.flatnonzero(health < 1)[: len(new)]
        self._landmarks.put(slots, new)
        self._used = self._landmarks[: max(len(self._used), slots.max(initial=-1) + 1)]

    def _remove(self, slots: Array) -> None:
        """Trusted landmarks join the global cloud, unless they failed young; old ones mostly fail by occlusion."""
        health, confirmed, trusted = (self._landmarks[name][slots] for name in ("health", "confirmed", "trusted"))
        retired = landmarks.positions(self._landmarks, slots[(trusted > 0) & ((health > 0) | (confirmed > 5))])
        self._cloud.add(retired)
        self._retired.append(retired)
        self._landmarks["health"][slots] = 0
        self._sums.view(np.float32).reshape(2, -1, landmarks.SUM_FIELDS)[:, slots] = 0
        self.window.forget(slots)


def _joined(parts: list[Array], ends_s: list[float]) -> Array:
    """The events of several slices on one scale of time."""
    if len(parts) == 1:
        return parts[0]
    events = np.concatenate(parts)
    events[:, 2] += np.repeat(np.array(ends_s, np.float32), [len(part) for part in parts])
    return events
