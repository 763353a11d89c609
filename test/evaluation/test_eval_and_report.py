import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest

from esvo_py.cli.main import main
from esvo_py.data import DepthImage, Frame, Quality
from esvo_py.evaluation.picture import ORANGE, write_picture
from esvo_py.evaluation.report import write_report
from esvo_py.evaluation.trajectory import poses_at
from esvo_py.io import results
from esvo_py.io.results_streams import DepthWriter, Moments, PoseWriter
from esvo_py.numerics.geometry import apply, inverse
from esvo_py.simulation.folder import write_simulation
from esvo_py.simulation.sequences import SEQUENCES, RigDesign
from esvo_py.simulation.simulation import START_US, Simulation
from esvo_py.tracking.given import standing

AWKWARD = "</script><b>a & $b</b>"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A simulated folder, and a run on it with exact poses and with depths 2 % too long."""
    folder, rig = tmp_path_factory.mktemp("made"), RigDesign((64, 48), 50, 0.2, "radtan", (0, 0, 0, 0))
    simulation = Simulation(replace(SEQUENCES["mover"], rig=rig, seconds=0.5, speed=4, frames_per_s=20))
    write_simulation(simulation, folder / "truth")
    run, rectified = folder / "run", simulation.rig.rectified
    run.mkdir()
    poses, depths, moments = PoseWriter(run), DepthWriter(run, rectified), Moments(run)
    T = poses_at(simulation.truth, simulation.truth[::10, 0])
    for t_us, T_world_left in zip(range(START_US, START_US + 10**6, 50_000), inverse(T[0]) @ T):
        image = DepthImage(t_us, 1.02 * simulation.true_depth(t_us, rectified).astype(np.float32))
        surface = np.full(image.depth.shape, 100, np.int8)
        poses.add(replace(standing(t_us), T_odom_left=T_world_left, quality=Quality(0.9, 0.3, t_us % 100_000)))
        depths.add(image, T_world_left @ rectified.T_left_rect)
        moments.add(Frame(t_us, surface, surface, 0.03, ()), image)
    for writer in (poses, depths, moments):
        writer.close()
    results.write_map(run / "map.ply", apply(inverse(T[0]), simulation.rectangles[:, 0]))
    summary = {
        "settings": {"mapper": "block"},
        "recording": AWKWARD,
        "duration_s": 0.5,
        "stage_seconds": {AWKWARD: 0.1},
        "state_seconds": {"waiting": 0.1, "tracking": 0.4},
        "states": [[100.0, "waiting"], [100.1, "tracking"]],
        "dropped": {AWKWARD: 3},
        "findings": [{"kind": "gap", "message": AWKWARD}],
    }
    results.write_summary(run, summary)
    return folder


@pytest.fixture
def run(made, tmp_path):
    return shutil.copytree(made / "run", tmp_path / "run")


def figures(report):
    found = re.findall(
        r'<h2>([^<]*)</h2><div></div><script class="figure"[^>]*>(.*?)</script>', report.read_text("utf-8")
    )
    return {title: json.loads(text)["data"] for title, text in found}


def test_a_simulated_folder_scores_poses_and_depth(made, run, capsys):
    assert main(["eval", str(run), "--truth", str(made / "truth"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["trajectory"]["ate_m"] < 1e-5
    assert scores["trajectory"]["rpe_m"] is None
    assert scores["depth"]["relative_percent"] == pytest.approx(2, abs=0.01)
    assert scores["depth"]["density_percent"] > 99
    assert "Depth error" in (run / "report.html").read_text("utf-8")


@pytest.mark.parametrize("truth", ["ros2", "groundtruth.txt"])
def test_a_lone_file_against_a_bag_or_a_file(made, run, tmp_path, capsys, truth):
    command = ["eval", str(run / "trajectory.txt"), "--truth", str(made / "truth" / truth)]
    assert main([*command, "--report", str(tmp_path / "page.html")]) == 0
    assert re.search(r"ATE +0\.00 cm.*Alignment.*Span.*Covered +100", capsys.readouterr().out, re.DOTALL)
    assert list(figures(tmp_path / "page.html")) == ["Path from above", "Position error"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("trajectory.txt", "1 0 0 0 0 0 0 1"),
        ("depth.h5", "junk"),
        ("map.ply", "junk"),
        ("moments.npz", "junk"),
        ("summary.json", "{"),
        ("summary.json", '{"findings": [1]}'),
        ("report.html", "someone else's page"),
    ],
)
def test_a_bad_file_gives_one_line_and_stays(made, run, capsys, name, content):
    (run / name).write_text(content)
    assert main(["eval", str(run), "--truth", str(made / "truth")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert (run / name).read_text() == content


def test_a_file_that_claims_60_gib_is_refused(made, run, tmp_path, capsys):
    truth = shutil.copytree(made / "truth", tmp_path / "truth")
    with (truth / "rectangles.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (9 * 10**8, 3, 3)})
    assert main(["eval", str(run), "--truth", str(truth)]) == 1
    assert "damaged" in capsys.readouterr().err
    with h5py.File(run / "depth.h5", "r+") as file:
        for name in ("t", "depth"):
            file[name].resize(8 * 10**9, axis=0)
    assert main(["eval", str(run), "--truth", str(made / "truth")]) == 1
    assert "the limit is" in capsys.readouterr().err


def test_the_report_shows_everything_and_keeps_text_as_text(made, run):
    write_report(run, results.read_poses(made / "truth/groundtruth.txt"))
    page, shown = (run / "report.html").read_text("utf-8"), figures(run / "report.html")
    assert list(shown) == [
        "Path from above",
        "Map (drag to turn)",
        "Position error",
        "Tracking quality",
        "States",
        "Time per stage",
    ]
    truth, estimate, start = shown["Path from above"]
    assert (start["x"], start["y"]) == (estimate["x"][:1], estimate["y"][:1])
    assert shown["Tracking quality"][1]["y"][:3] == [None, 0.3, None]  # a gap where no landmark had events
    assert '"text": "x (m)"' in page
    assert np.allclose([truth["x"], truth["y"]], [estimate["x"], estimate["y"]], atol=2e-4)
    assert shown["States"][1]["x"] == [0.4]
    assert "<b>a &" not in page
    assert page.count("&lt;b&gt;a &amp; $b") == 5
    assert page.count('<img alt="" src="data:image/') == 1 + 3 * 3  # the depth scale; both cameras and depth


def test_several_runs_make_one_table_and_one_page(made, run, tmp_path, capsys):
    rows = results.read_poses(run / "trajectory.txt")
    rows[::2, 1] += 0.02
    np.savetxt(other := tmp_path / "<b>other.txt", rows)
    command = ["eval", str(run), str(other), "--truth", str(made / "truth")]
    assert main([*command, "--report", str(tmp_path / "page.html")]) == 0
    _, headings, ours, theirs, _ = capsys.readouterr().out.splitlines()
    assert headings.split()[:3] == ["Run", "ATE", "cm"]
    assert (ours.split()[1], theirs.split()[-1]) == ("0.00", "-")
    assert float(theirs.split()[1]) == pytest.approx(1, abs=0.05)
    shown = figures(tmp_path / "page.html")
    assert [len(shown[title]) for title in ("Paths from above", "Position error")] == [4, 2]
    assert "<b>other" not in (tmp_path / "page.html").read_text("utf-8")
    assert not (run / "report.html").exists()
    assert main([*command, "--json"]) == 0
    assert [scores["results"] for scores in json.loads(capsys.readouterr().out)] == [str(run), str(other)]


def test_a_run_that_never_started_still_has_a_report_and_a_picture(made, tmp_path):
    PoseWriter(tmp_path).close()
    results.write_map(tmp_path / "map.ply", np.empty((0, 3)))
    truth = results.read_poses(made / "truth/groundtruth.txt")
    write_report(tmp_path, truth)
    write_picture(tmp_path, truth, tmp_path / "picture.png")
    assert "<th>Poses</th><td>0</td>" in (tmp_path / "report.html").read_text("utf-8")
    assert cv2.imread(str(tmp_path / "picture.png")) is not None


def test_the_picture_has_the_path_and_the_side_panels(made, run):
    write_picture(run, results.read_poses(made / "truth/groundtruth.txt"), run / "picture.png")
    picture = cv2.imread(str(run / "picture.png"))
    assert picture.shape == (720, 1320, 3)
    assert (picture[:600, :820] == ORANGE).all(-1).sum() > 20


def test_the_report_imports_nothing_heavy(run):
    script = (
        "import sys, pathlib; from esvo_py.evaluation.report import write_report;"
        "write_report(pathlib.Path(sys.argv[1]));"
        "print([name for name in ('scipy', 'h5py', 'skimage', 'plotly.graph_objs') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "[]\n"
