"""The edges' part in the batch adjustment. Each landmark is x, y, rho and lag in the left camera of a host keyframe."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from esvo_py.calibration.targetless import parameters as p
from esvo_py.calibration.targetless.tracks import Tracks
from esvo_py.data import LEFT, RIGHT, Array
from esvo_py.mapping.bundle_adjustment import DEGREES_OF_FREEDOM, LAG_WEIGHT
from esvo_py.numerics.edges import HALF_LENGTH_PX
from esvo_py.rig import Rig

EDGE_WEIGHT = 0.25  # observations share errors of lag and lens, so together they say less than they seem to
BATCH = 128  # landmarks are eliminated this many at a time; they share keyframes, so the products are dense


def student_t(squares: Array, dimensions: int = 1) -> tuple[float, Array]:
    """The total cost of residuals with these squared lengths in standard deviations, and the weight of each."""
    nu = DEGREES_OF_FREEDOM
    return float((nu + dimensions) * np.log1p(squares / nu).sum() / 2), (nu + dimensions) / (nu + squares)


def sparse_rows(values: Array, columns: Array, width: int) -> sparse.csr_matrix:
    """The matrix that has values[i, k] in row i and column columns[i, k]."""
    starts = np.arange(len(values) + 1) * values.shape[1]
    return sparse.csr_matrix((values.ravel(), columns.ravel(), starts), (len(values), width))


@dataclass(frozen=True)
class EdgeRows:
    """The linearised observations. All but `residual_px` are weighted to unit variance."""

    cost: float
    residual_px: Array  # measured less predicted
    residual: Array
    by_rig: Array  # (n, VISUAL)
    by_poses: sparse.csr_matrix  # by a step of each keyframe, about the world's axes
    by_landmarks: sparse.csr_matrix
    lags: Array

    def eliminate_landmarks(self, damping: float) -> tuple[Array, sparse.csr_matrix, sparse.csr_matrix]:
        """The Schur complement, over VISUAL, the poses and the right side.

        Also returns L⁻¹ and B, for which the landmarks' step is L⁻ᵀ B (-step, 1).
        """
        n, dense = len(self.lags), np.column_stack([self.by_rig, self.residual])
        blocks = (self.by_landmarks.T @ self.by_landmarks).tobsr((4, 4))
        H_landmarks = np.zeros((n, 4, 4))
        H_landmarks[blocks.indices] = blocks.data
        H_landmarks[:, 3, 3] += EDGE_WEIGHT * LAG_WEIGHT
        H_landmarks += np.eye(4) * (damping * H_landmarks + 1e-3)
        inverse_factors = np.linalg.inv(np.linalg.cholesky(H_landmarks))
        L_inverse = sparse.bsr_matrix((inverse_factors, np.arange(n), np.arange(n + 1))).tocsr()
        coupled = self.by_landmarks.T @ dense
        coupled[3::4, -1] -= EDGE_WEIGHT * LAG_WEIGHT * self.lags
        B = L_inverse @ sparse.hstack([coupled[:, :-1], self.by_landmarks.T @ self.by_poses, coupled[:, -1:]], "csr")

        H, outer = np.zeros((B.shape[1],) * 2), np.r_[: p.VISUAL, -1]
        H[np.ix_(outer, outer)] = dense.T @ dense
        H[p.VISUAL : -1, outer] = self.by_poses.T @ dense
        H[outer, p.VISUAL : -1] = H[p.VISUAL : -1, outer].T
        H[p.VISUAL : -1, p.VISUAL : -1] = (self.by_poses.T @ self.by_poses).toarray()
        for batch in (B[start : start + 4 * BATCH] for start in range(0, 4 * n, 4 * BATCH)):
            used = np.flatnonzero(batch.getnnz(0))
            block = batch[:, used].toarray()
            H[np.ix_(used, used)] -= block.T @ block
        return H, L_inverse, B


class EdgeFactors:
    """An edge is seen across itself only. The ends of its track also hold it loosely along itself."""

    def __init__(self, tracks: Tracks, guess: Rig) -> None:
        seen, self._guess = tracks.observations, guess
        _, starts, counts = np.unique(seen["landmark"], return_index=True, return_counts=True)
        middles, along = seen[starts + counts // 2], seen[np.r_[starts, starts + counts - 1]]
        along["normal"], along["weight"] = along["normal"][:, ::-1] * (-1, 1), HALF_LENGTH_PX**-2
        along["polarity"] = along["flow"] = 0
        seen = np.concatenate([seen, along])
        self._seen = {name: seen[name].copy() for name in seen.dtype.names or ()}
        self._hosts = middles["keyframe"]
        self.landmarks = np.column_stack([middles["point"], np.zeros(len(middles))])  # as the odometry left them

    def linearise(self, change: Array, T_world_left: Array, landmarks: Array) -> EdgeRows:
        """`change` is the rig's."""
        seen, T_hosts = self._seen, T_world_left[self._hosts]
        which, keyframe, normal = seen["landmark"], seen["keyframe"], seen["normal"]
        # Points are multiplied by their inverse depth, so that far ones stay finite.
        in_world = np.einsum("nij,nj->ni", T_hosts[:, :3], np.insert(landmarks[:, :3], 2, 1, axis=1))[which]
        rho, R, origin = landmarks[which, 2:3], T_world_left[keyframe, :3, :3], T_world_left[keyframe, :3, 3]
        in_left = np.einsum("nji,nj->ni", R, in_world - rho * origin)

        by_rig, by_left = np.zeros((len(which), p.VISUAL)), np.empty((len(which), 3))
        predicted, by_rho = np.zeros((2, len(which)))
        for side, T in (LEFT, np.eye(4)), (RIGHT, p.changed_transform(self._guess.T_right_left, change[p.STEREO])):
            own = np.flatnonzero(seen["side"] == side)
            camera, turned = (
                p.changed_camera(self._guess.cameras[side], change[p.LENS[side]]),
                in_left[own] @ T[:3, :3].T,
            )
            pixels, *derivatives = p.project(camera, turned + rho[own] * T[:3, 3])
            by_point, by_lens = (np.einsum("ni,nij->nj", normal[own], by) for by in derivatives)
            predicted[own] = np.einsum("ni,ni->n", normal[own], pixels)
            by_left[own], by_rho[own] = by_point @ T[:3, :3], by_point @ T[:3, 3]
            by_rig[np.ix_(own, p.LENS[side])], by_rig[own, p.LAG[side]] = by_lens, seen["polarity"][own]
            if side == RIGHT:
                by_rig[np.ix_(own, p.STEREO)] = np.hstack([rho[own] * by_point, np.cross(turned, by_point)])
                by_rig[own, p.RIGHT_AHEAD] = -seen["flow"][own]
        linear = np.r_[p.LAG, p.RIGHT_AHEAD]
        predicted += by_rig[:, linear] @ change[linear] + seen["polarity"] * landmarks[which, 3]
        residual_px = np.einsum("ni,ni->n", normal, seen["pixel"]) - predicted

        by_world = np.einsum("nij,nj->ni", R, by_left)
        by_host = np.hstack([rho * by_world, np.cross(in_world, by_world)])
        by_landmark = np.einsum("ni,nij->nj", by_world, T_hosts[:, :3, [0, 1, 3, 3]][which])
        by_landmark[:, 2] += by_rho - np.einsum("ni,ni->n", by_world, origin)
        by_landmark[:, 3] = seen["polarity"]

        cost, weight = student_t(seen["weight"] * residual_px**2)
        scale = np.sqrt(EDGE_WEIGHT * weight * seen["weight"])[:, None]
        poses = 6 * np.column_stack([self._hosts[which], keyframe])[..., None] + np.arange(6)
        return EdgeRows(
            EDGE_WEIGHT * (cost + LAG_WEIGHT * float(landmarks[:, 3] @ landmarks[:, 3]) / 2),
            residual_px,
            scale[:, 0] * residual_px,
            scale * by_rig,
            sparse_rows(scale * np.hstack([by_host, -by_host]), poses, 6 * len(T_world_left)),
            sparse_rows(scale * by_landmark, 4 * which[:, None] + np.arange(4), landmarks.size),
            landmarks[:, 3],
        )
