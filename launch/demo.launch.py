"""The nodes on a simulated recording, scored at the end: ros2 launch esvo_py demo.launch.py rviz:=true"""

import atexit
import shutil
import subprocess
from pathlib import Path
from tempfile import mkdtemp

from ament_index_python.packages import get_package_prefix

from esvo_py.io.results import PICTURE
from esvo_py.io.results_folder import folder_for_node, new_folder
from esvo_py.ros.launching import Arguments, describe, graph
from launch import Action, LaunchDescription


def start(arguments: Arguments) -> list[Action]:
    """The `esvo` command renders and scores, because it runs in the Python that has the libraries."""
    esvo = Path(get_package_prefix("esvo_py"), "lib", "esvo_py", "esvo")
    scratch, output = Path(mkdtemp(prefix="esvo-")), Path(arguments["output"] or new_folder("esvo-demo")).expanduser()
    atexit.register(shutil.rmtree, scratch)
    subprocess.run([esvo, "simulate", "demo", scratch], check=True, stdout=subprocess.DEVNULL)
    if arguments["overwrite"] == "false":
        output = folder_for_node(output)
    # Exit handlers run in reverse, so this one runs once the results are finished.
    atexit.register(subprocess.run, [esvo, "eval", output, "--truth", scratch, "--picture", output / PICTURE])
    paths = {"recording": scratch / "ros2", "calibration": arguments["calibration"] or scratch / "camchain.yaml"}
    chosen = {"output": str(output), "occupancy": arguments["occupancy"] or "true"}
    return graph({**arguments, **{name: str(path) for name, path in paths.items()}, **chosen})


def generate_launch_description() -> LaunchDescription:
    return describe(start, "recording", "right")
