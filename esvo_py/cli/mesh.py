"""`esvo mesh`: a triangle mesh of the map of a run with --occupancy."""

import argparse
from pathlib import Path

from esvo_py.depth.mesh import mesh
from esvo_py.errors import ResultsError
from esvo_py.io.occupancy import read_resolution, write_mesh
from esvo_py.io.results import MAP, read_map


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The folder and the file."""
    parser.add_argument("results", type=Path, metavar="DIR", help="the output of a run with --occupancy")
    parser.add_argument("--output", type=Path, metavar="FILE", required=True, help="a new .ply file")


def run(args: argparse.Namespace) -> None:
    """Never replaces a file."""
    if args.output.suffix.lower() != ".ply":
        raise ResultsError(f"a mesh is written as PLY; give {args.output} the ending .ply")
    if args.output.exists():
        raise ResultsError(f"{args.output} exists; remove it or choose another name")
    voxel_m, points = read_resolution(args.results), read_map(args.results / MAP, normals=True)
    if points.shape[1] < 6 or not len(points):
        raise ResultsError(f"{args.results / MAP} has no points with normals; run again with --occupancy")
    vertices, triangles = mesh(points[:, :3], points[:, 3:], voxel_m)
    write_mesh(args.output, vertices, triangles)
    print(f"{len(triangles)} triangles are in {args.output}.")
