"""Plays a recording through the nodes: ros2 launch esvo_py bag.launch.py recording:=FILE calibration:=FILE"""

from esvo_py.ros.launching import describe, graph
from launch import LaunchDescription


def generate_launch_description() -> LaunchDescription:
    recording = {"description": "A ROS 1 or ROS 2 bag, an event file or a dataset's folder."}
    return describe(graph, recording=recording)
