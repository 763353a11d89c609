"""`esvo demo`, on a shorter recording. The graph itself is tested through `esvo launch`."""

import re
from dataclasses import replace

from esvo_py.cli import launch
from esvo_py.cli.main import main
from esvo_py.simulation.sequences import DAVIS240, SEQUENCES


def test_without_rclpy_it_says_so_and_a_second_run_keeps_the_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "has_ros", lambda: False)
    monkeypatch.setitem(SEQUENCES, "demo", replace(SEQUENCES["demo"], rig=DAVIS240, seconds=0.8))
    assert main(["demo"]) == main(["demo"]) == 0
    said = capsys.readouterr().out
    assert "runs offline" in said
    assert float(re.search(r"ATE: ([\d.]+) cm", said)[1]) < 3
    assert sorted(path.parent.name for path in tmp_path.glob("*/picture.png")) == ["esvo-demo", "esvo-demo-2"]
    assert main(["demo", "--output", "esvo-demo"]) == 1
