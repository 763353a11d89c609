"""Runs nodes in this process: `python -m esvo_py.ros.main NAME`, or the executable `NAME_node`.

The name `all` stands for the nodes that the parameters call for, but the player, each in a thread.
"""

import gc
import importlib
import os
import signal
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from esvo_py.errors import EsvoError, SettingsError
from esvo_py.ros.host import reclaim_shared_memory

NODES = {
    "time_surface": "TimeSurfaceNode",
    "tracking": "TrackingNode",
    "mapping": "MappingNode",
    "slam": "SlamNode",
    "player": "Player",
}
ALL = "all"
# Fast DDS keeps twice its shared-memory segment resident, so each process gets room only for what it sends at once:
# at 1280x720, frames of 2.5 MB and two images; depth, confidence and a cloud of 6 MB; or, from `tracking`, a path.
SEGMENT_MB = {"player": 16, "time_surface": 16, "tracking": 2, "mapping": 16, "slam": 8, ALL: 16}
BAD_INPUT = 2  # the exit status after which a restart would not help
PROFILE_VARIABLES = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"  # up to Jazzy, and after it
JAZZY_RCLPY = 7
RANGE_VARIABLE = "ROS_AUTOMATIC_DISCOVERY_RANGE"
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
SWITCH_S = 0.0005  # the longest that one thread keeps another from the GIL; Python's own 5 ms would delay poses


def main(name: str | None = None) -> int:
    """Returns the exit status."""
    name = name or Path(sys.argv[0]).name.removesuffix("_node")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    sys.setswitchinterval(SWITCH_S)
    choose_dds_profile(SEGMENT_MB[name])
    reclaim_shared_memory()
    if name in ("mapping", "slam"):
        os.nice(5)  # a late map costs little, a late pose much
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        import rclpy

        try:
            rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
        except RuntimeError as error:
            raise SettingsError(
                f"ROS cannot use its arguments or its parameter file: {str(error).splitlines()[0]}"
            ) from error
        with ExitStack() as stack:
            stack.callback(rclpy.shutdown)
            nodes = [_create("time_surface" if name == ALL else name, stack)]
            if name == ALL:
                nodes += [_create(other, stack) for other in nodes[0].parameters.node_names[1:]]
            _run(nodes)
    except (EsvoError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        pass
    return 0


def _create(name: str, stack: ExitStack) -> Any:
    node = getattr(importlib.import_module(f"esvo_py.ros.{name}"), NODES[name])()
    stack.callback(node.destroy_node)
    return node


def _run(nodes: list[Any]) -> None:
    """Until a signal comes or a node ends. They stop in turn, so that each gets the last output of the one before."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(nodes[0], "running", False))
    gc.freeze()  # a full collection over numba's objects would stall the nodes
    for node in nodes[1:]:
        node.reports_usage = False  # the first one reports the whole process's
    with ThreadPoolExecutor(len(nodes)) as threads:
        runs = [threads.submit(node.run) for node in nodes]
        while not wait(runs, 0.2, FIRST_COMPLETED).done:  # a signal that another thread receives does not end a wait
            pass
        for node, run in zip(nodes, runs):
            node.running = False
            wait([run])
    for run in runs:
        run.result()


def choose_dds_profile(segment_mb: int = SEGMENT_MB[ALL]) -> None:
    """Makes room for large messages, unless the user has a profile of their own or has turned discovery off."""
    reach = os.environ.get(RANGE_VARIABLE)
    if reach == "OFF" or any(map(os.environ.get, PROFILE_VARIABLES)):
        return
    os.environ["ESVO_SEGMENT_BYTES"] = str(segment_mb << 20)  # the profiles read it
    local = reach == "LOCALHOST" or os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    profile = Path(__file__).with_name("local.xml" if local else "network.xml")
    os.environ[PROFILE_VARIABLES[int(version("rclpy").split(".")[0]) > JAZZY_RCLPY]] = str(profile)
    if local and os.environ.get("RMW_IMPLEMENTATION", "rmw_fastrtps").startswith("rmw_fastrtps"):
        os.environ[RANGE_VARIABLE] = "SYSTEM_DEFAULT"  # the profile does it; LOCALHOST would add a second transport


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
