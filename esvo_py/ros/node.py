"""What the nodes share: parameters, a cheap spin, diagnostics, and their share of the results."""

import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import UInt8MultiArray

from esvo_py.data import Finding
from esvo_py.errors import HARMLESS, ResultsError
from esvo_py.io.results_folder import exclusive
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.ros.host import claim_name
from esvo_py.ros.parameters import Parameters
from esvo_py.ros.polling import Waiter, serve, take
from esvo_py.ros.wire import pack

try:
    from tf2_msgs.msg import TFMessage
except ImportError:  # every robot has it, but it has no wheel
    TFMessage = None

TICK_S = 0.1  # how often services and slow topics are looked at
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
ALL_LATCHED = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def best_effort(depth: int) -> QoSProfile:
    """As a subscription, it matches reliable and best-effort publishers alike."""
    return QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)


class EsvoNode(Node):
    """A node that is spun by `run`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, namespace="esvo", automatically_declare_parameters_from_overrides=True)
        self.parameters = self._declare()
        self._claim = claim_name(self.context.get_domain_id(), self.get_fully_qualified_name())
        output = self.parameters.path("output")
        self.results = ResultsWriter(output, name, self.parameters.save_depth) if output else None
        self.running = self.reports_usage = True
        self.report_due = False  # set it to publish diagnostics before their second is up
        self.wakers: list[Any] = []  # the subscriptions that end a wait
        self.stage_seconds = self._start_cpu_s = 0.0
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

    def finish(self, results: ResultsWriter) -> None:
        """Hands over what the node knows at its end."""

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
        from esvo_py.warmup import compile_kernels  # the player needs none of them

        with exclusive(Path(__file__).parent):
            compile_kernels(self.parameters.settings, self.parameters.poses == "static", self.get_logger().info)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts processor time as the stage's."""
        began_s = time.thread_time()
        yield
        self.stage_seconds += time.thread_time() - began_s

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A full disk must not stop a robot: a failure to write becomes a finding."""
        try:
            yield
        except ResultsError as error:
            self.complain("not_written", str(error))

    def run(self) -> None:
        """Spins while `running`, then handles what is left and writes the results."""
        self.get_logger().info("started")  # rclpy's first message takes 0.1 s, which later would cost events
        try:
            self.spin()
        finally:
            self._report()
            if self.results:
                with self.results:
                    self.finish(self.results)
                    self._note_usage(self.results)

    def spin(self) -> None:
        """Waits and works in turn."""
        waiter, tick_s = Waiter(self), 0.0
        while self.running:
            if time.monotonic() >= tick_s:
                tick_s = time.monotonic() + TICK_S
                self.housekeep()
            waiter.wait(self.wakers, TICK_S)
            self.work()
        self.work()

    def housekeep(self) -> None:
        """Serves the slow topics and the services, and publishes diagnostics when they are due."""
        subscriptions: list[Any] = list(self.subscriptions)
        for subscription in subscriptions:
            if subscription.callback is not _left_for_take:
                for message, _ in take(subscription):
                    subscription.callback(message)
        for service in self.services:
            serve(service)
        self.tick()
        if self.report_due or time.monotonic() - self._reported_s >= 1 or (not self._was_ready and self.ready()):
            self._report()

    def _report(self) -> None:
        if not self._was_ready:
            self._start_cpu_s = time.process_time()
        self._was_ready, self._reported_s = self._was_ready or self.ready(), time.monotonic()
        self.report_due = False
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

    def _note_usage(self, results: ResultsWriter) -> None:
        usage: dict[str, Any] = {"awaited": self._awaited, "cpu_seconds": 0.0, "peak_mb": 0}
        if self.reports_usage:
            usage["cpu_seconds"] = time.process_time() - self._start_cpu_s
            usage["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        results.note(nodes={self.get_name(): usage}, settings=asdict(self.parameters.settings))
        results.note(sent_bytes=self._sent_bytes, dropped=self.dropped)
        results.add_findings(self.found.values())


def _left_for_take(message: Any) -> None:
    """Marks the subscriptions whose messages the node takes itself."""
