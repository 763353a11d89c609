"""occupancy.yaml and occupancy.pgm, in the format of Nav2's map server; and the mesh of the same map."""

from pathlib import Path

import numpy as np
import yaml

from esvo_py.data import Array
from esvo_py.depth.submaps import FREE, OCCUPIED, Grid
from esvo_py.errors import ResultsError
from esvo_py.io.results import OCCUPANCY, OCCUPANCY_IMAGE, PLY_TYPES, SINGLE_PRECISION_M, replacing

FREE_GREY, OCCUPIED_GREY, UNKNOWN_GREY = 254, 0, 205
# The map server takes (255 - grey) / 255 for the occupancy. Unknown's is 0.19608, which must lie between these two.
FREE_BELOW, OCCUPIED_ABOVE = 0.196, 0.65


def write_occupancy(folder: Path, grid: Grid) -> None:
    """The image's top row is the grid's last, at the largest y."""
    grey = np.full(grid.cells.shape, UNKNOWN_GREY, np.uint8)
    grey[grid.cells == FREE], grey[grid.cells == OCCUPIED] = FREE_GREY, OCCUPIED_GREY
    height, width = grid.cells.shape
    with replacing(folder / OCCUPANCY_IMAGE) as file:
        file.write(f"P5\n{width} {height}\n255\n".encode() + grey[::-1].tobytes())
    about = {
        "image": OCCUPANCY_IMAGE,
        "mode": "trinary",
        "resolution": float(grid.resolution_m),
        "origin": [*grid.origin[:2].round(6).tolist(), 0.0],  # x, y and yaw
        "negate": 0,
        "occupied_thresh": OCCUPIED_ABOVE,
        "free_thresh": FREE_BELOW,
    }
    with replacing(folder / OCCUPANCY) as file:
        file.write(yaml.safe_dump(about, sort_keys=False, default_flow_style=None).encode())


def read_resolution(folder: Path) -> float:
    """The side of a cell, and of a voxel, in metres."""
    path = folder / OCCUPANCY
    if not path.is_file():
        raise ResultsError(f"there is no {path}; expected the output of a run with --occupancy")
    try:
        resolution_m = float(yaml.safe_load(path.read_bytes())["resolution"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        resolution_m = np.nan
    if not 0 < resolution_m < np.inf:
        raise ResultsError(f"{path} is damaged: it gives no positive resolution; run again")
    return resolution_m


def write_mesh(path: Path, vertices: Array, triangles: Array) -> None:
    """Vertices (n, 3) and triangles (m, 3) as binary PLY: in double precision if they lie far out, as in UTM."""
    kind = "double" if np.abs(vertices).max(initial=0) > SINGLE_PRECISION_M else "float"
    faces = np.zeros(len(triangles), [("corners", "u1"), ("vertices", "<i4", 3)])
    faces["corners"], faces["vertices"] = 3, triangles
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    lines += [f"property {kind} {axis}" for axis in "xyz"]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    with replacing(path) as file:
        file.write("\n".join(lines).encode() + vertices.astype(PLY_TYPES[kind]).tobytes() + faces.tobytes())
