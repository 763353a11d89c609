"""A small simulated recording, and a robot around real node processes: cameras, and whatever listens."""

import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scenarios import looped_packets

from esvo_py.io.results import read_poses
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Rig
from esvo_py.ros.graph import command, private_environment
from esvo_py.ros.main import choose_dds_profile
from esvo_py.simulation.folder import CALIBRATION, POSES, bag_path, write_simulation
from esvo_py.simulation.sequences import DAVIS240, SEQUENCES
from esvo_py.simulation.simulation import Simulation

SECONDS = 3


@dataclass
class Recorded:
    bag: Path
    calibration: Path
    rig: Rig
    truth: np.ndarray
    packets: list  # see `looped_packets`


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    simulation = Simulation(replace(SEQUENCES["room"], rig=DAVIS240, seconds=SECONDS, stops=((-1, 0.1), (2.9, 4))))
    chunks = list(simulation.chunks())
    simulation.chunks = lambda: iter(chunks)
    write_simulation(simulation, folder)
    pipeline = Pipeline(simulation.rig)  # so that the nodes find every kernel compiled
    for _ in (step for chunk in chunks[:15] for step in pipeline.process(chunk)):
        pipeline.mapper.depth()
    packets = looped_packets(chunks, SECONDS)
    return Recorded(bag_path(folder), folder / CALIBRATION, simulation.rig, read_poses(folder / POSES), packets)


class Robot:
    """Starts nodes, and keeps what they publish."""

    def __init__(self, rclpy, environment):
        self.environment, self.processes, self.heard = environment, {}, defaultdict(list)
        self.context = rclpy.Context()
        self.context.init(domain_id=int(environment["ROS_DOMAIN_ID"]))
        self.node = rclpy.create_node("robot", context=self.context)
        self._executor = rclpy.executors.SingleThreadedExecutor(context=self.context)
        self._executor.add_node(self.node)
        self._threads, self.alive = [], True

    def start(self, name, namespace="/esvo", **parameters):
        self.processes[name] = subprocess.Popen(command(name, parameters, namespace), env=self.environment)

    def stop(self, name, number=signal.SIGTERM):
        process = self.processes.pop(name)
        process.send_signal(number)
        return process.wait(60)

    def listen(self, kind, topic, qos=200):
        self.node.create_subscription(kind, topic, self.heard[topic].append, qos)
        return self.heard[topic]

    def in_background(self, function):
        self._threads.append(threading.Thread(target=function))
        self._threads[-1].start()

    def until(self, condition, seconds=60):
        """Listens until the condition gives something true, and returns that."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, {name: self.status(name) for name in self.processes}
            assert all(process.poll() is None for process in self.processes.values())
            self._executor.spin_once(0.05)
        return result

    def more(self, messages, count):
        """The next so many messages of a topic."""
        first = len(messages)
        self.until(lambda: len(messages) >= first + count)
        return messages[first:]

    def status(self, name):
        """A node's latest diagnostics."""
        for report in reversed(self.heard["/diagnostics"]):
            if (status := report.status[0]).name.endswith(name):
                return {"message": status.message, **{entry.key: entry.value for entry in status.values}}
        return {"message": ""}

    def call(self, kind, service, **request):
        client = self.node.create_client(kind, service)
        self.until(client.service_is_ready)
        answer = client.call_async(kind.Request(**request))
        self.until(answer.done)
        return answer.result()

    def close(self):
        self.alive = False
        for name in list(self.processes):
            self.stop(name)
        for thread in self._threads:
            thread.join()
        self._executor.shutdown()
        self.node.destroy_node()
        self.context.shutdown()


@pytest.fixture(scope="module")
def robot():
    rclpy = pytest.importorskip("rclpy")
    pytest.importorskip("rclpy.executors")
    with private_environment() as environment:
        with mock.patch.dict(os.environ, environment, clear=True):
            choose_dds_profile()
            robot = Robot(rclpy, environment)
        robot.listen(pytest.importorskip("diagnostic_msgs.msg").DiagnosticArray, "/diagnostics")
        yield robot
        robot.close()
