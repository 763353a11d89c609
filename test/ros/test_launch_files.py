"""What the launch files ask for. ROS's `launch` has no wheel, so stand-ins record the actions and run none."""

import atexit
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from esvo_py.errors import ResultsError, SettingsError
from esvo_py.io.results import write_summary
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.parameters import Parameters
from esvo_py.simulation.folder import CALIBRATION, bag_path

ROOT = Path(__file__).parents[2]
CAMERAS = {"left_serial": "00000198", "right_serial": "1e3", "calibration": "camchain.yaml"}


def stand_in(kind):
    return lambda *words, **keywords: SimpleNamespace(kind=kind, words=words, **keywords)


ACTIONS = "DeclareLaunchArgument", "LogInfo", "OpaqueFunction", "Shutdown", "TimerAction"
MODULES = {
    "launch": SimpleNamespace(Action=object, LaunchDescription=list),
    "launch.actions": SimpleNamespace(**{name: stand_in(name) for name in ACTIONS}),
    "launch.launch_description": SimpleNamespace(LaunchDescription=list),
    "launch_ros.actions": SimpleNamespace(Node=stand_in("Node")),
    "ament_index_python.packages": SimpleNamespace(get_package_share_path=lambda _: ROOT, get_package_prefix=str),
}


class Launches:
    """Calling it evaluates a launch file; `exit` does what the end of `ros2 launch` does."""

    def __init__(self):
        self.at_exit, self.said = [], []

    def __call__(self, file, **typed):
        *declared, start = runpy.run_path(str(ROOT / f"launch/{file}.launch.py"))["generate_launch_description"]()
        self.defaults = {argument.words[0]: getattr(argument, "default_value", None) for argument in declared}
        argv = [f"{name}:={text}" for name, text in typed.items()]
        actions = start.function(SimpleNamespace(launch_configurations=self.defaults | typed, argv=argv))
        self.said = [action.msg for action in actions if action.kind == "LogInfo"]
        nodes = [node for action in actions for node in getattr(action, "actions", [action]) if node.kind == "Node"]
        return {getattr(node, "name", node.executable.removesuffix("_node")): node for node in nodes}

    def exit(self):
        while self.at_exit:
            function, *arguments = self.at_exit.pop()
            function(*arguments)


@pytest.fixture
def launch(monkeypatch):
    launches = Launches()
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(atexit, "register", lambda *call: launches.at_exit.append(call))
    yield launches
    launches.exit()
    sys.modules.pop("esvo_py.ros.launching", None)


def given(node):
    """The parameters as a node reads them from its command line."""
    return {name: yaml.safe_load(text) for name, text in (word.split(":=", 1) for word in node.ros_arguments[1::2])}


def test_every_parameter_is_an_argument_and_reaches_every_node(launch, tmp_path):
    (tmp_path / "robot.yaml").write_text("odom_frame: wheels\nbase_frame: from_file\n")
    typed = {"publish_tf": "false", "base_frame": "0010", "mounting": "[1, 0, 5e-1, 0, 0, 0]", "map_points": "1e6"}
    nodes = launch("bag", recording="a b.bag", config=str(tmp_path / "robot.yaml"), **typed)
    assert set(launch.defaults) >= {spec.name for spec in fields(Parameters)}
    assert list(nodes)[:4] == ["player", "time_surface", "tracking", "mapping"]
    expected = Parameters(
        recording="a b.bag",
        odom_frame="wheels",
        base_frame="0010",
        publish_tf=False,
        mounting=(1, 0, 0.5, 0, 0, 0),
        map_points=1_000_000,
    )
    assert all(given(node) == expected.to_mapping() | {"use_sim_time": False} for node in nodes.values())


def test_a_node_is_restarted_unless_it_refuses_its_input_and_the_player_ends_the_launch(launch):
    nodes = launch("bag", recording="a.bag")
    assert (nodes["tracking"].respawn, nodes["player"].respawn) == (True, False)
    assert nodes["tracking"].on_exit(SimpleNamespace(returncode=-9), None) is None
    assert nodes["tracking"].on_exit(SimpleNamespace(returncode=BAD_INPUT), None).kind == "Shutdown"
    assert nodes["player"].on_exit(SimpleNamespace(returncode=0), None).kind == "Shutdown"


