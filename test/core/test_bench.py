"""`esvo bench` reports every figure; their values depend on the machine and are not judged here."""

from esvo_py.cli import bench, features
from esvo_py.cli.main import main


def test_bench_reports_the_command_and_the_kernels(tmp_path, capsys, monkeypatch):
    assert main(["simulate", "davis240", str(tmp_path), "--seconds", "0.5", "--ros", "1"]) == 0
    monkeypatch.setattr(bench, "has_ros", lambda: False)
    assert main(["bench", str(tmp_path / "ros1.bag"), "--only", "run", "graph", "kernels"]) == 0
    printed = capsys.readouterr().out
    for figure in ("real-time factor", "mapping", "peak memory", "million events a second", "OpenCV's SGM"):
        assert figure in printed


def test_each_feature_gets_its_figures_or_a_reason(tmp_path, capsys, monkeypatch):
    assert main(["simulate", "davis240", str(tmp_path), "--seconds", "0.6", "--ros", "1"]) == 0
    job = features.Job(tmp_path / "ros1.bag", None, tmp_path / "camchain.yaml", 0.6, tmp_path / "features")
    chosen = features.features()
    for name, feature in chosen.items():
        if name != "calibrate" and not name.endswith("depth"):  # too slow for a test
            assert float(features.measure(feature, job).split()[1]) > 0, name

    monkeypatch.setattr(features, "features", lambda: {"read HDF5": chosen["read HDF5"]})
    assert main(["bench", str(job.recording), "--only", "features"]) == 0
    assert "not timed" in capsys.readouterr().out  # nothing has been converted
