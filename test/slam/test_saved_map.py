import os
from dataclasses import replace

import numpy as np
import pytest
from corridors import RIG, building, drive

from esvo_py.errors import MapError, ResultsError
from esvo_py.io import saved_map
from esvo_py.io.results import PLACES
from esvo_py.io.saved_map import check_rig, read_saved_map, write_saved_map
from esvo_py.numerics.geometry import transform
from esvo_py.slam.place_map import PlaceMap

SCENE = building()


@pytest.fixture(scope="module")
def first():
    return drive(SCENE, 0, 10, drift=0)


@pytest.fixture(scope="module")
def place_map(first):
    return first.through().map_to_save(np.eye(3))


@pytest.fixture
def folder(tmp_path, place_map):
    write_saved_map(tmp_path / PLACES, place_map)
    return tmp_path


def rewrite(folder, change):
    with np.load(folder / PLACES) as file:
        arrays = dict(file)
    change(arrays)
    np.savez(folder / PLACES, **arrays)


def test_a_loaded_map_saves_to_the_same_bytes_and_is_small(folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("again")
    write_saved_map(other / PLACES, read_saved_map(folder / PLACES))
    assert (other / PLACES).read_bytes() == (folder / PLACES).read_bytes()
    assert (folder / PLACES).stat().st_size < 1e6


def test_a_loaded_map_is_extended_and_the_extension_is_recognised(folder, first):
    write_saved_map(
        folder / PLACES, drive(SCENE, 5, 22, drift=0).through(read_saved_map(folder)).map_to_save(np.eye(3))
    )
    third = drive(SCENE, 16, 21, drift=0, seed=2, aside_m=0.2)
    assert third.errors_m(third.through(read_saved_map(folder)), first).max() < 0.05


def test_a_failed_write_leaves_the_old_map(folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = (folder / PLACES).read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ResultsError, match="No space"):
        write_saved_map(folder / PLACES, PlaceMap(20.0))
    assert [path.read_bytes() for path in folder.iterdir()] == [before]


def test_a_cut_or_changed_file_is_refused(folder):
    whole = (folder / PLACES).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in (2000, len(whole) // 2)]
    for damaged in (b"", b"ply\n", whole[: len(whole) // 2], whole[:-10], *flipped):
        (folder / PLACES).write_bytes(damaged)
        with pytest.raises(MapError, match="damaged"):
            read_saved_map(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.update(format_version=saved_map.FORMAT_VERSION + 1), "newer"),
        (lambda a: a.update(places=np.array([{}], object)), "damaged.*pickle"),
        (lambda a: a.pop("cloud"), "damaged"),
        (lambda a: a.update(edgelets=a["edgelets"][1:]), "edgelets are unsound"),
        (lambda a: a["words"].fill(2**30), "out of range"),
        (lambda a: a["constraints"]["b"].fill(999), "no place"),
        (lambda a: a["places"]["T_map_place"].fill(np.nan), "not rigid"),
    ],
)
def test_unsound_content_is_refused(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(MapError, match=message):
        read_saved_map(folder)


def test_a_missing_empty_or_huge_map_is_refused(folder, monkeypatch):
    with pytest.raises(MapError, match="no saved map"):
        read_saved_map(folder / "nowhere")
    with monkeypatch.context() as patch:
        patch.setattr(saved_map, "MAX_MB", 0.01)
        with pytest.raises(MapError, match="holds over"):
            read_saved_map(folder)
    write_saved_map(folder / PLACES, PlaceMap(20.0))
    with pytest.raises(MapError, match="empty"):
        read_saved_map(folder)


def test_only_a_rig_of_about_the_same_range_may_use_the_map(place_map):
    check_rig(place_map, replace(RIG, T_right_left=transform(np.eye(3), np.array([-0.2, 0, 0]))))
    with pytest.raises(MapError, match="times apart"):
        check_rig(place_map, replace(RIG, T_right_left=transform(np.eye(3), np.array([-0.6, 0, 0]))))
