"""What the nodes share: parameters, a cheap spin, diagnostics, and their part of summary.json."""

import fcntl
import gc
import json
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from itertools import count
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import UInt8MultiArray

from esvo_py.data import Finding
from esvo_py.io.results import SUMMARY, write_summary
from esvo_py.ros.parameters import Parameters
from esvo_py.ros.wire import pack
from esvo_py.warmup import compile_kernels

try:
    from tf2_msgs.msg import TFMessage
except ImportError:  # every robot has it, but it has no wheel
    TFMessage = None

TICK_S = 0.05  # how often services and slow topics are looked at
HARMLESS = "hot_pixels", "flicker"  # findings that the filters deal with
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
ALL_LATCHED = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def best_effort(depth: int) -> QoSProfile:
    """As a subscription, it matches reliable and best-effort publishers alike."""
    return QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)


def take(subscription: Any) -> list[tuple[Any, int]]:
    """The waiting messages, oldest first, each with the system time (ns) at which DDS received it."""
    taken: list[tuple[Any, int]] = []
    while len(taken) < subscription.qos_profile.depth:
        if not (found := subscription.handle.take_message(subscription.msg_type, subscription.raw)):
            break
        taken.append((found[0], found[1]["received_timestamp"] or time.time_ns()))
    return taken


