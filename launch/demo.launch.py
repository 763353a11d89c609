"""The nodes on a simulated recording, scored at the end: ros2 launch esvo_py demo.launch.py rviz:=true"""

import atexit
import shutil
from pathlib import Path
from tempfile import mkdtemp

from esvo_py.cli import demo
from esvo_py.io.results_folder import folder_for_node
from esvo_py.ros.launching import Arguments, describe, graph
from launch import Action, LaunchDescription


def start(arguments: Arguments) -> list[Action]:
    scratch, output = Path(mkdtemp(prefix="esvo-")), Path(arguments["output"] or demo.new_folder()).expanduser()
    atexit.register(shutil.rmtree, scratch)
    recording, calibration = demo.render(scratch)
    if arguments["overwrite"] == "false":
        output = folder_for_node(output)
    atexit.register(demo.score, output, scratch)  # handlers run in reverse, so this runs once the results are finished
    paths = {"recording": recording, "calibration": arguments["calibration"] or calibration, "output": output}
    return graph({**arguments, **{name: str(path) for name, path in paths.items()}})


def generate_launch_description() -> LaunchDescription:
    return describe(start, "recording", "right")