def test_which_nodes_start_and_what_they_are_attached_to(launch):
    nodes = launch("live", poses="odometry", odometry="/wheels", rviz="true", odom_frame="o", publsh_tf="false")
    assert list(nodes) == ["time_surface", "mapping", "rviz2"]
    assert ("odometry", "/wheels") in nodes["mapping"].remappings
    assert nodes["rviz2"].arguments[-2:] == ["-f", "o"]
    assert launch.said == ["esvo_py has no argument publsh_tf; the nearest is publish_tf"]
    assert list(launch("live", one_process="true")) == ["all"]


def test_libcaer_cameras_share_their_clock_reset_and_take_no_frames(launch, tmp_path):
    (tmp_path / "biases.yaml").touch()
    nodes = launch("live", driver="libcaer", driver_config=str(tmp_path / "biases.yaml"), **CAMERAS)
    assert given(nodes["left"]) == {"serial": "00000198", "master": True, "device_type": "davis", "aps_enabled": False}
    assert (given(nodes["right"])["serial"], given(nodes["right"])["master"]) == ("1e3", False)
    assert nodes["right"].remappings == [("~/reset_timestamps", "left/reset_timestamps")]
    assert nodes["left"].parameters == nodes["right"].parameters == [tmp_path / "biases.yaml"]


def test_the_primary_metavision_camera_waits_for_the_secondary(launch):
    nodes = launch("live", driver="metavision", **CAMERAS)
    assert 'serial:="00000198"' in nodes["left"].ros_arguments
    assert [given(nodes[side])["sync_mode"] for side in ("left", "right")] == ["primary", "secondary"]
    assert nodes["left"].remappings == [("~/ready", "right/ready")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"calibration": ""}, "needs calibration"),
        ({"left_serial": ""}, "swapped"),
        ({"left_serial": "1e3"}, "same camera"),
        ({"driver_config": "missing.yaml"}, "not a file"),
        ({"publish_tf": "maybe"}, "publish_tf"),
    ],
)
def test_a_launch_that_could_not_work_is_refused(launch, change, cause):
    with pytest.raises(SettingsError, match=cause):
        launch("live", driver="libcaer", **CAMERAS | change)


def test_a_second_boot_gets_a_subfolder_and_overwriting_waits_for_a_result(launch, tmp_path):
    def boot(mark, states, **typed):
        folder = Path(given(launch("live", output=str(tmp_path), **typed)["mapping"])["output"])
        with pytest.raises(ResultsError, match="another run"):
            launch("live", output=str(tmp_path))
        write_summary(folder, {"mark": mark, "state_seconds": states, "findings": [], "duration_s": 1})
        launch.exit()
        return folder, yaml.safe_load((tmp_path / "summary.json").read_text())["mark"]

    assert boot(1, {"tracking": 1}) == (tmp_path, 1)
    assert boot(2, {"tracking": 1}) == (tmp_path / "run2", 1)
    assert boot(3, {"waiting": 1}, overwrite="true")[1] == 1
    assert boot(4, {"tracking": 1}, overwrite="true")[1] == 4


def test_the_demo_plays_what_it_renders_and_scores_it_at_the_end(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch("subprocess.run") as run:
        parameters = given(launch("demo")["player"])
        launch.exit()
    (_, _, _, rendered), scoring = (call.args[0] for call in run.call_args_list)
    assert [parameters["recording"], parameters["calibration"]] == [
        str(bag_path(rendered)),
        str(rendered / CALIBRATION),
    ]
    assert scoring[1:5] == ["eval", Path(parameters["output"]), "--truth", rendered]
    assert not rendered.exists()


def test_the_launch_files_need_only_what_the_systems_python_has():
    script = f"""
import runpy, sys
from unittest import mock
sys.modules.update({{name: mock.MagicMock() for name in {list(MODULES)}}})
for file in sys.argv[1:]:
    runpy.run_path(file)
print([name for name in ("numba", "cv2", "scipy", "h5py", "rosbags", "plotly", "tqdm") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script, *ROOT.glob("launch/*.py")], text=True) == "[]\n"
