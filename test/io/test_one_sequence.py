"""One simulated sequence in every stereo format, through `esvo convert` and `esvo info`, and with its clocks apart."""

import json
import re
import resource
import signal
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import dataset_folders
import event_files as files
import numpy as np
import pytest
from event_files import SIDES, read_all

from esvo_py.cli.main import main
from esvo_py.data import Chunk
from esvo_py.io.camchain import write_kalibr
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import open_recording
from esvo_py.pipeline import Pipeline
from esvo_py.simulation.paths import hover
from esvo_py.simulation.sequences import Sequence
from esvo_py.simulation.simulation import START_US, Simulation

SHORT_US = 400_000  # of the sequence go into each format


@pytest.fixture(scope="module")
def sequence():
    """A brisk nod, so that edges cross the rows both ways."""
    simulation = Simulation(Sequence(path=partial(hover, turn_deg=(8, 6, 3), turn_hz=0.8), seconds=1.5))
    left, right, imu = files.gather(simulation.chunks())
    return SimpleNamespace(left=left, right=right, imu=imu, rig=simulation.rig, truth=simulation.truth)


@pytest.fixture(scope="module")
def short(sequence):
    left, right, imu = (r[r["t"] < START_US + SHORT_US] for r in (sequence.left, sequence.right, sequence.imu))
    return left, right, imu, sequence.rig, sequence.truth[: SHORT_US // 5000]


def trajectory(rig, chunks):
    pipeline = Pipeline(rig)
    return np.array(
        [motion.T_world_left for chunk in chunks for step in pipeline.process(chunk) for motion in step.motions]
    )


@pytest.fixture(scope="module")
def trajectories(short):
    """From the events in memory: with the IMU or not, and with dates or times from zero."""
    left, right, imu, rig, _ = short

    @cache
    def get(with_imu, by_us):
        records = (files.shifted(r, by_us) for r in (left, right, imu if with_imu else imu[:0]))
        poses = trajectory(rig, [Chunk(*records, max(left["t"][-1], right["t"][-1]) + 1 + by_us)])
        assert np.linalg.norm(poses[-1] - poses[0]) > 0.02
        return poses

    return get


def bag(name, lengths_us):
    def write(folder, left, right, imu, rig, truth):
        files.write_bag(folder / name, left, right, imu, START_US + np.cumsum(lengths_us), rig, truth)
        write_kalibr(rig, folder / "camchain.yaml")

    return write


def pair(suffix, write_one):
    def write(folder, left, right, imu, rig, truth):
        for side, events in zip(SIDES, (left, right)):
            write_one(folder / f"{side}{suffix}", events)
        write_kalibr(rig, folder / "camchain.yaml")

    return write


def prophesee(encoding):
    """These clocks cannot hold a date."""
    suffix = ".dat" if encoding == "dat" else ".raw"
    return pair(suffix, lambda path, events: files.write_prophesee(path, encoding, files.shifted(events, -START_US)))


def write_table(folder, left, right, imu, rig, truth):
    rows = np.vstack(
        [np.column_stack([*(e[name] for name in "txyp"), np.full(len(e), i)]) for i, e in enumerate((left, right))]
    )
    (folder / "events.csv").write_text(
        "\n".join(str(row)[1:-1] for row in rows[rows[:, 0].argsort(kind="stable")].tolist())
    )
    np.savetxt(folder / "imu.txt", np.column_stack([imu["t"] / 1e6, imu["accel"], imu["gyro"]]))
    np.savetxt(folder / "groundtruth.txt", truth)
    write_kalibr(rig, folder / "camchain.yaml")


def write_aedat4(folder, left, right, imu, rig, truth):
    files.write_aedat4(folder / "pair.aedat4", [left, right])
    write_kalibr(rig, folder / "camchain.yaml")


def converted(name):
    def write(folder, *content):
        (source := folder.with_name(f"{folder.name}-source")).mkdir()
        dataset_folders.write_m3ed(source, *content)
        assert main(["convert", str(source), str(folder / name)]) == 0

    return write


# Writer, and whether the format carries the IMU and the truth.
FORMATS = {
    "ros1 1 ms": (bag("a.bag", [1000] * 400), True),
    "ros1 33 ms": (bag("a.bag", [33_000] * 13), True),
    "ros2 random": (bag("a", np.random.default_rng(0).integers(1, 40_000, 40)), True),
    "mvsec": (dataset_folders.write_mvsec, True),
    "dsec": (dataset_folders.write_dsec, False),
    "tum-vie": (dataset_folders.write_tum_vie, True),
    "vector": (dataset_folders.write_vector, True),
    "m3ed": (dataset_folders.write_m3ed, True),
    "text": (write_table, True),
    "numpy": (pair(".npy", np.save), False),
    "aedat4": (write_aedat4, False),
    "evt2": (prophesee("evt2"), False),
    "evt3": (prophesee("evt3"), False),
    "dat": (prophesee("dat"), False),
    "converted to hdf5": (converted("a.h5"), True),
    "converted to ros1": (converted("a.bag"), True),
    "converted to ros2": (converted("a"), True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_events_and_trajectory(tmp_path, short, trajectories, name):
    (write, complete), (left, right, imu, _, truth) = FORMATS[name], short
    write(tmp_path, *short)
    with open_recording(tmp_path) as recording:
        rig, found_truth = rig_for(recording, None), recording.truth()
        chunks = list(recording.chunks())
        assert recording.findings == []
    (*events, samples), by_us = files.gather(chunks), -START_US * (recording.first_us < START_US)
    for found, expected in zip(events, (left, right)):
        assert np.array_equal(found, files.shifted(expected, by_us))
    assert np.array_equal(samples["t"], imu["t"] if complete else [])
    if complete:
        assert all(np.allclose(samples[name], imu[name], rtol=1e-14, atol=0) for name in ("gyro", "accel"))
        assert np.allclose(found_truth[:, :4], truth[:, :4], rtol=0, atol=2e-6)
        assert np.allclose(np.abs((found_truth[:, 4:] * truth[:, 4:]).sum(1)), 1)
    assert np.allclose(trajectory(rig, chunks), trajectories(complete, by_us), rtol=0, atol=1e-6)


def save_pair(folder, left, right):
    np.save(folder / "left.npy", left)
    np.save(folder / "right.npy", right)
    return folder


@pytest.mark.parametrize("stale", ["CameraInfo", "camchain.yaml"])
def test_of_two_rigs_the_one_that_fits_is_used_and_the_conflict_named(tmp_path, sequence, stale):
    K = sequence.rig.right.K + 4 * np.outer((0, 1, 0), (0, 0, 1))
    rigs = sequence.rig, replace(sequence.rig, right=replace(sequence.rig.right, K=K))
    files.write_bag(tmp_path / "a.bag", sequence.left, sequence.right, rig=rigs[stale == "CameraInfo"])
    write_kalibr(rigs[stale != "CameraInfo"], tmp_path / "camchain.yaml")
    with open_recording(tmp_path / "a.bag") as recording:
        assert np.allclose(recording.rig().right.K, sequence.rig.right.K)
        assert stale not in recording.rig_source
        (finding,) = recording.findings
    assert re.search(f"{recording.rig_source} and .*{stale} differ", finding.message)


def info(capsys, *arguments):
    assert main(["info", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_info_counts_a_sound_recording_and_finds_its_hot_pixels(tmp_path, short, capsys):
    left, _, imu, rig, _ = short
    dataset_folders.write_mvsec(tmp_path, *short)
    about = info(capsys, tmp_path)
    expected = {
        "events": len(left),
        "on": left["p"].sum(),
        "first_us": left["t"][0],
        "last_us": left["t"][-1],
        "width": 346,
        "height": 260,
    }
    assert about["streams"][0].items() >= expected.items()
    assert about["imu"]["samples"] == len(imu)
    assert [finding["kind"] for finding in about["findings"]] == ["hot_pixels"]
    assert (
        info(capsys, tmp_path / "indoor_flying_calib").items() >= {"width": 346, "baseline_m": rig.baseline_m}.items()
    )
    assert main(["info", str(tmp_path)]) == 0
    assert f"{len(left):,} events" in capsys.readouterr().out


def test_info_names_a_swapped_pair(tmp_path, sequence, capsys):
    write_kalibr(sequence.rig, tmp_path / "rig.yaml")
    about = info(capsys, save_pair(tmp_path, sequence.right, sequence.left), "--calibration", tmp_path / "rig.yaml")
    assert "swapped" in [finding["kind"] for finding in about["findings"]]


@pytest.mark.parametrize("name", ["a.h5", "a.bag", "a"])
def test_convert_on_a_full_disk_leaves_nothing_and_never_overwrites(tmp_path, short, capsys, name):
    arguments = ["convert", str(save_pair(tmp_path, *short[:2])), str(tmp_path / "out" / name)]
    read_all(tmp_path)  # so that no kernel is being cached meanwhile
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        status = main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (status, list((tmp_path / "out").iterdir())) == (1, [])
    assert capsys.readouterr().err.startswith("esvo: cannot write")
    assert (main(arguments), main(arguments)) == (0, 1)
    assert np.array_equal(read_all(tmp_path / "out" / name)[1], short[1])
