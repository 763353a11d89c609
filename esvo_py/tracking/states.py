"""The tracker's state machine. Every change of state is a row of this table."""

from enum import Enum, auto

from esvo_py.data import State


class Trigger(Enum):
    """What a slice can reveal."""

    INITIALISED = auto()  # the events fit a provisional map, over enough of the view or in agreement with the IMU
    STOPPED = auto()  # the events have faded, and the IMU or the slowing before says that the rig is at rest
    WOKE = auto()  # the map's edges fire again, or the IMU feels motion
    BLINDED = auto()  # the rig moves, or may move, and the events do not say how


TRANSITIONS = {
    (State.WAITING, Trigger.INITIALISED): State.TRACKING,
    (State.WAITING, Trigger.BLINDED): State.LOST,
    (State.TRACKING, Trigger.STOPPED): State.HOLDING,
    (State.TRACKING, Trigger.BLINDED): State.LOST,
    (State.HOLDING, Trigger.WOKE): State.TRACKING,
    (State.HOLDING, Trigger.BLINDED): State.LOST,
    (State.LOST, Trigger.STOPPED): State.HOLDING,
    (State.LOST, Trigger.INITIALISED): State.TRACKING,
}
