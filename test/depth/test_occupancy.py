"""The occupancy map, its files, its scan and its mesh, from exact depth images of a corridor with a box in it."""

import cv2
import numpy as np
import pytest
import yaml

from esvo_py.cli.main import main
from esvo_py.data import DepthImage
from esvo_py.depth.floor import find_floor
from esvo_py.depth.mesh import mesh
from esvo_py.depth.occupancy import PERIOD_US, SCAN_BEAMS, OccupancyMapper
from esvo_py.depth.submaps import FREE, OCCUPIED, UNKNOWN, OccupancyMap
from esvo_py.io.results import read_map
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.numerics.geometry import R_BODY_OPTICAL, rotation, transform
from esvo_py.rig import Rectified
from esvo_py.simulation.render import ray_depth
from esvo_py.simulation.scenes import Scene

RECTIFIED = Rectified((160, 120), np.array([[110.0, 0, 80], [0, 110, 60], [0, 0, 1]]), 0.1, (np.eye(3),) * 2)
RAYS = (np.dstack(np.meshgrid(np.arange(160), np.arange(120))) - (80, 60)) / 110
FLOOR_M, HALF_WIDTH_M, BOX = -0.63, 1.02, (3.02, 0.52)  # the box is a cube of 0.4 m, and this is its middle
T_BASE_RECT = transform(R_BODY_OPTICAL)


def corridor(box=True):
    scene = Scene(np.random.default_rng(0), texel=10, feature=1, clutter=0)
    scene.add_box((3, 0, FLOOR_M), (10, 2 * HALF_WIDTH_M, 2.5), hollow=True)
    scene.add((-2, -2, FLOOR_M), np.array([10.0, 0, 0]), np.array([0, 4.0, 0]))
    if box:
        scene.add_box((*BOX, FLOOR_M), (0.4, 0.4, 0.4))
    return np.array(scene.rectangles)


def view(x_m, scene, t_us=0, measured=lambda points: True):
    """The image from `x_m` along the corridor, and its pose. Where `measured` says no, depth counts as filled in."""
    T_world_rect = transform(R_BODY_OPTICAL, np.array([x_m, 0, 0]))
    depth = ray_depth(scene, T_world_rect[:3, 3], R_BODY_OPTICAL, RAYS).astype(np.float32)
    points = np.dstack([RAYS, np.ones_like(depth)]) * depth[..., None] @ R_BODY_OPTICAL.T + T_world_rect[:3, 3]
    return DepthImage(t_us, depth, np.full_like(depth, 0.9) * measured(points)), T_world_rect


def drive(mapper=None, scene=None, start_us=0, **how):
    mapper, scene = mapper or OccupancyMapper(RECTIFIED), corridor() if scene is None else scene
    for step, x_m in enumerate(np.linspace(0, 4.35, 34), 1):
        mapper.add(*view(x_m, scene, start_us + step * PERIOD_US, **how))
    return mapper


def cells_at(grid, x, y):
    column, row = (np.floor((np.array(a) - low) / grid.resolution_m).astype(int) for a, low in zip((x, y), grid.origin))
    return grid.cells[row, column]


@pytest.fixture(scope="module")
def mapped():
    return drive()


def test_free_occupied_and_unknown_space(mapped):
    assert mapped.floor.level == pytest.approx(FLOOR_M, abs=0.03)
    assert not mapped.findings
    occupancy, along = OccupancyMap(mapped.submaps()), np.arange(2, 5.5, 0.05)
    places = [(2, 0, 0), (BOX[0] - 0.2, BOX[1], FLOOR_M + 0.3), (*BOX, FLOOR_M + 0.2), (3, 2, 0)]
    assert occupancy.states(np.array(places)).tolist() == [FREE, OCCUPIED, UNKNOWN, UNKNOWN]
    grid = occupancy.grid()
    assert (cells_at(grid, along, -0.3) == FREE).all()
    wall = cells_at(grid, along, -HALF_WIDTH_M)
    assert np.mean(wall == OCCUPIED) > 0.85  # so coarse a camera has under one beam for each voxel of a side wall
    assert FREE not in wall
    assert cells_at(grid, BOX[0] - 0.2, BOX[1]) == OCCUPIED


def test_filled_in_pixels_clear_nothing():
    submaps = drive(measured=lambda points: False).submaps()
    assert not any(submap.free_bits.any() for submap in submaps)
    assert not (OccupancyMap(submaps).grid().cells == FREE).any()


def test_a_bare_wall_blocks_where_only_its_foot_was_measured():
    mapper = drive(scene=corridor(box=False), measured=lambda points: points[..., 2] < FLOOR_M + 0.06)
    grid, along = OccupancyMap(mapper.submaps()).grid(), np.arange(2.5, 5.5, 0.05)
    assert np.mean(cells_at(grid, along, HALF_WIDTH_M) == OCCUPIED) > 0.9
    assert (cells_at(grid, along, 0) == FREE).all()


