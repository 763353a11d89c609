"""The submap that is being built: a cube of voxels with log-odds of occupancy, updated by casting rays."""

import numpy as np

from esvo_py.data import Array
from esvo_py.depth.floor import Floor
from esvo_py.depth.submaps import SURFEL, Submap
from esvo_py.numerics.jit import inline, kernel

# One pixel of a depth image, in the world's axes. Distances are along the ray from the camera, in voxels.
BEAM = np.dtype(
    [
        ("direction", "<f4", 3),
        ("normal", "<f4", 3),  # of the surface
        ("free_until", "<f4"),  # 0 if the pixel was filled in
        ("surface_at", "<f4"),  # 0 if the surface is too far, or too uncertain, to be put into one voxel
    ]
)
# `image` is the low byte of the number of the last image that changed the log-odds; `sums` is an index, or 0 for none.
VOXEL = np.dtype([("log_odds", "i1"), ("image", "u1"), ("sums", "<u2")])
SUMS = np.dtype([("point", "<f4", 3), ("normal", "<f4", 3), ("pixels", "<f4"), ("images", "<i4"), ("last", "<i4")])

RANGE_VOXELS = 90  # the longest ray
TRAVEL_VOXELS = 40  # from a submap's first pose to its last; odometry drifts well under a voxel over this way
MOST_SURFELS = 2**16 - 1

# Log-odds are in tenths. An image changes a voxel once, however many of its rays meet it.
HIT, MISS = 9, -4  # probabilities of 0.7 and 0.4: a miss says less, as a ray may pass beside a thin thing
LOWEST, HIGHEST = -20, 35  # clamped, so that a few images can undo any history
OCCUPIED_FROM, FREE_FROM = 2 * HIT, MISS  # a single hit may be a false match, or a passer-by
FILLED_IMAGES = 3  # a filled-in surface counts once this many images have put it into the same voxel
UPRIGHT = 0.5  # of its normal along the vertical, at most: only then is a filled-in surface a wall
FREE_COLUMN_VOXELS = 2  # that rays have crossed above a cell of the floor; one alone may be a false match's


class Voxels:
    """It stands around the camera's first position, along the world's axes."""

    def __init__(self, t_us: int, camera: Array, voxel_m: float) -> None:
        half = RANGE_VOXELS + TRAVEL_VOXELS + 2
        self._voxels = np.zeros((2 * half,) * 3, VOXEL)  # memory is taken only where rays reach
        self._sums, self._count = np.zeros(MOST_SURFELS + 1, SUMS), 1
        self._origin, self._voxel_m = (np.floor(camera / voxel_m) - half) * voxel_m, voxel_m
        self._start = self._camera = camera
        self._low, self._high = np.full(3, half), np.full(3, half + 1)  # the box that rays have reached
        self._first_us = self._last_us = t_us
        self._images = 0

    def takes(self, camera: Array, beams: int) -> bool:
        """Whether there is room for another image, from this position."""
        near = np.linalg.norm(camera - self._start) < TRAVEL_VOXELS * self._voxel_m
        return bool(near) and self._count + beams <= MOST_SURFELS

    def add(self, t_us: int, camera: Array, beams: Array) -> None:
        """Casts the beams of one image. Their distances must not exceed RANGE_VOXELS."""
        self._images, self._last_us, self._camera = self._images + 1, t_us, camera
        start = (camera - self._origin) / self._voxel_m
        self._count = cast_beams(self._voxels, self._sums, self._count, self._images, start, beams)
        ends = beams["direction"] * np.maximum(beams["free_until"], beams["surface_at"])[:, None]
        self._low = np.minimum(self._low, (start + ends.min(0, initial=0)).astype(int) - 1)
        self._high = np.maximum(self._high, (start + ends.max(0, initial=0)).astype(int) + 2)

    def measured_points(self) -> Array:
        """The occupied voxels' mean points (n, 3), in the world."""
        points, _, log_odds = self._surface()
        return self._origin + self._voxel_m * points[log_odds >= OCCUPIED_FROM]

    def submap(self, floor: Floor) -> Submap:
        """A compact copy of the present state."""
        origin = self._origin + self._voxel_m * self._low
        lowest_m, highest_m = floor.obstacle_heights(self._camera, self._voxel_m)
        floor = Floor(floor.up, floor.level - float(floor.up @ origin))

        points, sums, log_odds = self._surface()
        measured = log_odds >= OCCUPIED_FROM
        kept = measured | (sums["images"] >= FILLED_IMAGES) & (log_odds > FREE_FROM)
        surfels, normals = np.zeros(kept.sum(), SURFEL), sums["normal"][kept]
        surfels["point"], surfels["measured"] = self._voxel_m * (points[kept] - self._low), measured[kept]
        surfels["normal"] = normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9)
        surfels["foot"], heights = floor.beneath(surfels["point"]), floor.heights(surfels["point"])
        solid = surfels["measured"] | (np.abs(surfels["normal"] @ floor.up) < UPRIGHT)
        surfels["obstacle"] = solid & (heights > lowest_m) & (heights < highest_m)

        free = self._voxels["log_odds"][tuple(map(slice, self._low, self._high))] <= FREE_FROM
        band = (floor.level + lowest_m) / self._voxel_m, (floor.level + highest_m) / self._voxel_m
        columns = free_columns(free, floor.up, floor.level / self._voxel_m, *band)
        free_floor = (self._voxel_m * columns).astype(np.float32)
        t_us = (self._first_us + self._last_us) // 2
        return Submap(t_us, self._voxel_m, origin, np.array(free.shape), np.packbits(free), surfels, free_floor)

    def _surface(self) -> tuple[Array, Array, Array]:
        """For each voxel in which a beam has ended: the mean point in voxels, the SUMS, and the log-odds."""
        sums = self._sums[1 : self._count]
        points = sums["point"] / sums["pixels"][:, None]
        return points, sums, self._voxels["log_odds"][tuple(points.astype(int).T)]


