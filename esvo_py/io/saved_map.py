"""The saved map: one file of plain arrays, which docs/slam.md describes. Loading it runs no code from it."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import MapError
from esvo_py.io.results import PLACES, replacing
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.numerics.geometry import apply, transform
from esvo_py.rig import Rig
from esvo_py.slam import edgelets, retrieval
from esvo_py.slam.place_map import PlaceMap
from esvo_py.slam.places import Place
from esvo_py.slam.pose_graph import Constraint, Kind
from esvo_py.slam.stage import MOST_SHOWN, Slam

FORMAT_VERSION = 1
MAX_MB = 400  # a full map with the largest cloud that the settings allow takes 240
MAX_RIG_RATIO = 4.0  # of focal length times baseline; beyond it, one rig has no depth where the other has its edges

# Each place owns the next so many rows of these arrays. An entry is an empty array of the right type and shape.
RAGGED = {"edgelets": edgelets.NONE, "cloud": np.empty((0, 3), "<f4"), "words": np.empty(0, "<i4")}
PLACE = np.dtype(
    [
        ("number", "<i8"),
        ("piece", "<i8"),
        ("T_map_place", "<f8", (4, 4)),
        ("depth_m", "<f8"),
        ("has_gravity", "?"),
        *((name, "<i8") for name in RAGGED),
    ]
)
CONSTRAINT = np.dtype(
    [("a", "<i8"), ("b", "<i8"), ("T_a_b", "<f8", (4, 4)), ("information", "<f8", (6, 6)), ("kind", "u1")]
)


def write_slam_results(results: ResultsWriter, slam: Slam, R_level: Array) -> None:
    """Hands a finished stage's correction, cloud and figures to the results, and saves its map beside them."""
    if hindsight := slam.revise():
        results.revise(hindsight.t_us, hindsight.T_revised_live)
    T_level_map = transform(slam.levelling(R_level))
    if slam.corrects or hindsight:
        t_us, T_map_world = slam.corrections()
        results.correct(t_us, T_level_map @ T_map_world, apply(T_level_map, slam.points()))
    lines = apply(T_level_map, slam.loop_lines())
    place_map = slam.map_to_save(R_level)
    places = place_map.poses(place_map.places)[:, :3, 3] if slam.localised else np.empty((0, 3))
    shown = {"loop_lines": lines, "place_positions": edgelets.evenly(places, MOST_SHOWN)}
    results.note(slam=slam.figures() | {name: points.round(3).tolist() for name, points in shown.items()})
    write_saved_map(results.folder / PLACES, place_map)


def write_saved_map(path: Path, place_map: PlaceMap) -> None:
    """Replaces the file in one step, so that a power cut leaves the old one or the new one."""
    places = [
        (number, p.piece, p.T_map_place, p.depth_m, p.has_gravity, *(len(getattr(p, name)) for name in RAGGED))
        for number, p in place_map.places.items()
    ]
    constraints = [
        (c.a, c.b, c.T_a_b, c.information, c.kind) for c in place_map.constraints if c not in place_map.broken
    ]
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "focal_times_baseline": place_map.focal_times_baseline,
        "places": np.array(places, PLACE),
        "constraints": np.array(constraints, CONSTRAINT),
    }
    for name, empty in RAGGED.items():
        arrays[name] = np.concatenate([empty, *(getattr(place, name) for place in place_map.places.values())])
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_saved_map(source: Path) -> PlaceMap:
    """The map of a results folder, or of its file."""
    path = source / PLACES if source.is_dir() else source
    if not path.is_file():
        raise MapError(f"there is no saved map at {path}; give the output folder of a run of esvo 0.2 or later")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_MB * 1e6:
                raise MapError(f"{path} holds over {MAX_MB} MB, which is more than a map can; map the area in parts")
        with np.load(path, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"].item())) > FORMAT_VERSION:
                raise MapError(f"{path} is a map of format {version}, which is newer than this esvo; upgrade")
            place_map = _assemble(dict(arrays))
    except MapError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's parser raise a dozen kinds between them
        reason = " ".join(str(error).split())[:120]
        raise MapError(f"{path} is damaged or is not a saved map ({reason}); restore it, or map again") from error
    if not place_map.places:
        raise MapError(f"the map {path} is empty, because its run never tracked; map again")
    return place_map


def map_for(rig: Rig, source: Path | None) -> PlaceMap | None:
    """The saved map, if one is named, checked against the rig."""
    place_map = read_saved_map(source) if source else None
    if place_map:
        check_rig(place_map, rig)
    return place_map


def check_rig(place_map: PlaceMap, rig: Rig) -> None:
    """Any rig can use a map, if it measures depth over about the same range."""
    made, used = place_map.focal_times_baseline, rig.rectified.focal_times_baseline
    if not 1 / MAX_RIG_RATIO <= used / made <= MAX_RIG_RATIO:
        raise MapError(
            f"the map was made with a focal length times baseline of {made:.1f} px m and this rig has {used:.1f}, "
            f"over {MAX_RIG_RATIO:g} times apart; check the calibration, or map again with this rig"
        )


def _assemble(arrays: Mapping[str, Array]) -> PlaceMap:
    """Raises ValueError for what the zip's checksums cannot show: a file that was written wrongly."""
    places, constraints = arrays["places"], arrays["constraints"]
    place_map = PlaceMap(float(arrays["focal_times_baseline"].item()))
    _require(places.dtype == PLACE and constraints.dtype == CONSTRAINT, "its tables have other columns")
    parts = {}
    for name, empty in RAGGED.items():
        rows = arrays[name]
        fits = rows.dtype == empty.dtype and rows.shape == (places[name].sum(), *empty.shape[1:])
        _require(fits and (places[name] >= 0).all() and np.isfinite(rows).all(), f"its {name} are unsound")
        parts[name] = np.split(rows, np.cumsum(places[name]))
    _require(((arrays["words"] >= 0) & (arrays["words"] < retrieval.WORDS)).all(), "a word is out of range")
    _require((np.diff(places["number"], prepend=-1) > 0).all(), "its places are out of order")
    _require((places["piece"] <= places["number"]).all(), "a piece begins after its place")
    _require(np.isin([constraints["a"], constraints["b"]], places["number"]).all(), "a constraint has no place")
    _require(place_map.focal_times_baseline > 0 and (places["depth_m"] > 0).all(), "a length is not positive")
    poses = np.concatenate([places["T_map_place"], constraints["T_a_b"]])
    rotations = poses[:, :3, :3]
    is_rigid = np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=1e-4)
    _require(is_rigid and np.isfinite(poses).all(), "a pose is not rigid")
    _require((np.linalg.eigvalsh(constraints["information"]) > 0).all(), "a constraint has no weight")

    for index, row in enumerate(places):
        place_map.places[int(row["number"])] = Place(
            T_map_place=row["T_map_place"].copy(),
            depth_m=float(row["depth_m"]),
            has_gravity=bool(row["has_gravity"]),
            piece=int(row["piece"]),
            **{name: parts[name][index] for name in RAGGED},
        )
    place_map.constraints = [
        Constraint(int(c["a"]), int(c["b"]), c["T_a_b"].copy(), c["information"].copy(), Kind(c["kind"]))
        for c in constraints
    ]
    return place_map


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
