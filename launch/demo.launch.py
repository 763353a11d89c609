"""The nodes on a simulated recording, scored at the end: ros2 launch esvo_py demo.launch.py rviz:=true"""

import atexit
import shutil
from pathlib import Path
from tempfile import mkdtemp

from launch_ros.actions import Node

from esvo_py.cli import demo
from esvo_py.ros.launching import Arguments, describe, graph
from launch import LaunchDescription


def start(arguments: Arguments) -> list[Node]:
    scratch, output = Path(mkdtemp(prefix="esvo-")), Path(arguments["output"] or demo.new_folder()).expanduser()
    atexit.register(shutil.rmtree, scratch)
    recording, calibration = demo.render(scratch)
    paths = {"recording": recording, "calibration": arguments["calibration"] or calibration, "output": output}
    nodes = graph({**arguments, **{name: str(path) for name, path in paths.items()}})
    atexit.register(demo.score, output, scratch)  # by then the nodes have written their files
    return nodes


def generate_launch_description() -> LaunchDescription:
    return describe(start, "rate")
