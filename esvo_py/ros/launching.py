"""The graph as actions for `ros2 launch`; the launch files only add their own arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from ament_index_python.packages import get_package_share_path
from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch.launch_description import LaunchDescription
from launch_ros.actions import Node

from esvo_py.io.results import prepare_output
from esvo_py.ros.graph import ENVIRONMENT, node_names
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.parameters import Parameters, read_parameters

SPECS = {spec.name: spec for spec in fields(Parameters)}
SHARED_PARAMETERS = "calibration", "output", "save_depth", "poses", "mapper", "use_imu"
RVIZ_TOPICS = "left/time_surface", "right/time_surface", "depth/image", "points", "map", "path"
Arguments = Mapping[str, str]


def describe(actions: Callable[[Arguments], list[Any]], *parameters: str, **more: dict[str, Any]) -> LaunchDescription:
    """A launch file. It takes the shared arguments, these node parameters, and `more`, as launch declares them."""
    declared: dict[str, dict[str, Any]] = {
        "namespace": {"default_value": "esvo", "description": "Of the nodes and their topics."},
        "config": {"default_value": "", "description": "A parameter file, like config/esvo.yaml."},
        "rviz": {"default_value": "false", "description": "Start RViz.", "choices": ["true", "false"]},
        "overwrite": {
            "default_value": "false",
            "description": "Replace earlier results.",
            "choices": ["true", "false"],
        },
        "use_sim_time": {"default_value": "false", "description": "Follow /clock.", "choices": ["true", "false"]},
    }
    for name in (*SHARED_PARAMETERS, *parameters):
        declared[name] = {"default_value": "", "description": SPECS[name].metadata["description"]}
    declared |= more
    start = OpaqueFunction(function=lambda context: actions({n: context.launch_configurations[n] for n in declared}))
    return LaunchDescription([*(DeclareLaunchArgument(name, **about) for name, about in declared.items()), start])


def graph(arguments: Arguments, remappings: Sequence[tuple[str, str]] = ()) -> list[Node]:
    """The nodes. The launch ends with the player, unless RViz is open, and when a node refuses its input."""
    given = read_parameters(Path(arguments["config"]).expanduser()) if arguments["config"] else {}
    clock = {"use_sim_time": given.pop("use_sim_time", False) or arguments["use_sim_time"] == "true"}
    for name, text in arguments.items():
        if name in SPECS and text:
            given[name] = text if isinstance(SPECS[name].default, str) else yaml.safe_load(text)
    parameters, rviz = Parameters.from_mapping(given), arguments["rviz"] == "true"
    if parameters.output:
        prepare_output(Path(parameters.output).expanduser(), arguments["overwrite"] == "true")

    def on_exit(name: str) -> Callable[[Any, Any], Any]:
        ends = name == "player" and not rviz
        return lambda event, _: Shutdown(reason=f"{name} ended") if ends or event.returncode == BAD_INPUT else None

    shared = {"namespace": arguments["namespace"], "output": "screen"}
    nodes = [
        Node(
            package="esvo_py",
            executable=f"{name}_node",
            parameters=[parameters.to_mapping() | clock],
            remappings=list(remappings),
            additional_env=ENVIRONMENT,
            respawn=name != "player",
            respawn_delay=0.1,
            on_exit=on_exit(name),
            **shared,
        )
        for name in node_names(given)
    ]
    if rviz:
        view = ["-d", str(get_package_share_path("esvo_py") / "config" / "esvo.rviz")]
        topics = [(f"/esvo/{topic}", topic) for topic in RVIZ_TOPICS]
        nodes.append(
            Node(package="rviz2", executable="rviz2", arguments=view, remappings=topics, parameters=[clock], **shared)
        )
    return nodes
