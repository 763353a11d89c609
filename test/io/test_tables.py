"""Events in text, NumPy, HDF5, RAW and AEDAT4 files, as people save them and as they break."""

import shutil
from contextlib import suppress
from pathlib import Path

import event_files as files
import h5py
import hdf5plugin
import numpy as np
import pytest
from event_files import EPOCH_US, read_all
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.errors import CalibrationError, EsvoError, RecordingError
from esvo_py.io import encodings
from esvo_py.io.readers import prophesee, text
from esvo_py.io.readers.arrays import as_events
from esvo_py.io.recording import open_in_memory, open_recording
from esvo_py.io.source import Source
from esvo_py.sync.queues import join

EVENTS = files.random_events(400, 0.01, start_us=3811)
CONVERTED = Path(__file__).parent / "data" / "converted_0.1.0.h5"  # written by that version's `esvo convert`
# A header, and a row in which s is seconds, q is polarity as -1 or 1, and b is True or False.
STYLES = {
    "plain": ("", "{t} {x} {y} {p}\n"),
    "seconds": ("", "{s:.9f} {x} {y} {q}\n"),
    "exponents": ("", "{s:.18e} {x:.18e} {y:.18e} {p:.18e}\n"),
    "windows": ("\ufeff", "{t},{x},{y},{p}\r\n"),
    "old mac": ("", "{t}\t{x}\t{y}\t{p}\r"),
    "prophesee order": ("%geometry:346,260\n", "{x},{y},{p},{t}\n"),
    "mvsec order": ("346 260\n", "{x} {y} {s:.6f} {q}\n"),
    "named": ("My recording, take 2\n\npolarity,y,x,Time (ms)\n", "{b},{y},{x},{ms:.3f}\n"),
    "pandas": (",x,y,t,p\n", "7,{x},{y},{t},{p}\n"),
    "nanoseconds": ("# t_ns x y p\n", "{t}000 {x} {y} {p}\n"),
    "decimal comma": ("t;x;y;p\n", "{comma};{x};{y};{p};\n"),
    "quoted": ('"t","x","y","p"\n', '"{t}","{x}","{y}","{p}"\n\n'),
    "spaced": ("", "  {s:.6f},  {x}, {y} , +{p}  # note\n"),
    "extra columns": ("", "{t} {x} {y} {p} NaN\n"),
}


def write_text(path, events, header="", row="{t} {x} {y} {p}\n"):
    lines = (
        row.format(
            t=t, x=x, y=y, p=p, s=t / 1e6, ms=t / 1e3, q=2 * p - 1, b=bool(p), comma=f"{t / 1e6:.6f}".replace(".", ",")
        )
        for t, x, y, p in events.tolist()
    )
    path.write_bytes((header + "".join(lines)).encode())
    return path


@pytest.mark.parametrize("style", STYLES)
def test_text_as_people_save_it(tmp_path, style):
    left, _, _, findings = read_all(write_text(tmp_path / "a.csv", EVENTS, *STYLES[style]))
    assert np.array_equal(left, EVENTS)
    assert not findings


@pytest.mark.parametrize("time", ["{t}", "{t}000", "{s:.6f}", "{ms:.3f}"])
def test_a_dates_size_gives_its_unit(tmp_path, time):
    events = files.shifted(EVENTS, EPOCH_US)
    assert np.array_equal(read_all(write_text(tmp_path / "a.txt", events, "", time + " {x} {y} {p}\n"))[0], events)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{t}000 {x} {y} {p}\n", "in doubt.*t_ns"),
        ("{ms:.3f} {x} {y} {p}\n", "in doubt.*t_ms"),
        ("{x} {y} {x} {p}\n", "cannot tell which columns"),
        ("{t} {x} {y}\n", "cannot tell which columns"),
        ('"{comma}",{x},{y},{p}\n', "cannot tell which columns|line 1"),
    ],
)
def test_ambiguous_text_is_refused(tmp_path, row, message):
    with pytest.raises(RecordingError, match=message):
        read_all(write_text(tmp_path / "a.txt", EVENTS, "", row))


