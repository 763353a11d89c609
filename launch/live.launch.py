"""Two live cameras: ros2 launch esvo_py live.launch.py driver:=metavision left_serial:=A right_serial:=B"""

from pathlib import Path
from typing import Any

from launch.actions import TimerAction
from launch_ros.actions import Node

from esvo_py.errors import SettingsError
from esvo_py.ros.graph import parameter_words
from esvo_py.ros.launching import PLAYER_PARAMETERS, Arguments, describe, graph, parameters_of
from launch import Action, LaunchDescription

TOPICS = {
    topic.replace("/", "_"): topic for side in ("left", "right") for topic in (f"{side}/events", f"{side}/camera_info")
}
TOPICS |= {"imu": "imu", "odometry": "odometry"}


def drivers(arguments: Arguments) -> list[Action]:
    """The left camera leads. The nodes are named `left` and `right`, so that their `~/events` are our inputs."""
    if not (arguments["left_serial"] and arguments["right_serial"]):
        raise SettingsError("a driver needs left_serial:= and right_serial:=, or the cameras could be swapped")
    if arguments["left_serial"] == arguments["right_serial"]:
        raise SettingsError("left_serial:= and right_serial:= name the same camera; give each its own")
    if not parameters_of(arguments)[0].calibration:
        raise SettingsError("a driver needs calibration:=, because it publishes no camera_info of its own")
    files = [Path(arguments["driver_config"]).expanduser()] if arguments["driver_config"] else []
    if not all(file.is_file() for file in files):
        raise SettingsError(f"driver_config:={files[0]} is not a file; check the path")

    def camera(side: str, remappings: list[tuple[str, str]], **parameters: Any) -> Node:
        return Node(
            package=f"{arguments['driver']}_driver",
            executable="driver_node",
            name=side,
            namespace=arguments["namespace"],
            # In `parameters`, launch_ros would turn a serial such as 00000198 into a number.
            ros_arguments=parameter_words({"serial": arguments[f"{side}_serial"], **parameters}),
            parameters=files,  # these come later on the command line, so they win
            remappings=remappings,
            output="screen",
        )

    if arguments["driver"] == "metavision":
        return [
            camera("left", [("~/ready", "right/ready")], sync_mode="primary"),
            camera("right", [], sync_mode="secondary"),
        ]
    device: dict[str, Any] = {"device_type": arguments["device_type"]}
    if device["device_type"] == "davis":
        device["aps_enabled"] = False  # reading out frames disturbs the events
    # The master resets both clocks 2 s after its start, and tells the other camera's driver, which must run by then.
    follower = camera("right", [("~/reset_timestamps", "left/reset_timestamps")], master=False, **device)
    master = camera("left", [("~/imu", arguments["imu"])], master=True, **device)
    return [follower, TimerAction(period=2.0, actions=[master])]


def start(arguments: Arguments) -> list[Action]:
    cameras = [] if arguments["driver"] == "none" else drivers(arguments)
    return [*cameras, *graph(arguments, [(topic, arguments[name]) for name, topic in TOPICS.items()])]


def generate_launch_description() -> LaunchDescription:
    return describe(
        start,
        *PLAYER_PARAMETERS,
        driver={
            "default_value": "none",
            "description": "The driver to start.",
            "choices": ["metavision", "libcaer", "none"],
        },
        left_serial={"default_value": "", "description": "The left camera, as its driver names it."},
        right_serial={"default_value": "", "description": "The right camera, as its driver names it."},
        device_type={"default_value": "davis", "description": "For libcaer: davis or dvxplorer."},
        driver_config={"default_value": "", "description": "A ROS parameter file for the drivers: biases, filters."},
        **{
            name: {"default_value": topic, "description": "An existing topic to attach to."}
            for name, topic in TOPICS.items()
        },
    )
