"""A triangle mesh through points with normals: marching cubes on their signed distance."""

import numpy as np
from scipy.ndimage import binary_dilation
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from esvo_py.data import Array

BLOCK = 48  # voxels along the side of a block, which is meshed alone so that empty space costs nothing
REACH = 2  # voxels around a point in which the distance is known; a gap of twice this is closed
NEIGHBOURS = 12  # points whose tangent planes are averaged: about a patch of 4 by 3 voxels
FURTHEST = 1.5  # voxels from the nearest point, beyond which a triangle would be invented


def mesh(points: Array, normals: Array, voxel_m: float) -> tuple[Array, Array]:
    """Vertices (n, 3), and triangles (m, 3) that are anticlockwise from the side that the normals point to."""
    places = points.astype(float) / voxel_m
    tree, vertices, triangles, count = KDTree(places), [np.empty((0, 3))], [np.empty((0, 3), int)], 0
    corners = np.mgrid[-1:2:2, -1:2:2, -1:2:2].reshape(3, -1).T
    blocks = np.concatenate([np.unique((places + REACH * corner) // BLOCK, axis=0) for corner in corners])
    for low in BLOCK * np.unique(blocks, axis=0):
        near = places[tree.query_ball_point(low + BLOCK / 2, BLOCK / 2 + REACH, p=np.inf)]
        known = np.zeros((BLOCK + 1 + 2 * REACH,) * 3, bool)
        known[tuple(np.rint(near - low + REACH).astype(int).T)] = True
        known = binary_dilation(known, np.ones((3, 3, 3)), REACH)[(slice(REACH, -REACH),) * 3]
        distance = np.ones(known.shape, np.float32)
        distance[known] = _signed_distance(low + np.argwhere(known), tree, normals)
        if distance.min() < 0 < distance.max():
            corner_places, faces, *_ = marching_cubes(distance, 0)
            faces = faces[(tree.query(low + corner_places)[0] < FURTHEST)[faces].all(1)]
            used, faces = np.unique(faces, return_inverse=True)
            vertices.append(voxel_m * (low + corner_places[used]))
            triangles.append(count + faces.reshape(-1, 3))
            count += len(used)
    return np.concatenate(vertices), np.concatenate(triangles)


def _signed_distance(places: Array, tree: KDTree, normals: Array) -> Array:
    """The mean distance to the nearest points' tangent planes, in voxels. Nearer points weigh more."""
    apart, nearest = tree.query(places, list(range(1, min(NEIGHBOURS, tree.n) + 1)))
    along = np.einsum("nki,nki->nk", places[:, None] - tree.data[nearest], normals[nearest])
    return np.average(along, 1, 1 / (1 + apart**2))