@pytest.mark.parametrize("line", ["50 12 1", "50 12 x7 1", "50 1 2 1 9", "nan 1 2 1", "#DIV/0! 1 2 1", "#N/A,1,2,1"])
@pytest.mark.parametrize("at", [0, 200])
def test_a_bad_line_is_named(tmp_path, line, at):
    lines = write_text(tmp_path / "a.txt", EVENTS).read_text().splitlines()
    (tmp_path / "a.txt").write_text("\n".join([*lines[:at], line, *lines[at:]]))
    with pytest.raises(RecordingError, match=f"line {at + 1}: found '{line}'|line 2: .* as in line 1"):
        read_all(tmp_path / "a.txt")


@pytest.mark.parametrize("time", ["1 079", "1.079"])
def test_digits_grouped_by_thousands_are_refused(tmp_path, time):
    (tmp_path / "a.csv").write_text(f"t_us;x;y;p\n{time};27;1;0\n")
    with pytest.raises(RecordingError, match="line 2: the digits seem grouped"):
        open_recording(tmp_path / "a.csv")


def test_text_cut_in_its_last_line(tmp_path):
    path = write_text(tmp_path / "a.txt", EVENTS)
    path.write_bytes(path.read_bytes()[:-5])
    left, _, _, findings = read_all(path)
    assert np.array_equal(left, EVENTS[:-1])
    assert "cut" in findings


@given(
    st.lists(
        st.lists(st.floats(-1e18, 1e18).filter(lambda v: not 0 < abs(v) < 1e-30), min_size=4, max_size=4), min_size=1
    )
)
def test_numbers_parse_as_python_parses_them(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "numbers.txt"
    path.write_text("\n".join(" ".join(map(repr, row)) for row in rows))
    assert np.allclose(text.Table(path, Source([])).columns(0).T, rows, rtol=1e-15, atol=0)


@given(st.text('0123456789 ,;.-+eE#\r\ntnf"', max_size=80))
def test_any_text_stays_in_bounds(tmp_path_factory, tail):
    path = tmp_path_factory.getbasetemp() / "fuzz.txt"
    path.write_text("t x y p\n1 2 3 1\n" + tail)
    with suppress(RecordingError):
        assert text.Table(path, Source([])).columns(0)[:, 0].tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize("by_camera", [False, True])
def test_a_camera_column_across_many_blocks(tmp_path, monkeypatch, by_camera):
    monkeypatch.setattr(text, "BLOCK_BYTES", 3001)
    events, camera = files.random_events(20_000, 2, 0), np.arange(20_000) % 2
    table = np.column_stack([*(events[name] for name in "txyp"), camera])
    np.savetxt(tmp_path / "a.txt", table[np.argsort(camera, kind="stable")] if by_camera else table, "%d")
    for start_s in (0, 1.5):
        for side, found in enumerate(read_all(tmp_path / "a.txt", start_s=start_s)[:2]):
            assert np.array_equal(found, events[(camera == side) & (events["t"] >= start_s * 1e6)])


def test_numpy_files(tmp_path):
    t, x, y, p = (EVENTS[name] for name in "txyp")
    np.save(tmp_path / "records.npy", EVENTS)
    np.save(tmp_path / "table.npy", np.asfortranarray(np.column_stack([x, y, t / 1e6, 2.0 * p - 1])))
    np.savez_compressed(tmp_path / "columns.npz", x=x, y=y, timestamp=t, polarity=p > 0, size=[346, 260], version=1)
    for name in ("records.npy", "table.npy", "columns.npz"):
        assert np.array_equal(read_all(tmp_path / name)[0], EVENTS)


def test_arrays_in_memory_are_read_as_files_are_and_left_unchanged():
    t, x, y, p = (EVENTS[name] for name in "txyp")
    imu = files.steady_imu(0.01, 3811)
    rows = np.column_stack([imu["t"] / 1e6, imu["gyro"], imu["accel"]])
    metavision = np.rec.fromarrays([x, y, p.astype(np.int16), t], names="x,y,p,t")
    for array in (EVENTS, metavision, np.column_stack([x, y, t / 1e6, 2.0 * p - 1]), {"t": t, "x": x, "y": y, "p": p}):
        assert np.array_equal(as_events(array), EVENTS)
        left, _, samples = files.gather(open_in_memory(array, EVENTS, rows).chunks())
        assert np.array_equal(left, EVENTS)
        assert not np.shares_memory(left, EVENTS)
        assert np.array_equal(samples, imu)


@pytest.mark.parametrize("wrong", [None, "a.npy", [[1, 2], [3]], np.zeros((4, 99)), np.zeros((9, 3)), EVENTS[:0]])
def test_what_is_no_event_array_is_refused(wrong):
    with pytest.raises(RecordingError, match="the right array"):
        open_in_memory(EVENTS, wrong)


def test_coordinates_that_would_wrap_round_are_outside(tmp_path):
    table = np.column_stack([EVENTS[name] for name in "txyp"])
    table[5:8, 1] = -1, 65536 + 7, 2048
    np.save(tmp_path / "a.npy", table)
    left, _, _, findings = read_all(tmp_path / "a.npy")
    assert np.array_equal(left, np.delete(EVENTS, [5, 6, 7]))
    assert findings["outside"].startswith("3 ")


@pytest.mark.parametrize(
    "packing", [hdf5plugin.Blosc("zstd"), hdf5plugin.Zstd(), {"compression": "lzf"}, {"compression": "gzip"}]
)
def test_each_hdf5_filter_reads_and_seeks(tmp_path, packing):
    events = files.random_events(400_000, 4)
    path = files.write_columns(tmp_path / "a.h5", events, np.int64(EPOCH_US), packing)
    assert np.array_equal(read_all(path, start_s=3)[0], events[events["t"] >= EPOCH_US + 3_000_000])


def test_headers_that_claim_a_billion_events(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "txyp":
            file.create_dataset(f"events/{name}", (10**9,), "i8", chunks=True)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (10**9, 4)})
    for name, message in (("a.h5", "claims 1000000000"), ("a.npy", "cut short")):
        with pytest.raises(RecordingError, match=message):
            open_recording(tmp_path / name)