@kernel
def cast_beams(voxels: Array, sums: Array, count: int, image: int, start: Array, beams: Array) -> int:
    """Marks the beams' ends, and then clears the way to the measured ones. Returns the new count of `sums` in use."""
    for k in range(len(beams)):
        beam = beams[k]
        if beam.surface_at > 0:
            x, y, z = _along(start, beam.direction, beam.surface_at)
            voxel = voxels[int(x), int(y), int(z)]
            if voxel.sums == 0:
                voxel.sums, count = count, count + 1
            own = sums[voxel.sums]
            for axis, value in enumerate((x, y, z)):
                own.point[axis] += value
                own.normal[axis] += beam.normal[axis]
            own.pixels, own.images, own.last = own.pixels + 1, own.images + (own.last != image), image
            if beam.free_until > 0:
                _update(voxel, image, HIT)
    for k in range(len(beams)):
        for step in range(int(beams[k].free_until)):
            x, y, z = _along(start, beams[k].direction, step)
            _update(voxels[int(x), int(y), int(z)], image, MISS)
    return count


@inline
def _along(start: Array, direction: Array, distance: float) -> tuple[float, float, float]:
    return start[0] + distance * direction[0], start[1] + distance * direction[1], start[2] + distance * direction[2]


@inline
def _update(voxel: np.record, image: int, change: int) -> None:
    stamp = image % 255 + 1  # never 0, which an untouched voxel has
    if voxel.image != stamp:
        voxel.image, voxel.log_odds = stamp, min(max(voxel.log_odds + change, LOWEST), HIGHEST)


@kernel
def free_columns(free: Array, up: Array, level: float, lowest: float, highest: float) -> Array:
    """Points (n, 3) of the floor above which voxels are free with `up @ voxel` from lowest to highest. In voxels."""
    margin = int(highest - level) + 1  # a tilted floor's points may lie outside the box
    counts = np.zeros((free.shape[0] + 2 * margin, free.shape[1] + 2 * margin), np.int32)
    for i, j, k in np.ndindex(free.shape):
        if free[i, j, k]:
            along = up[0] * (i + 0.5) + up[1] * (j + 0.5) + up[2] * (k + 0.5)
            if lowest < along < highest:
                x, y = i + 0.5 - (along - level) * up[0], j + 0.5 - (along - level) * up[1]
                counts[int(x + margin), int(y + margin)] += 1
    rows, columns = np.nonzero(counts >= FREE_COLUMN_VOXELS)
    xs, ys = rows + 0.5 - margin, columns + 0.5 - margin
    return np.column_stack((xs, ys, (level - up[0] * xs - up[1] * ys) / up[2]))
