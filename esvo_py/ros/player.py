"""Plays any recording that `esvo run` reads, a slice at a time, once the nodes are ready for it."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import PointCloud2

from esvo_py.data import EVENT, FRAME_US, SLICE_US, Chunk, Finding
from esvo_py.errors import SettingsError
from esvo_py.io.camchain import to_kalibr
from esvo_py.io.inputs import rig_for, rig_source
from esvo_py.io.messages import encode_events
from esvo_py.io.recording import open_recording
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.ros.intake import SIDES
from esvo_py.ros.node import ALL_LATCHED, LATCHED, TICK_S, EsvoNode, best_effort
from esvo_py.ros.polling import Waiter, take
from esvo_py.ros.wire import unpack

MAX_LATE_S = 0.25  # after a longer stall it plays on, instead of catching up in a burst
FRAMES_AHEAD = 2  # of the mapper, in lockstep; few enough for every queue on the way
ANSWER_S = 5.0  # in lockstep, a frame that gets no answer within this is taken never to have been made


class Player(EsvoNode):
    """Its packets need no message package; each is stamped with the slice's end, so that the slice closes at once."""

    def __init__(self) -> None:
        super().__init__("player")
        given = self.parameters
        if not given.recording:
            raise SettingsError("there is nothing to play; set the parameter 'recording'")
        self._recording = open_recording(Path(given.recording).expanduser(), given.path("right"))
        self._rig = rig_for(self._recording, given.path("calibration"), mono=given.needs_one_camera)
        self._events = [self.create_publisher(PointCloud2, f"{side}/events", best_effort(10)) for side in SIDES]
        self._send_imu = self.internal_sender("imu", 20)
        self._send_grey = self.internal_sender("grey", 4)
        self.internal_sender("rig", LATCHED)(self._rig)
        self._unready = {f"{self.get_namespace().rstrip('/')}/{name}" for name in given.node_names}
        self._packets, self._late_s, self._wall_s = 0, 0.0, 0.0
        self._answers = self.internal_inbox("edges", ALL_LATCHED) if given.lockstep else None
        self._unanswered, self._waiter = 0, Waiter(self)  # frames that the mapper has yet to finish

    def spin(self) -> None:
        given = self.parameters
        with self._recording:
            next(self._recording.chunks(given.start, 0.1, SLICE_US))  # compiles the reader
            encode_events(np.zeros(1, EVENT), (0, 0), 0, 0)
            self._wait_for_nodes()
            self._play()
            while given.loop and self.running:
                self._play()
            self._await_answers(0)
        self.running = False

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        findings = self._recording.findings
        if self._late_s:
            message = f"the player fell {self._late_s:.1f} s behind; lower the rate, or run offline with `esvo run`"
            findings = [*findings, Finding("slow_player", message)]
        return " and ".join(sorted(self._unready)), {"seconds played": self._packets * SLICE_US / 1e6}, findings

    def finish(self, results: ResultsWriter) -> None:
        source = rig_source(self._recording, self.parameters.path("calibration"))
        results.note(recording=self.parameters.recording, calibration={"source": source, "given": to_kalibr(self._rig)})
        results.note(clocks=self._recording.clock_summary)
        results.note(duration_s=self._packets * SLICE_US / 1e6, wall_s=self._wall_s)

    def _await_answers(self, most: int) -> None:
        """In lockstep, waits until the mapper has at most so many frames left to finish."""
        deadline_s = time.monotonic() + ANSWER_S
        while self._answers and self._unanswered > most and self.running:
            self._waiter.wait([self._answers], TICK_S)
            answers = sum(unpack(raw).run >= 0 for raw, _ in take(self._answers))
            self._unanswered = 0 if time.monotonic() > deadline_s else max(self._unanswered - answers, 0)

    def _wait_for_nodes(self) -> None:
        reports = self.inbox(DiagnosticArray, "/diagnostics", ALL_LATCHED, raw=False)
        while self.running and (self._unready or not all(events.get_subscription_count() for events in self._events)):
            for status in (status for report, _ in take(reports) for status in report.status):
                if any((entry.key, entry.value) == ("ready", "True") for entry in status.values):
                    self._unready.discard(status.name)
            self.housekeep()
            time.sleep(0.01)
        self.destroy_subscription(reports)

    def _play(self) -> None:
        given = self.parameters
        began_s = due_s = tick_s = time.monotonic()
        for chunk in _slices(self._recording.chunks(given.start, given.duration or None, FRAME_US, given.wants_grey)):
            packets = [
                encode_events(events, camera.size, chunk.until_us, self._packets, given.crowd)
                for events, camera in zip((chunk.left, chunk.right), self._rig.cameras)
            ]
            due_s += SLICE_US / 1e6 / given.rate
            if (early_s := due_s - time.monotonic()) > 0:
                time.sleep(early_s)
            elif early_s < -MAX_LATE_S and not given.lockstep:
                due_s, self._late_s = due_s - early_s, self._late_s - early_s
            if given.use_imu and len(chunk.imu):
                self._send_imu(chunk.imu)
            if chunk.grey:
                self._send_grey(chunk.grey)
            for publisher, packet in zip(self._events, packets):
                publisher.publish(packet)
            self._packets += 1
            if given.lockstep and chunk.until_us % FRAME_US == 0:
                self._unanswered += 1
                self._await_answers(FRAMES_AHEAD)
                due_s = max(due_s, time.monotonic())
            if due_s >= tick_s:
                tick_s = due_s + 2 * TICK_S
                self.housekeep()
            if not self.running:
                break
        self._wall_s += time.monotonic() - began_s


def _slices(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Cuts chunks at the ends of slices. Reading and sending the IMU a frame at a time saves four calls in five."""
    for number, chunk in enumerate(chunks):
        start_us = (chunk.until_us - 1) // FRAME_US * FRAME_US
        if number == 0:  # the first slice is that of the first event, as it is offline
            start_us = min(
                (int(events["t"][0]) for events in (chunk.left, chunk.right) if len(events)), default=start_us
            )
        ends_us = [*range((start_us // SLICE_US + 1) * SLICE_US, chunk.until_us, SLICE_US), chunk.until_us]
        lefts, rights = (
            np.split(events, events["t"].searchsorted(ends_us[:-1])) for events in (chunk.left, chunk.right)
        )
        for left, right, end_us in zip(lefts, rights, ends_us):
            imu, grey = (chunk.imu, chunk.grey) if end_us == ends_us[0] else (chunk.imu[:0], ())
            yield Chunk(left, right, imu, end_us, grey)
