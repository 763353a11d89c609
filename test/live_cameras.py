"""Two cameras that publish as metavision_driver does."""

import time
from array import array

import numpy as np
from event_camera_msgs.msg import EventPacket

from esvo_py.ros.node import best_effort

RATE = 0.5
WRAP_US = 1 << 24


def evt3(events, shift_us, inverted=False):
    t, fields = events["t"] + shift_us, [events[name].astype(int) for name in "yxp"]
    words = 0x8000 | t >> 12 & 0xFFF, 0x6000 | t & 0xFFF, fields[0], 0x2000 | (fields[2] ^ inverted) << 11 | fields[1]
    return array("B", np.column_stack(words).astype("<u2").tobytes())


class Cameras:
    """Best effort, a packet a millisecond, host stamps, and a clock that wraps after 2 s."""

    def __init__(self, robot, recorded, right_ahead_us=0, inverted=False):
        self.sending, self.loss, self.ms = [False, False], 0.0, 0
        self.paused, self._faults = False, ((0, False), (right_ahead_us, inverted))
        self._robot, self._recorded = robot, recorded
        topics = "/esvo/left/events", "/esvo/right/events"
        self._publishers = [robot.node.create_publisher(EventPacket, topic, best_effort(1000)) for topic in topics]
        robot.in_background(self._send)

    def _send(self):
        rng, (width, height), due = np.random.default_rng(0), self._recorded.rig.left.size, time.monotonic()
        while self._robot.alive:
            due = max(due + 0.001 / RATE, time.monotonic() - 0.02)
            time.sleep(max(due - time.monotonic(), 0))
            if self.paused:
                continue
            ms, k = self.ms, self.ms % len(self._recorded.packets)
            cameras = zip(self._publishers, self._recorded.packets[k], self.sending, self._faults)
            for publisher, events, on, (ahead_us, inverted) in cameras:
                if on and rng.random() >= self.loss:
                    packet = EventPacket(width=width, height=height, seq=ms, encoding="evt3")
                    packet.header.stamp = self._robot.node.get_clock().now().to_msg()
                    packet.events = evt3(events, WRAP_US - 2_000_000 + 1000 * (ms - k) + ahead_us, inverted)
                    publisher.publish(packet)
            self.ms += self.sending[1] or self.ms > 0  # at a standstill until both have begun

    def play(self, seconds):
        end = self.ms + 1000 * seconds
        self._robot.until(lambda: self.ms >= end)
