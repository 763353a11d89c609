"""The graph as actions for `ros2 launch`; the launch files only add their own arguments.

`ros2` runs in the system's Python, which does not see the nodes' virtual environment. So this module, the launch files
and all that they import need only NumPy and PyYAML, which ROS brings.
"""

import atexit
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from ament_index_python.packages import get_package_share_path
from launch.actions import DeclareLaunchArgument, LogInfo, OpaqueFunction, Shutdown
from launch.launch_description import LaunchDescription
from launch_ros.actions import Node

from esvo_py.errors import NoResultError
from esvo_py.io.results import SUMMARY, check_result, read_summary
from esvo_py.io.results_folder import OutputFolder
from esvo_py.ros.graph import ENVIRONMENT, STOP_S, parameter_words, process_names
from esvo_py.ros.host import reclaim_shared_memory
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.parameters import Parameters, parse_value, read_parameters
from esvo_py.settings import LIVE_POSES

SPECS = {spec.name: spec for spec in fields(Parameters)}
PLAYER_PARAMETERS = "recording", "right", "start", "duration", "rate", "crowd", "loop", "lockstep"
RVIZ_TOPICS = (
    *("left/time_surface", "right/time_surface", "depth/image"),
    *("points", "map", "path", "places", "loops", "occupancy", "scan"),
)
SWITCH = {"default_value": "false", "choices": ["true", "false"]}
Arguments = Mapping[str, str]


def describe(actions: Callable[[Arguments], list[Any]], *without: str, **more: dict[str, Any]) -> LaunchDescription:
    """A launch file. Its arguments are the nodes' parameters but `without`, the shared ones, and `more`."""
    declared: dict[str, dict[str, Any]] = {
        "namespace": {"default_value": "esvo", "description": "Of the nodes and their topics."},
        "config": {"default_value": "", "description": "A parameter file, like config/esvo.yaml."},
        "rviz": {**SWITCH, "description": "Start RViz."},
        "overwrite": {**SWITCH, "description": "Replace earlier results in `output`, instead of adding a subfolder."},
        "use_sim_time": {**SWITCH, "description": "Follow /clock."},
    }
    for name, spec in SPECS.items():
        if name not in without:  # empty leaves it to `config`
            declared[name] = {"default_value": "", "description": spec.metadata["description"]}
    declared |= more

    def start(context: Any) -> list[Any]:
        typed = [word.partition(":=")[0] for word in context.argv]
        # Launch ignores a name that nobody declares. It may be that of a file which includes ours, so this only warns.
        slips = {
            name: near[0] for name in typed if name not in declared and (near := get_close_matches(name, declared))
        }
        warnings = [
            LogInfo(msg=f"esvo_py has no argument {name}; the nearest is {near}") for name, near in slips.items()
        ]
        return [*warnings, *actions({name: context.launch_configurations[name] for name in declared})]

    arguments = [DeclareLaunchArgument(name, **about) for name, about in declared.items()]
    return LaunchDescription([*arguments, OpaqueFunction(function=start)])


def parameters_of(arguments: Arguments) -> tuple[Parameters, bool]:
    """The file's parameters, overridden by the arguments; and whether to follow /clock."""
    given = read_parameters(Path(arguments["config"]).expanduser()) if arguments["config"] else {}
    use_sim_time = given.pop("use_sim_time", False) or arguments["use_sim_time"] == "true"
    given |= {name: parse_value(name, text) for name, text in arguments.items() if name in SPECS and text}
    return Parameters.from_mapping(given), use_sim_time


def graph(arguments: Arguments, remappings: Sequence[tuple[str, str]] = ()) -> list[Any]:
    """The nodes. The launch ends with the player, unless RViz is open, and when a node refuses its input."""
    (parameters, use_sim_time), rviz = parameters_of(arguments), arguments["rviz"] == "true"
    clock, notices = {"use_sim_time": use_sim_time}, []
    atexit.register(reclaim_shared_memory)
    if parameters.output:
        parameters = replace(parameters, output=str(_hold_output(parameters, arguments["overwrite"] == "true")))
        notices.append(LogInfo(msg=f"The results go into {parameters.output}."))

    def on_exit(name: str) -> Callable[[Any, Any], Any]:
        ends = name == "player" and not rviz
        return lambda event, _: Shutdown(reason=f"{name} ended") if ends or event.returncode == BAD_INPUT else None

    shared = {"namespace": arguments["namespace"], "output": "screen"}
    nodes = [
        Node(
            package="esvo_py",
            executable=f"{name}_node",
            ros_arguments=parameter_words(parameters.to_mapping() | clock),
            remappings=list(remappings),
            additional_env=ENVIRONMENT,
            respawn=name != "player",
            respawn_delay=0.1,
            sigterm_timeout=str(STOP_S),
            on_exit=on_exit(name),
            **shared,
        )
        for name in process_names(parameters)
    ]
    if rviz:
        world = parameters.odom_frame if parameters.poses in LIVE_POSES else parameters.map_frame
        view = ["-d", str(get_package_share_path("esvo_py") / "config" / "esvo.rviz"), "-f", world]
        topics = [(f"/esvo/{topic}", topic) for topic in RVIZ_TOPICS]
        words = {"arguments": view, "ros_arguments": parameter_words(clock)}
        nodes.append(Node(package="rviz2", executable="rviz2", remappings=topics, **words, **shared))
    return [*notices, *nodes]


def _hold_output(parameters: Parameters, overwrite: bool) -> Path:
    """The folder for the nodes to write into. It is held until the launch exits, by when they have ended."""
    earlier: Literal["replace", "keep"] = "replace" if overwrite else "keep"
    output = OutputFolder(Path(parameters.output).expanduser(), earlier, parameters.input_paths)

    def release() -> None:
        with output:
            try:
                if not (output.working / SUMMARY).exists():
                    raise NoResultError("the nodes did not finish their results")
                check_result(read_summary(output.working), parameters.poses)
                output.accept()
            except NoResultError as error:
                print(f"esvo: {error}", file=sys.stderr)
            print(output.whereabouts())

    atexit.register(release)
    return output.working
