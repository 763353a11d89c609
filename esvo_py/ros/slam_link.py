"""The other nodes' end of the slam node's topics. They work without that node, in the mapper's own world."""

import time
from pathlib import Path

import numpy as np

from esvo_py.data import Array, Keyframe
from esvo_py.errors import ResultsError
from esvo_py.numerics.geometry import apply
from esvo_py.ros.follower import Follower
from esvo_py.ros.node import LATCHED, TICK_S
from esvo_py.ros.polling import Waiter
from esvo_py.ros.wire import Parcel

QUEUED_KEYFRAMES = 100  # a quarter of a minute, in which the slam node may solve or save a large map
SAVE_S = 5.0  # the longest that the service save_map waits for the slam node


class Correction:
    """The newest T_map_world. It is None while the camera has yet to be found in a saved map."""

    def __init__(self, node: Follower) -> None:
        self.T_map_world: Array | None = None if node.parameters.map else np.eye(4)
        self._node, self._inbox = node, node.internal_inbox("correction", LATCHED)

    def update(self) -> None:
        """Takes what has arrived."""
        for parcel, _ in self._node.parcels(self._inbox):
            self.T_map_world = parcel.content


class SlamLink(Correction):
    """For the mapping node, which sends keyframes and gets the corrected cloud back."""

    def __init__(self, node: Follower) -> None:
        super().__init__(node)
        self._cloud: tuple[Array, Array] | None = None  # the points in the map, and the rotation that levels them
        self._resets = 0
        self._send = node.internal_sender("keyframes", QUEUED_KEYFRAMES)
        self._ask_to_save = node.internal_sender("save", 1)
        self._clouds, self._answers = node.internal_inbox("cloud", LATCHED), node.internal_inbox("saved", 10)
        self._waiter = Waiter(node)

    def send(self, frame: Parcel, keyframe: Keyframe | None, R_level: Array, local_points: Array | None = None) -> None:
        """Hands over a keyframe or, at the end, the points that never retired."""
        content = keyframe, local_points, R_level, self.T_map_world
        self._send(Parcel(frame.run, frame.t_us, content, frame.stamp_ns, resets=frame.resets))
        if frame.resets > self._resets:
            self._cloud, self._resets = None, frame.resets

    def update(self) -> None:
        super().update()
        for parcel, _ in self._node.parcels(self._clouds):
            self._cloud = parcel.content if parcel.resets >= self._resets else None

    def cloud(self, local_points: Array) -> tuple[Array, Array] | None:
        """The whole cloud in the map, and the rotation that levels it; None if the mapper's own cloud is right."""
        if self.T_map_world is None:
            return self._cloud or (np.empty((0, 3)), np.eye(3))
        if self._cloud is None:
            return None
        return np.concatenate([self._cloud[0], apply(self.T_map_world, local_points)]), self._cloud[1]

    def save(self, path: Path) -> None:
        """Has the slam node, if there is one, write its map. Returns when that is on the disk."""
        if not self._node.connected(self._answers):
            return
        self._ask_to_save(Parcel(0, 0, str(path)))
        deadline_s = time.monotonic() + SAVE_S
        while time.monotonic() < deadline_s:
            self._waiter.wait([self._answers], TICK_S)
            for parcel, _ in self._node.parcels(self._answers):
                answered, failure = parcel.content
                if answered == str(path):
                    if failure:
                        raise ResultsError(failure)
                    return
        raise ResultsError(f"the slam node has not written {path} within {SAVE_S:g} s; it may yet, or call again")
