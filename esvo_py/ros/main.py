"""Runs one node in this process: `python -m esvo_py.ros.main NAME`, or the executable `NAME_node`."""

import importlib
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path

from esvo_py.errors import EsvoError, SettingsError

NODES = {"time_surface": "TimeSurfaceNode", "tracking": "TrackingNode", "mapping": "MappingNode", "player": "Player"}
BAD_INPUT = 2  # the exit status after which a restart would not help
PROFILE_VARIABLES = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"  # up to Jazzy, and after it
JAZZY_RCLPY = 7
RANGE_VARIABLE = "ROS_AUTOMATIC_DISCOVERY_RANGE"


def main(name: str | None = None) -> int:
    """Returns the exit status."""
    name = name or Path(sys.argv[0]).name.removesuffix("_node")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    choose_dds_profile()
    if name == "mapping":
        os.nice(5)  # a late map costs little, a late pose much
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        import rclpy

        try:
            rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
        except RuntimeError as error:
            raise SettingsError(
                f"ROS cannot use its arguments or its parameter file: {str(error).splitlines()[0]}"
            ) from error
        node = getattr(importlib.import_module(f"esvo_py.ros.{name}"), NODES[name])()
        try:
            node.run()
        finally:
            node.destroy_node()
            rclpy.shutdown()
    except (EsvoError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        pass
    return 0


def choose_dds_profile() -> None:
    """Makes room for large messages, unless the user has a profile of their own or has turned discovery off."""
    reach = os.environ.get(RANGE_VARIABLE)
    if reach == "OFF" or any(map(os.environ.get, PROFILE_VARIABLES)):
        return
    local = reach == "LOCALHOST" or os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    profile = Path(__file__).with_name("local.xml" if local else "network.xml")
    os.environ[PROFILE_VARIABLES[int(version("rclpy").split(".")[0]) > JAZZY_RCLPY]] = str(profile)
    if local and os.environ.get("RMW_IMPLEMENTATION", "rmw_fastrtps").startswith("rmw_fastrtps"):
        os.environ[RANGE_VARIABLE] = "SYSTEM_DEFAULT"  # the profile does it; LOCALHOST would add a second transport


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
