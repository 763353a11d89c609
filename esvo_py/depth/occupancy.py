"""Builds the occupancy map from dense depth images, and makes a laser scan of the obstacles around the robot."""

import cv2
import numpy as np

from esvo_py.data import IMU, Array, DepthImage, Finding, Frame, Slice
from esvo_py.depth.dense import Dense
from esvo_py.depth.floor import Floor, find_floor
from esvo_py.depth.shared import HALF_CONFIDENCE_PX, confidence_of, measured_points, points_of
from esvo_py.depth.submaps import OCCUPIED, OccupancyMap, Submap
from esvo_py.depth.voxels import BEAM, RANGE_VOXELS, Voxels
from esvo_py.numerics.geometry import apply, inverse
from esvo_py.rig import Rectified

PERIOD_US = 200_000  # between images: at walking speed a surface is in range for a dozen of them
VOXEL_BASELINES = 0.5  # 5 cm for an indoor rig: its depth error at about 2 m
MEASURED_BEAMS, FILLED_BEAMS = 6000, 12_000  # of an image, at most; the filled ones then lie a voxel apart at 3 m
MOST_SIGMA_PX = 0.7  # an estimate that was not measured again has drifted beyond this, and may be of a thing that left
MOST_SIGMA_VOXELS = 4.0  # a surface whose depth is less certain clears the way towards it, but marks nothing
FILLED_SIGMA_PX = 0.3  # of a filled-in wall
CLEAR_SIGMAS, CLEAR_VOXELS = 2.0, 1.0  # a ray stops clearing this far short of its surface
NORMAL_COLUMNS = 100  # normals are taken over about a hundredth of the image's width
FLOOR_IMAGES = 5  # between two searches for the floor
RECENT_SUBMAPS = 2  # finished ones that help to find the floor, and appear in the scan
MOST_TILT = np.radians(35)  # of the floor against the world's x-y plane, in which the grid lies

SCAN_BEAMS = 360  # all round; a degree is one voxel at 3 m
SCAN_POINTS = 10_000  # of the depth image, at most
SCAN_RANK = 3  # a bearing takes its third nearest point, so that a stray pixel or two stop no robot


