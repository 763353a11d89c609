"""Ray casting: what a camera sees of textured rectangles, and how far away that is."""

from dataclasses import replace

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import Camera

LEVELS, TILE = 9, 16
SKY, STRAY_LIGHT = 220.0, 6.0  # in the textures' grey values
BLUR_PX = 1.3


def homographies(rectangles: Array, position: Array, R_world_camera: Array) -> Array:
    """For each rectangle (n, 3, 3), the matrix that takes a ray (x, y, 1) to texture (u, v, 1) over depth."""
    columns = np.stack([rectangles[:, 1], rectangles[:, 2], rectangles[:, 0] - position], -1)
    facing = np.linalg.det(columns) < -1e-9
    H = np.tile((0.0, 0.0, -1.0), (len(rectangles), 3, 1))  # what faces away is never hit
    H[facing] = np.linalg.inv(R_world_camera.T @ columns[facing])
    return H


def ray_depth(rectangles: Array, position: Array, R_world_camera: Array, rays: Array) -> Array:
    """Depth along the camera's z axis for normalised rays (..., 2); infinite for the sky."""
    x, y = np.moveaxis(rays, -1, 0).copy()
    nearest = np.zeros(x.shape)
    for H in homographies(rectangles, position, R_world_camera):
        if H[2, :2].any() or H[2, 2] > 0:
            u, v, w = (a * x + b * y + c for a, b, c in H)
            nearest = np.where((u >= 0) & (u <= w) & (v >= 0) & (v <= w) & (w > nearest), w, nearest)
    with np.errstate(divide="ignore"):
        return 1 / nearest


