"""`esvo bench` reports every figure; their values depend on the machine and are not judged here."""

from esvo_py.cli import bench
from esvo_py.cli.main import main


def test_bench_reports_the_command_and_the_kernels(tmp_path, capsys, monkeypatch):
    assert main(["simulate", "davis240", str(tmp_path), "--seconds", "0.5", "--ros", "1"]) == 0
    monkeypatch.setattr(bench, "has_ros", lambda: False)
    assert main(["bench", str(tmp_path / "ros1.bag")]) == 0
    printed = capsys.readouterr().out
    for figure in ("real-time factor", "mapping", "peak memory", "million events a second", "OpenCV's SGM"):
        assert figure in printed
