"""The one description of the graph, and a way to run it where `ros2 launch` is absent. Imports no ROS."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from esvo_py.errors import EsvoError
from esvo_py.ros.host import reclaim_shared_memory
from esvo_py.ros.main import ALL, PROFILE_VARIABLES, RANGE_VARIABLE, STOP_SIGNALS
from esvo_py.ros.parameters import Parameters

# With glibc's own thresholds, every large message is mapped, zeroed and unmapped again.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
REACHING_OUT = (*PROFILE_VARIABLES, "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER")
PR_SET_PDEATHSIG = 1
STOP_S = 30


def process_names(parameters: Parameters) -> list[str]:
    """The processes that these parameters call for, in the order in which data flows. Each gets all the parameters."""
    return ["player"] * bool(parameters.recording) + ([ALL] if parameters.one_process else parameters.node_names)


def parameter_words(parameters: Mapping[str, Any]) -> list[str]:
    """Parameters as ROS arguments. Text is quoted, so that a serial number such as 00000198 stays text."""
    return [
        word for key, value in parameters.items() for word in ("-p", f"{key}:={json.dumps(value, ensure_ascii=False)}")
    ]


def command(name: str, parameters: Mapping[str, Any], namespace: str = "/esvo") -> list[str]:
    """The command line of one process."""
    words = [sys.executable, "-m", "esvo_py.ros.main", name, "--ros-args", "-r", f"__ns:={namespace}"]
    return [*words, *parameter_words(parameters), "--disable-external-lib-logs"]


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """A list that Ctrl-C and SIGTERM add their numbers to, in place of ending the program at an arbitrary point."""
    stops: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: stops.append(number)) for number in STOP_SIGNALS}
    try:
        yield stops
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def private_environment(domain: int | None = None) -> Iterator[dict[str, str]]:
    """An environment that keeps ROS on this machine and, unless `domain` is given, in a domain of its own."""
    with ExitStack() as claims:
        if domain is None:
            domain = next((number for number in range(101, 0, -1) if _claim(number, claims)), None)
        if domain is None:
            raise EsvoError("every ROS domain on this machine is in use; choose one with --domain")
        kept = {name: value for name, value in os.environ.items() if name not in REACHING_OUT}
        yield {**ENVIRONMENT, **kept, RANGE_VARIABLE: "LOCALHOST", "ROS_DOMAIN_ID": str(domain)}


def run_graph(parameters: Parameters, environment: Mapping[str, str], stops: list[int]) -> None:
    """Returns when the player ends or `stops` has an entry, with every node stopped and its results written."""
    children: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for name in process_names(parameters):
            words = command(name, parameters.to_mapping())
            children[name] = subprocess.Popen(words, env=environment, preexec_fn=_detach)
        while not stops and all(child.poll() is None for child in children.values()):
            time.sleep(0.02)
    finally:
        for child in children.values():  # in turn, so that each gets the last output of the one before
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_S)
            child.kill()
            child.wait()
        reclaim_shared_memory()
    for name, child in children.items():
        if child.returncode not in (0, -signal.SIGTERM):
            raise EsvoError(f"the {name} node stopped with status {child.returncode}; its message is above")


def _claim(domain: int, claims: ExitStack) -> bool:
    """Whether no participant here has the domain's first ports. Holding its last port keeps other launches out."""
    first = 7400 + 250 * domain
    try:
        for port in (first, *range(first + 10, first + 30)):
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.bind(("127.0.0.1", port))
        claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", first + 249))
    except OSError:
        return False
    return True


def _detach() -> None:
    """Ctrl-C reaches the launcher alone, which stops the nodes in order; if it is killed, they stop by themselves."""
    os.setpgrp()  # not a session each: Linux may share the processor equally between those, whatever their priority
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
