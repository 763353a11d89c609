"""Waits for messages and takes them, without an executor. This is the only file that uses rclpy's internals.

SingleThreadedExecutor rebuilds its wait set in Python for each callback. It took 480 µs of processor time a message
where this takes 170 µs, and the nodes receive 400 to 2500 messages a second. The experimental EventsExecutor fails on
a callback that asks for a message's time of arrival, which the clocks and the load shedding need.
"""

import time
from collections.abc import Sequence
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node

MOST_WAKERS = 8  # subscriptions that one wait can watch


class Waiter:
    """Sleeps until one of some subscriptions has a message."""

    def __init__(self, node: Node) -> None:
        assert node.context.handle
        self._set = rclpy_implementation.WaitSet(MOST_WAKERS, 0, 0, 0, 0, 0, node.context.handle)

    def wait(self, subscriptions: Sequence[Any], timeout_s: float) -> None:
        """Releases the GIL meanwhile."""
        self._set.clear_entities()
        for subscription in subscriptions:
            self._set.add_subscription(subscription.handle)
        self._set.wait(int(timeout_s * 1e9))


def take(subscription: Any) -> list[tuple[Any, int]]:
    """The waiting messages, oldest first, each with the system time (ns) at which DDS received it."""
    taken: list[tuple[Any, int]] = []
    while len(taken) < subscription.qos_profile.depth:
        if not (found := subscription.handle.take_message(subscription.msg_type, subscription.raw)):
            break
        taken.append((found[0], found[1]["received_timestamp"] or time.time_ns()))
    return taken


def serve(service: Any) -> None:
    """Answers one request, if one is waiting."""
    request, header = service.handle.service_take_request(service.srv_type.Request)
    if header is not None:
        service.send_response(service.callback(request, service.srv_type.Response()), header)
