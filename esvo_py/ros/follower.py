"""What `tracking` and `mapping` share: they follow the setup and the runs of `time_surface`."""

from typing import Any

from esvo_py.errors import EsvoError
from esvo_py.ros.node import LATCHED, EsvoNode
from esvo_py.ros.polling import take
from esvo_py.ros.wire import Parcel, Setup, unpack

LONGEST_SHED_US = 1_000_000  # a longer gap between parcels is the cameras' silence, and is not counted as shed


class Follower(EsvoNode):
    """A node whose stage is made anew for a new calibration, after a reset, and when time jumps back."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.setup: Setup | None = None
        self._latest: Parcel | None = None
        self._setups, self._raw_setup = self.internal_inbox("setup", LATCHED), b""

    def start(self, setup: Setup, reset: bool) -> None:
        """Makes the stage. `reset` says that the user has asked for the map to be dropped."""
        raise NotImplementedError

    def tick(self) -> None:
        self.update_setup()

    def update_setup(self) -> None:
        """Call after taking parcels, too: they may be of a calibration that has only just been announced."""
        for raw, _ in take(self._setups):
            if raw != self._raw_setup:
                setup = unpack(raw)
                self._raw_setup, self.setup, self._latest = raw, setup, None
                self.start(setup, reset=False)

    def parcels(self, inbox: Any) -> list[tuple[Parcel, int]]:
        """What is waiting on an internal topic, with the times of arrival."""
        try:
            return [(unpack(raw), arrival_ns) for raw, arrival_ns in take(inbox)]
        except EsvoError as error:
            self.complain("input", str(error))
            return []

    def follow(self, setup: Setup, parcel: Parcel, step_us: int) -> int:
        """Call before handing the stage a parcel. Returns how many were left out before it, here or on their way."""
        before, self._latest = self._latest, parcel
        if before is None:
            return 0
        if parcel.run != before.run or parcel.t_us <= before.t_us:
            reset = parcel.resets > before.resets
            self.get_logger().info(
                f"starting afresh from the last pose, after {'a reset' if reset else 'a jump in time'}"
            )
            self.start(setup, reset)
            return 0
        return (parcel.t_us - before.t_us) // step_us - 1 if parcel.t_us - before.t_us < LONGEST_SHED_US else 0