class EsvoNode(Node):
    """A node that is spun by `run`. An rclpy executor would cost more than the stages do."""

    def __init__(self, name: str) -> None:
        super().__init__(name, namespace="esvo", automatically_declare_parameters_from_overrides=True)
        self.parameters = self._declare()
        self.output = self._output_folder()
        self.running = True
        self.wakers: list[Any] = []  # the subscriptions that end a wait
        self._stage_seconds = self._start_cpu_s = 0.0
        self.dropped: Counter[str] = Counter()
        self.found: dict[str, Finding] = {}  # all that was ever found, by kind
        self._passing: list[Finding] = []
        self._sent_bytes: Counter[str] = Counter()
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", LATCHED)
        self._was_ready, self._reported_s, self._awaited = False, time.monotonic(), ""
        self._logged_s = self._reported_s

    def work(self) -> None:
        """Handles what has arrived."""

    def tick(self) -> None:
        """Called every TICK_S."""

    def ready(self) -> bool:
        """Whether input sent now would be used."""
        return True

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        """What is awaited, if anything; the values to show; what is wrong. Called about once a second."""
        return "", {}, []

    def finish(self, folder: Path) -> dict[str, Any]:
        """Closes the node's files, and returns its entries for summary.json."""
        return {}

    def inbox(self, kind: Any, topic: str, qos: QoSProfile | int, raw: bool = True) -> Any:
        """A subscription that is read with `take`."""
        return self.create_subscription(kind, topic, _left_for_take, qos, raw=raw)

    def internal_inbox(self, name: str, qos: QoSProfile | int) -> Any:
        """A subscription to one of the nodes' own topics."""
        return self.inbox(UInt8MultiArray, f"internal/{name}", qos)

    def internal_sender(self, name: str, qos: QoSProfile | int) -> Callable[[Any], None]:
        """A function that packs and publishes a value on one of the nodes' own topics."""
        publisher = self.create_publisher(UInt8MultiArray, f"internal/{name}", qos)

        def send(value: Any) -> None:
            if qos is LATCHED or publisher.get_subscription_count():
                publisher.publish(raw := pack(value))
                self._sent_bytes[name] += len(raw)

        return send

    def connected(self, *subscriptions: Any) -> bool:
        """Whether each has a publisher."""
        return all(self.count_publishers(subscription.topic_name) for subscription in subscriptions)

    def complain(self, kind: str, message: str) -> None:
        """Adds a finding to the next diagnostics."""
        if all(finding.kind != kind for finding in self._passing):
            self._passing.append(Finding(kind, message))

    def compile(self) -> None:
        """Compiles the kernels or loads them. One node does it at a time, so that the others find them cached."""
        with _locked(Path(__file__).parent):
            compile_kernels(self.parameters.settings, self.parameters.poses == "static", self.get_logger().info)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts processor time as the stage's."""
        began_s = time.thread_time()
        yield
        self._stage_seconds += time.thread_time() - began_s

    def run(self) -> None:
        """Spins until SIGINT or SIGTERM, then handles what is left and writes the results."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "running", False))
        gc.freeze()  # a full collection over numba's objects would stall the node
        try:
            self.spin()
        finally:
            self._report()
            if self.output:
                self._write_summary(self.output, self.finish(self.output))

    def spin(self) -> None:
        """Waits and works in turn."""
        assert self.context.handle
        waiting = rclpy_implementation.WaitSet(2, 0, 0, 0, 0, 0, self.context.handle)
        tick_s = 0.0
        while self.running:
            if time.monotonic() >= tick_s:
                tick_s = time.monotonic() + TICK_S
                self.housekeep()
            waiting.clear_entities()
            for subscription in self.wakers:
                waiting.add_subscription(subscription.handle)
            waiting.wait(int(TICK_S * 1e9))
            self.work()

    def housekeep(self) -> None:
        """Serves the slow topics and the services, and publishes diagnostics when they are due."""
        subscriptions: list[Any] = list(self.subscriptions)
        for subscription in subscriptions:
            if subscription.callback is not _left_for_take:
                for message, _ in take(subscription):
                    subscription.callback(message)
        for service in self.services:
            request, header = service.handle.service_take_request(service.srv_type.Request)
            if header is not None:
                service.send_response(service.callback(request, service.srv_type.Response()), header)
        self.tick()
        if time.monotonic() - self._reported_s >= 1 or (not self._was_ready and self.ready()):
            self._report()

    def _report(self) -> None:
        if not self._was_ready:
            self._start_cpu_s = time.process_time()
        self._was_ready, self._reported_s = self._was_ready or self.ready(), time.monotonic()
        awaited, values, findings = self.status()
        findings, self._passing = [*findings, *self._passing], []
        for finding in findings:
            if finding.kind not in self.found:
                self.get_logger().warning(finding.message)
            self.found[finding.kind] = finding
        if awaited and awaited == self._awaited and self._reported_s > self._logged_s:
            self.get_logger().info(f"waiting for {awaited}")
            self._logged_s = self._reported_s + 10
        elif awaited != self._awaited:
            self._awaited, self._logged_s = awaited, self._reported_s + 0.9

        problems = [f"waiting for {awaited}"] * bool(awaited) + [f.message for f in findings if f.kind not in HARMLESS]
        values = {"ready": self._was_ready, **values, **self.dropped, **{f.kind: f.message for f in findings}}
        report = DiagnosticArray()
        report.header.stamp = self.get_clock().now().to_msg()
        report.status = [
            DiagnosticStatus(
                level=DiagnosticStatus.WARN if problems else DiagnosticStatus.OK,
                name=self.get_fully_qualified_name(),
                hardware_id=self.get_namespace(),
                message=problems[0] if problems else "running",
                values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
            )
        ]
        self._diagnostics.publish(report)

    def _declare(self) -> Parameters:
        """Checks what was given, then declares every parameter, read-only, with its description and limits."""
        specs = {spec.name: spec for spec in fields(Parameters)}
        given: dict[str, Any] = {}
        for name, parameter in self.get_parameters_by_prefix("").items():
            if name not in ("use_sim_time", "start_type_description_service") and "qos_overrides" not in name:
                self.undeclare_parameter(name)
                given[name] = parameter.value
        parameters = Parameters.from_mapping(given)
        for name, value in parameters.to_mapping().items():
            about = specs[name].metadata
            descriptor = ParameterDescriptor(description=about["description"], read_only=True)
            descriptor.additional_constraints = ", ".join(about.get("choices", ()))
            if "range" in about:
                limits = dict(zip(("from_value", "to_value"), about["range"]))
                if isinstance(value, int):
                    descriptor.integer_range = [IntegerRange(**limits)]
                else:
                    descriptor.floating_point_range = [FloatingPointRange(**limits)]
            self.declare_parameter(name, value, descriptor, ignore_override=True)
        return parameters

    def _output_folder(self) -> Path | None:
        """Where this node has finished a run before, it takes a subfolder, so that a restart overwrites nothing."""
        if not self.parameters.output:
            return None
        folder = base = Path(self.parameters.output).expanduser()
        for number in count(2):
            summary = _read_summary(folder)
            if not summary or self.get_name() not in summary.get("nodes", [self.get_name()]):
                break
            folder = base / f"run{number}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _write_summary(self, folder: Path, entries: dict[str, Any]) -> None:
        name, peak_mb = self.get_name(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        usage = {"awaited": self._awaited, "cpu_seconds": time.process_time() - self._start_cpu_s, "peak_mb": peak_mb}
        part = {
            "nodes": {name: usage},
            "settings": asdict(self.parameters.settings),
            "stage_seconds": {name: self._stage_seconds} if self._stage_seconds else {},
            "sent_bytes": self._sent_bytes,
            "dropped": self.dropped,
            "findings": [asdict(finding) for finding in self.found.values()],
            **entries,
        }
        with _locked(folder):  # the nodes may all end at once
            summary = _read_summary(folder)
            for key, value in part.items():
                if isinstance(value, dict):
                    summary.setdefault(key, {}).update(value)
                else:
                    summary[key] = summary.get(key, []) + value if isinstance(value, list) else value
            write_summary(folder, summary)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _read_summary(folder: Path) -> dict[str, Any]:
    path = folder / SUMMARY
    return json.loads(path.read_text()) if path.exists() else {}


def _left_for_take(message: Any) -> None:
    """Marks the subscriptions whose messages the node takes itself."""
