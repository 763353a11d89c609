"""Two live cameras: ros2 launch esvo_py live.launch.py driver:=metavision left_serial:=A right_serial:=B"""

from typing import Any

from launch.actions import TimerAction
from launch_ros.actions import Node

from esvo_py.errors import SettingsError
from esvo_py.ros.launching import Arguments, describe, graph
from launch import Action, LaunchDescription

TOPICS = {
    topic.replace("/", "_"): topic for side in ("left", "right") for topic in (f"{side}/events", f"{side}/camera_info")
}
TOPICS |= {"imu": "imu", "odometry": "odometry"}


def drivers(arguments: Arguments) -> list[Action]:
    """The left camera leads. The nodes are named `left` and `right`, so that their `~/events` are our inputs."""
    if not (arguments["left_serial"] and arguments["right_serial"]):
        raise SettingsError("a driver needs left_serial:= and right_serial:=, or the cameras could be swapped")

    def camera(side: str, remappings: list[tuple[str, str]], **parameters: Any) -> Node:
        return Node(
            package=f"{arguments['driver']}_driver",
            executable="driver_node",
            name=side,
            namespace=arguments["namespace"],
            parameters=[{"serial": arguments[f"{side}_serial"], **parameters}],
            remappings=remappings,
            output="screen",
        )

    if arguments["driver"] == "metavision":
        return [
            camera("left", [("~/ready", "right/ready")], sync_mode="primary"),
            camera("right", [], sync_mode="secondary"),
        ]
    device = arguments["device_type"]
    master = camera("left", [("~/imu", "imu")], device_type=device, master=True)
    return [camera("right", [], device_type=device, master=False), TimerAction(period=2.0, actions=[master])]


def start(arguments: Arguments) -> list[Action]:
    cameras = [] if arguments["driver"] == "none" else drivers(arguments)
    return [*cameras, *graph(arguments, [(topic, arguments[name]) for name, topic in TOPICS.items()])]


def generate_launch_description() -> LaunchDescription:
    return describe(
        start,
        driver={
            "default_value": "none",
            "description": "The driver to start.",
            "choices": ["metavision", "libcaer", "none"],
        },
        left_serial={"default_value": "", "description": "The left camera, as its driver names it."},
        right_serial={"default_value": "", "description": "The right camera, as its driver names it."},
        device_type={"default_value": "davis", "description": "For libcaer: davis or dvxplorer."},
        **{
            name: {"default_value": topic, "description": "An existing topic to attach to."}
            for name, topic in TOPICS.items()
        },
    )