class OccupancyMapper:
    """Works in the mapper's world, whose z axis must be within 30 degrees of vertical."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified, self.voxel_m = rectified, float(f"{VOXEL_BASELINES * rectified.baseline_m:.1g}")
        self.floor: Floor | None = None  # near the camera
        self._finished: list[Submap] = []
        self._voxels: Voxels | None = None
        self._active: Submap | None = None  # of `_voxels`, until they change
        self._obstacles: tuple[Submap | None, Array] = None, np.empty((0, 2))  # for the scan, up to that submap
        self._camera = np.zeros(3)
        self._images = self._t_us = 0

    def is_due(self, t_us: int) -> bool:
        """Whether an image of this time is wanted."""
        return abs(t_us - self._t_us) >= PERIOD_US

    def add(self, image: DepthImage, T_world_rect: Array) -> None:
        """Takes a dense image of the still world."""
        beams, camera = self._beams(image, T_world_rect[:3, :3]), T_world_rect[:3, 3]
        if self._voxels and not self._voxels.takes(camera, len(beams)):
            self.finish_submap()
        self._voxels = self._voxels or Voxels(image.t_us, camera, self.voxel_m)
        self._voxels.add(image.t_us, camera, beams)
        self._active, self._camera, self._images, self._t_us = None, camera, self._images + 1, image.t_us
        if self._images % FLOOR_IMAGES == 0 or self.floor is None:
            self._find_floor(self._voxels)

    def finish_submap(self) -> None:
        """The next image begins a new submap. Call it when poses are lost, as the next ones may not line up."""
        if self._voxels:
            self._finished, self._voxels, self._active = self.submaps(), None, None

    def submaps(self) -> list[Submap]:
        """All of them, oldest first, the last as it is now. They never change, so any thread may use them."""
        if self._voxels and not self._active:
            self._active = self._voxels.submap(self._floor_or_default(self._camera))
        return [*self._finished, self._active] if self._active else list(self._finished)

    def scan(self, image: DepthImage, T_world_rect: Array, T_scan_rect: Array, posed: bool) -> Array:
        """The range to the nearest obstacle in each of SCAN_BEAMS bearings from -pi about the scan frame's z axis.

        Obstacles are the image's measured pixels and, if `posed`, the recent submaps'. NaN means that none is known.
        """
        camera = T_world_rect[:3, 3]
        floor = self._floor_or_default(camera)
        lowest_m, highest_m = floor.obstacle_heights(camera, self.voxel_m)
        points = measured_points(image, self._rectified, SCAN_POINTS)
        heights = floor.heights(apply(T_world_rect, points))
        bearings, ranges = _polar(apply(T_scan_rect, points[(heights > lowest_m) & (heights < highest_m)]))
        order = np.lexsort((ranges, bearings))
        bearings, ranges = bearings[order], ranges[order]
        ranked = np.arange(len(ranges)) - np.searchsorted(bearings, bearings) == SCAN_RANK - 1
        scan = np.full(SCAN_BEAMS, np.nan, np.float32)
        scan[bearings[ranked]] = ranges[ranked]

        if posed:
            places = self._recent_obstacles()
            points = np.column_stack([places, np.full(len(places), camera[2])])
            np.fmin.at(scan, *_polar(apply(T_scan_rect @ inverse(T_world_rect), points)))
        return scan

    @property
    def findings(self) -> list[Finding]:
        """What the user should know about the finished map."""
        if not self._images:
            return [Finding("no_occupancy", "there is no occupancy map, as the rig never moved with a known pose")]
        if self.floor is None:
            what = "no floor was found, so all that lies below the camera counts as an obstacle"
            return [Finding("no_floor", f"{what}; the floor must be in view, and the world's z axis must point up")]
        return []

    def _recent_obstacles(self) -> Array:
        """Points (n, 2) in the occupied cells: several in each, so that a near wall leaves no gaps between beams."""
        submaps = self.submaps()[-1 - RECENT_SUBMAPS :]
        if submaps and self._obstacles[0] is not submaps[-1]:
            grid, within = OccupancyMap(submaps).grid(), np.mgrid[0.125:1:0.25, 0.125:1:0.25].reshape(2, -1).T
            cells = np.argwhere(grid.cells.T == OCCUPIED)[:, None] + within
            self._obstacles = submaps[-1], grid.origin[:2] + self.voxel_m * cells.reshape(-1, 2)
        return self._obstacles[1]

    def _floor_or_default(self, camera: Array) -> Floor:
        """Until the floor is found it is taken to be out of range, so that all that is seen counts as an obstacle."""
        return self.floor or Floor(np.array([0.0, 0, 1]), float(camera[2]) - RANGE_VOXELS * self.voxel_m)

    def _find_floor(self, voxels: Voxels) -> None:
        recent = [s.origin + s.surfels["point"][s.surfels["measured"]] for s in self._finished[-RECENT_SUBMAPS:]]
        points, up = np.concatenate([*recent, voxels.measured_points()]), self._floor_or_default(self._camera).up
        found = find_floor(points, self._camera, up, self.voxel_m)
        if found and found.up[2] > np.cos(MOST_TILT):
            self.floor = found

    def _beams(self, image: DepthImage, R_world_rect: Array) -> Array:
        """An even sample of the measured pixels, and one of the filled-in ones."""
        rectified, confidence = self._rectified, confidence_of(image)
        measured = np.flatnonzero(confidence > 1 / (1 + (MOST_SIGMA_PX / HALF_CONFIDENCE_PX) ** 2))
        stride = len(measured) // MEASURED_BEAMS + 1
        measured = measured[self._images % stride :: stride]
        step = int(np.ceil(np.sqrt(confidence.size / FILLED_BEAMS)))
        v, u = np.nonzero((confidence[::step, ::step] == 0) & (image.depth[::step, ::step] > 0))
        pixels = np.concatenate([measured, step * (v * confidence.shape[1] + u)])
        sigma_px = np.full(len(pixels), FILLED_SIGMA_PX)
        sigma_px[: len(measured)] = HALF_CONFIDENCE_PX * np.sqrt(1 / confidence.flat[measured] - 1)

        points = points_of(image, pixels, rectified)
        distance = np.linalg.norm(points, axis=1)
        beams = np.zeros(len(pixels), BEAM)
        beams["direction"] = points / distance[:, None] @ R_world_rect.T
        beams["normal"] = _normals(image, pixels, rectified) @ R_world_rect.T
        distance /= self.voxel_m
        share = np.maximum(sigma_px, FILLED_SIGMA_PX) * points[:, 2] / rectified.focal_times_baseline  # of the distance
        free_until = np.clip(distance / (1 + CLEAR_SIGMAS * share) - CLEAR_VOXELS, 1e-3, RANGE_VOXELS)
        beams["free_until"][: len(measured)] = free_until[: len(measured)]
        beams["surface_at"] = distance * ((distance < RANGE_VOXELS) & (share * distance < MOST_SIGMA_VOXELS))
        return beams


def _normals(image: DepthImage, pixels: Array, rectified: Rectified) -> Array:
    """Unit normals (n, 3) towards the camera, from the gradient of inverse depth. Without one they face the camera."""
    v, u = np.divmod(pixels, rectified.size[0])
    reach, K = max(rectified.size[0] // NORMAL_COLUMNS, 1), rectified.K
    padded = cv2.copyMakeBorder(1 / image.depth, reach, reach, reach, reach, cv2.BORDER_CONSTANT, value=(np.nan,))
    across = padded[v + reach, u + 2 * reach] - padded[v + reach, u]
    down = padded[v + 2 * reach, u + reach] - padded[v, u + reach]
    a, b = np.nan_to_num([across, down]) * K[0, 0] / (2 * reach)
    # On the plane n . p = 1, inverse depth is n . (x, y, 1).
    normals = np.column_stack([a, b, 1 / image.depth[v, u] - (a * (u - K[0, 2]) + b * (v - K[1, 2])) / K[0, 0]])
    return -normals / np.linalg.norm(normals, axis=1, keepdims=True)


def _polar(points: Array) -> tuple[Array, Array]:
    """Each point's nearest beam of the scan, and its range."""
    turns = np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) + 0.5
    return np.rint(SCAN_BEAMS * turns).astype(int) % SCAN_BEAMS, np.hypot(points[:, 0], points[:, 1])


def warm_up() -> None:
    """Compiles the kernels that an occupancy map needs, or loads them from the cache."""
    K, rng = np.array([[50.0, 0, 32], [0, 50, 24], [0, 0, 1]]), np.random.default_rng(0)
    rectified, surface = Rectified((64, 48), K, 0.1, (np.eye(3), np.eye(3))), np.zeros((48, 64), np.int8)
    events = rng.uniform((8, 0, 0, -1), (64, 48, 0, 1), (2000, 4)).astype(np.float32)
    piece = Slice(0, events, events - np.array([4, 0, 0, 0], np.float32), np.empty(0, IMU), 1.0)
    image = Dense(rectified, 0).step(Frame(0, surface, surface, 0.03, (piece,)), {0: (np.eye(4), np.ones(6))})
    assert image
    mapper = OccupancyMapper(rectified)
    mapper.add(image, np.eye(4))
    mapper.submaps()