def test_a_thing_that_was_taken_away_is_cleared_on_the_next_pass():
    mapper = drive()
    mapper.finish_submap()
    grid = OccupancyMap(drive(mapper, corridor(box=False), 10**7).submaps()).grid()
    assert cells_at(grid, BOX[0] - 0.2, BOX[1]) == FREE


def test_a_tilted_floor_is_found_beneath_a_table():
    rng, R = np.random.default_rng(0), rotation(np.radians([0, 12, 0]))
    floor, table = (
        rng.uniform((0, -2, -1.01), (4, 2, -0.99), (800, 3)),
        rng.uniform((1, 0, -0.3), (2, 1, -0.3), (1200, 3)),
    )
    found = find_floor(np.concatenate([floor, table]) @ R.T, np.zeros(3), np.array([0.0, 0, 1]), 0.05)
    assert np.abs(found.heights(floor @ R.T)).max() < 0.1


def test_without_a_floor_in_view_it_says_so():
    mapper = drive(scene=corridor(box=False), measured=lambda points: points[..., 2] > 0.1)
    assert [finding.kind for finding in mapper.findings] == ["no_floor"]


def test_the_scan_has_what_is_in_view_and_what_was_passed_but_not_the_floor(mapped):
    image, T_world_rect = view(4.35, corridor())
    now, remembered = (mapped.scan(image, T_world_rect, T_BASE_RECT, posed) for posed in (False, True))
    ahead, left, box = SCAN_BEAMS // 2, 3 * SCAN_BEAMS // 4, round(180 + np.degrees(np.arctan2(BOX[1], BOX[0] - 4.35)))
    assert now[ahead] == pytest.approx(8 - 4.35, abs=0.05)
    assert now[ahead + 30] == pytest.approx(2 * HALF_WIDTH_M, abs=0.1)
    assert np.isnan(now[[left, box]]).all()
    assert remembered[left] == pytest.approx(HALF_WIDTH_M, abs=0.05)
    assert remembered[box] == pytest.approx(np.hypot(4.35 - BOX[0], BOX[1]), abs=0.25)


def test_the_files_follow_a_loop_and_give_a_mesh(mapped, tmp_path, capsys):
    """The correction turns the whole corridor from along x to along y."""
    T_map_world = transform(rotation(np.array([0, 0, np.pi / 2])), np.array([10.0, 0, 0]))
    with ResultsWriter(tmp_path, "run") as results:
        results.set_occupancy(mapped.submaps())
        results.correct(np.array([0, 10**7]), np.array([T_map_world] * 2))
    about = yaml.safe_load((tmp_path / "occupancy.yaml").read_text())
    assert about.keys() == {"image", "mode", "resolution", "origin", "negate", "occupied_thresh", "free_thresh"}
    darkness = 1 - cv2.imread(str(tmp_path / about["image"]), cv2.IMREAD_GRAYSCALE)[::-1] / 255
    free, occupied = (
        (np.argwhere(mask.T) + 0.5) * about["resolution"] + about["origin"][:2]
        for mask in (darkness <= about["free_thresh"], darkness >= about["occupied_thresh"])
    )
    assert np.abs(free[:, 0] - 10).max() < HALF_WIDTH_M
    assert np.ptp(free[:, 1]) > 5
    assert np.median(np.abs(occupied[:, 0] - 10)) == pytest.approx(HALF_WIDTH_M, abs=0.05)

    points = read_map(tmp_path / "map.ply", normals=True)
    wall = points[(points[:, 0] > 10 + HALF_WIDTH_M - 0.01) & (points[:, 2] > FLOOR_M + 0.2)]
    assert len(wall) > 1500  # 4 m² at one point for each voxel
    assert np.median(wall[:, 3]) < -0.99

    words = ["mesh", str(tmp_path), "--output", str(tmp_path / "mesh.ply")]
    assert main(words) == 0
    assert int(capsys.readouterr().out.split()[0]) > len(points)
    assert main(words) == 1
    (tmp_path / "occupancy.yaml").unlink()
    assert main([*words[:-1], str(tmp_path / "other.ply")]) == 1
    assert "--occupancy" in capsys.readouterr().err


def test_the_mesh_of_a_sphere_has_its_radius_and_volume_and_faces_out():
    normals = np.random.default_rng(0).normal(size=(20_000, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    vertices, triangles = mesh(0.8 * normals, normals, 0.05)  # it lies in eight blocks
    assert np.abs(np.linalg.norm(vertices, axis=1) - 0.8).max() < 0.01
    assert np.linalg.det(vertices[triangles]).sum() / 6 == pytest.approx(4 / 3 * np.pi * 0.8**3, rel=0.03)