@pytest.mark.parametrize(
    "suffix", [".bag", ".mcap", ".db3", ".zstd", ".h5", ".aedat4", ".raw", ".dat", ".npy", ".npz", ".txt", ".avi"]
)
@pytest.mark.parametrize("length", [0, 5000])
def test_empty_files_and_rubbish_get_one_line(tmp_path, suffix, length):
    (tmp_path / f"a{suffix}").write_bytes(np.random.default_rng(0).bytes(length))
    with pytest.raises(RecordingError) as caught:
        read_all(tmp_path / f"a{suffix}")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["evt21", "legacy"])
def test_evt21_with_vectors(tmp_path, encoding):
    row = files.make_events((20_000, 64 + x, 9, 1) for x in (0, 1, 17, 31))
    events = join([EVENTS, row])
    assert np.array_equal(read_all(files.write_prophesee(tmp_path / "a.raw", encoding, events))[0], events)


@pytest.mark.parametrize("encoding", ["evt2", "evt21", "legacy", "evt3", "dat"])
def test_a_raw_file_seeks_across_wraps_and_decodes_little(tmp_path, monkeypatch, encoding):
    wrap_us = {"evt3": 2**24, "dat": 2**32}.get(encoding, 2**34)
    events, name = files.random_events(20_000, 60, wrap_us - 5_000_000), "a.dat" if encoding == "dat" else "a.raw"
    path, decode, decoded = files.write_prophesee(tmp_path / name, encoding, events), encodings.decode, []
    monkeypatch.setattr(prophesee, "BLOCK_BYTES", 4096)
    monkeypatch.setitem(prophesee.CLOCKS, "evt3", prophesee.CLOCKS["evt3"]._replace(probed_bytes=4096))
    monkeypatch.setattr(encodings, "decode", lambda *given: decoded.append(len(given[1])) or decode(*given))
    assert np.array_equal(read_all(path, start_s=55)[0], events[events["t"] >= events["t"][0] + 55_000_000])
    assert sum(decoded) < path.stat().st_size / 3


def test_metavision_hdf5_is_read_or_its_filter_named(tmp_path):
    rows = np.rec.fromarrays([EVENTS[name] for name in "xypt"], [("x", "u2"), ("y", "u2"), ("p", "i2"), ("t", "i8")])
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["CD/events"], file.attrs["geometry"] = rows, "346x260"
    with open_recording(tmp_path / "a.hdf5") as recording:
        assert recording.sizes == ((346, 260),)
        assert np.array_equal(files.gather(recording.chunks())[0], EVENTS)
    with h5py.File(tmp_path / "b.hdf5", "w") as file:
        file.create_dataset("CD/events", (9,), rows.dtype, compression=0x8ECF, allow_unknown_filter=True)
    with pytest.raises(RecordingError, match=r"ECF.*HDF5_PLUGIN_PATH"):
        open_recording(tmp_path / "b.hdf5")


