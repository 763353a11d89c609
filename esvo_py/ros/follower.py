"""What `tracking` and `mapping` share: they follow the setup and the runs of `time_surface`."""

from dataclasses import replace
from typing import Any

from esvo_py.data import EdgeMap, Motion
from esvo_py.errors import EsvoError
from esvo_py.ros.node import LATCHED, EsvoNode, take
from esvo_py.ros.timing import MAX_GAP_US
from esvo_py.ros.wire import Parcel, Setup, unpack


class Follower(EsvoNode):
    """A node whose stage is made anew for a new calibration, after a reset, and when time jumps back."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.setup: Setup | None = None
        self.last: Motion | None = None  # the last one with a pose; it outlives the stage
        self._latest: tuple[int, int] | None = None  # run and time
        self._setups, self._raw_setup = self.internal_inbox("setup", LATCHED), b""

    def start(self, setup: Setup) -> None:
        """Makes the stage."""
        raise NotImplementedError

    def tick(self) -> None:
        for raw, _ in take(self._setups):
            if raw != self._raw_setup:
                setup = unpack(raw)
                self._raw_setup, self.setup, self._latest = raw, setup, None
                self.start(setup)

    def parcels(self, inbox: Any) -> list[tuple[Parcel, int]]:
        """What is waiting on an internal topic, with the times of arrival."""
        try:
            return [(unpack(raw), arrival_ns) for raw, arrival_ns in take(inbox)]
        except EsvoError as error:
            self.complain("input", str(error))
            return []

    def continued(self, setup: Setup, edge_map: EdgeMap) -> EdgeMap:
        """Moves a provisional map to the last pose, of which a new or late mapper may not have heard."""
        if self.last is None or not edge_map.provisional:
            return edge_map
        T_odom_rect = self.last.T_odom_left @ setup.rig.rectified.T_left_rect
        return replace(edge_map, T_odom_rect=T_odom_rect, T_world_odom=self.last.T_world_odom, epoch=self.last.epoch)

    def follow(self, setup: Setup, parcel: Parcel, step_us: int) -> int:
        """Call before handing the stage a parcel. Returns how many were left out before it, here or on their way."""
        before, self._latest = self._latest, (parcel.run, parcel.t_us)
        if before is None:
            return 0
        if parcel.run != before[0] or parcel.t_us <= before[1]:
            self.get_logger().info("starting afresh from the last pose, after a reset or a jump back in time")
            self.start(setup)
            return 0
        return (parcel.t_us - before[1]) // step_us - 1 if parcel.t_us - before[1] < MAX_GAP_US else 0