def mipmaps(textures: list[Array]) -> tuple[Array, Array]:
    """All pyramid levels in one array, and (offset, width, height) for each texture and level."""
    blocks, index, offset = [], np.zeros((len(textures), LEVELS, 3), np.int64), 0
    for i, image in enumerate(textures):
        for level in range(LEVELS):
            h, w = image.shape
            index[i, level] = offset, w, h
            blocks.append(image.ravel())
            offset += image.size
            image = cv2.resize(image, (max(2, w // 2), max(2, h // 2)), interpolation=cv2.INTER_AREA)
    return np.concatenate(blocks), index


class Renderer:
    """Anti-aliased images through one lens."""

    def __init__(self, camera: Camera, texels: Array, index: Array) -> None:
        w, h = camera.size
        self._texels, self._index, self._blur = texels, index, BLUR_PX / camera.K[0, 0]
        # Undistortion stops at a share of a pixel, so pixels a thousand times smaller give exact rays.
        fine = replace(camera, K=np.diag([1000, 1000, 1]) @ camera.K)
        self._rays = fine.undistort(1000 * np.stack(np.meshgrid(np.arange(w), np.arange(h)), -1)).reshape(h, w, 2)
        tiles = [[self._rays[j : j + TILE, i : i + TILE] for i in range(0, w, TILE)] for j in range(0, h, TILE)]
        self._bounds = np.array(
            [[(tile.min((0, 1)) - self._blur, tile.max((0, 1)) + self._blur) for tile in row] for row in tiles]
        )

    def image(self, rectangles: Array, gains: Array, position: Array, R_world_camera: Array) -> Array:
        """Brightness (height, width), with each rectangle lit by its gain."""
        H = homographies(rectangles, position, R_world_camera)
        return _render(H, self._rays, self._bounds, self._blur, self._texels, self._index, gains)


@inline
def _bilinear(texels: Array, index: Array, k: int, level: int, u: float, v: float) -> float:
    offset, w, h = index[k, level, 0], index[k, level, 1], index[k, level, 2]
    x, y = min(max(u * w - 0.5, 0.0), w - 1.001), min(max(v * h - 0.5, 0.0), h - 1.001)
    i, j = int(x), int(y)
    a, b, at = x - i, y - j, offset + j * w + i
    top = texels[at] * (1 - a) + texels[at + 1] * a
    return top * (1 - b) + (texels[at + w] * (1 - a) + texels[at + w + 1] * a) * b


@inline
def _locate(H: Array, k: int, x: float, y: float, blur: float) -> tuple[float, float, float, float, float]:
    """Inverse depth, texture coordinates, and how far those move across the blur."""
    w = H[k, 2, 0] * x + H[k, 2, 1] * y + H[k, 2, 2]
    z = 1 / max(w, 1e-9)
    u = (H[k, 0, 0] * x + H[k, 0, 1] * y + H[k, 0, 2]) * z
    v = (H[k, 1, 0] * x + H[k, 1, 1] * y + H[k, 1, 2]) * z
    du = (abs(H[k, 0, 0] - u * H[k, 2, 0]) + abs(H[k, 0, 1] - u * H[k, 2, 1])) * z * blur + 1e-9
    dv = (abs(H[k, 1, 0] - v * H[k, 2, 0]) + abs(H[k, 1, 1] - v * H[k, 2, 1])) * z * blur + 1e-9
    return w, u, v, du, dv


@inline
def _shade(H: Array, texels: Array, index: Array, gains: Array, k: int, x: float, y: float, blur: float) -> float:
    if k < 0:
        return SKY
    _, u, v, du, dv = _locate(H, k, x, y, blur)
    footprint = min(max(du * index[k, 0, 1], dv * index[k, 0, 2], 1.0), 2.0 ** (LEVELS - 1) - 1)
    level = 0
    while footprint >= 2:
        footprint *= 0.5
        level += 1
    fine, coarse = _bilinear(texels, index, k, level, u, v), _bilinear(texels, index, k, level + 1, u, v)
    return (fine + (coarse - fine) * (footprint - 1)) * gains[k]


@inline
def _may_touch(H: Array, k: int, box: Array) -> bool:
    """False when the rays between the corners of `box` all pass outside one edge of rectangle k."""
    for row in range(2):
        for far in range(2):
            sign = 1.0 - 2 * far
            a = sign * H[k, row, 0] + far * H[k, 2, 0]
            b = sign * H[k, row, 1] + far * H[k, 2, 1]
            c = sign * H[k, row, 2] + far * H[k, 2, 2]
            if max(a * box[0, 0], a * box[1, 0]) + max(b * box[0, 1], b * box[1, 1]) + c < 0:
                return False
    return True


@kernel
def _render(H: Array, rays: Array, bounds: Array, blur: float, texels: Array, index: Array, gains: Array) -> Array:
    height, width = rays.shape[:2]
    image, near = np.empty((height, width), np.float32), np.empty(len(H), np.int64)
    for ty, tx in np.ndindex(bounds.shape[:2]):
        count, box = 0, bounds[ty, tx]
        for k in range(len(H)):
            if _may_touch(H, k, box):
                near[count] = k
                count += 1
        for j in range(ty * TILE, min(height, ty * TILE + TILE)):
            for i in range(tx * TILE, min(width, tx * TILE + TILE)):
                x, y = rays[j, i, 0], rays[j, i, 1]
                # The two nearest rectangles are blended by how much of the pixel the front one covers.
                front, back, w_front, w_back, cover = -1, -1, 1e-6, 1e-6, 1.0
                for m in range(count):
                    k = near[m]
                    if H[k, 2, 0] * x + H[k, 2, 1] * y + H[k, 2, 2] <= w_back:
                        continue
                    w, u, v, du, dv = _locate(H, k, x, y, blur)
                    inside = min(min(u, 1 - u) / du, min(v, 1 - v) / dv) + 0.5
                    if inside <= 0 or max(abs(u - 0.5), abs(v - 0.5)) > 1.5:
                        continue
                    if w > w_front:
                        back, w_back, front, w_front, cover = front, w_front, k, w, min(inside, 1.0)
                    else:
                        back, w_back = k, w
                value = _shade(H, texels, index, gains, front, x, y, blur)
                if cover < 1:
                    value = cover * value + (1 - cover) * _shade(H, texels, index, gains, back, x, y, blur)
                image[j, i] = value + STRAY_LIGHT
    return image