def test_a_file_converted_by_version_0_1_0_opens_whole():
    with open_recording(CONVERTED) as recording:
        (*cameras, imu), rig, truth = files.gather(recording.chunks()), recording.rig(), recording.truth()
        assert (recording.sizes, recording.findings) == (((346, 260),) * 2, [])
    for side, events in enumerate(cameras):
        rows = [(EPOCH_US + 300 * k + side, (7 * k + side) % 346, 11 * k % 260, k % 2) for k in range(300)]
        assert events.tolist() == rows
    assert np.array_equal(imu, files.steady_imu(0.08))
    assert np.allclose(rig.T_left_imu, files.plain_rig().T_left_imu)
    assert np.allclose(truth[:, 1:], [(k, 2 * k, 3 * k, 0, 0, 0, 1) for k in range(5)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("calibration", {"data": "cam0: [1, 2"}, "calibration in .*line 1"),
        ("calibration", {"data": np.arange(5)}, "calibration in .*wrong form"),
        ("truth", {"shape": (10**9, 8), "dtype": "f8", "chunks": True}, "claims 64,000,000,000 bytes"),
        ("truth", {"data": np.zeros((4, 6))}, "unknown layout"),
    ],
)
def test_a_converted_file_with_a_broken_part_is_refused_in_one_line(tmp_path, name, content, message):
    with h5py.File(shutil.copy(CONVERTED, tmp_path / "a.h5"), "r+") as file:
        del file[name]
        file.create_dataset(name, **content)
    with open_recording(tmp_path / "a.h5") as recording, pytest.raises(EsvoError, match=message):
        (recording.truth if name == "truth" else recording.rig)()


def test_cut_files(tmp_path):
    raw, aedat4 = (
        files.write_prophesee(tmp_path / "a.raw", "evt3", EVENTS),
        files.write_aedat4(tmp_path / "a.aedat4", [EVENTS]),
    )
    hdf5 = files.write_columns(tmp_path / "a.h5", EVENTS)
    for path in (raw, aedat4, hdf5):
        path.write_bytes(path.read_bytes()[:-1001])
    for path in (raw, aedat4):
        left, _, _, findings = read_all(path)
        assert np.array_equal(left, EVENTS[: max(len(left), 200)])
        assert "cut" in findings
    with pytest.raises(RecordingError, match="cut short"):
        read_all(hdf5)


def test_a_file_without_a_size_is_checked_against_the_calibration(tmp_path):
    np.save(tmp_path / "a.npy", files.random_events(20_000))
    with pytest.raises(CalibrationError, match=r"up to \(345, 259\) but the calibration is for 240x180"):
        read_all(tmp_path / "a.npy", rig=files.plain_rig((240, 180)))
    assert "640x480" in read_all(tmp_path / "a.npy", rig=files.plain_rig((640, 480)))[3]["size"]


@pytest.mark.parametrize("name", ["a.aedat4", "a.raw", "a.dat", "a.npy", "a.npz"])
def test_damage_near_the_start_gives_events_or_one_line(tmp_path, name):
    files.write_aedat4(tmp_path / "a.aedat4", [EVENTS[:20]])
    files.write_prophesee(tmp_path / "a.raw", "evt3", EVENTS)
    files.write_prophesee(tmp_path / "a.dat", "dat", EVENTS)
    np.save(tmp_path / "a.npy", EVENTS)
    np.savez_compressed(tmp_path / "a.npz", **{field: EVENTS[field] for field in "txyp"})
    rng, whole, outcomes = np.random.default_rng(0), np.fromfile(tmp_path / name, np.uint8), set()
    for _ in range(150):
        data = whole.copy()
        data[rng.integers(min(len(data), 600), size=2)] = rng.integers(256, size=2)
        data.tofile(tmp_path / name)
        try:
            outcomes.add(len(read_all(tmp_path / name, duration_s=0.2)[0]) > 0)
        except RecordingError as error:
            outcomes.add("\n" not in str(error))
    assert outcomes == {True}
