"""What passes between the stages: offline as objects, in the ROS graph as messages.

Times are integer microseconds of sensor time. `T_a_b` is a 4x4 matrix that takes points from frame b to frame a.
The frames are `left` (the left camera's optical frame as calibrated), `rect` (the same, rectified), `odom` (smooth,
drifts) and `world` (corrected by the mapper). Pixel coordinates (u, v) are rectified; (x, y) are the sensor's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LEFT, RIGHT = 0, 1
SLICE_US = 10_000  # one pose a slice
FRAME_US = 50_000  # one map and one depth image a frame

# Polarity p is 1 for ON and 0 for OFF.
EVENT = np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("p", "u1")], align=True)
# In the IMU's own axes: rad/s, and m/s² reading +g upward at rest.
IMU = np.dtype([("t", "<i8"), ("gyro", "<f8", 3), ("accel", "<f8", 3)])

# A few pixels of a line in space, as the rectified left camera sees it. Kernels read the fields as attributes.
EDGE = np.dtype(
    [
        ("x", "<f4"),  # normalised image coordinates
        ("y", "<f4"),
        ("rho", "<f4"),  # inverse depth, 1/m
        ("nx", "<f4"),  # the unit normal in the image, towards the bright side
        ("ny", "<f4"),
        ("slope", "<f4"),  # change of rho per unit of normalised length along the tangent (-ny, nx)
        ("lag", "<f4"),  # px by which events trail the edge, because a pixel needs some contrast before it fires
        ("variance", "<f4"),  # px², of the position along the normal
        ("rho_variance", "<f4"),
        ("weight", "<f4"),  # 0 to 1: how much the edge may pull on the pose
    ]
)


class State(str, Enum):
    """What the tracker is doing."""

    WAITING = "waiting"  # there is no pose yet
    TRACKING = "tracking"
    HOLDING = "holding"  # the camera is at rest
    LOST = "lost"  # the pose is a prediction


@dataclass(frozen=True)
class Finding:
    """Something wrong with the input, and what the user should do about it."""

    kind: str  # a short stable name, such as "swapped"
    message: str


@dataclass(frozen=True)
class Grey:
    """An ordinary picture by an event camera's own pixels, as a DAVIS takes them."""

    t_us: int
    side: int
    image: Array  # (height, width) uint8


@dataclass(frozen=True)
class Chunk:
    """A stretch of a recording. With the chunks before it, it holds everything stamped before `until_us`."""

    left: Array  # EVENT, in time order
    right: Array
    imu: Array  # IMU, in time order
    until_us: int
    grey: tuple[Grey, ...] = ()  # as the sensors gave them; read only for a method that uses them


@dataclass(frozen=True)
class Slice:
    """A bounded, evenly spread sample of the filtered events of the SLICE_US before `t_us`."""

    t_us: int
    left: Array  # (n, 4) float32 in time order: u, v, seconds after t_us (negative), polarity -1 or 1
    right: Array
    imu: Array  # the IMU samples that have arrived since the last slice, on the cameras' clock
    structure: float  # how far events cluster: about 0 for pure noise, 0.8 for clean edges

    @property
    def is_empty(self) -> bool:
        """Whether it has no event at all, as between the bursts of a sensor with coarse time stamps."""
        return not len(self.left) + len(self.right)

    @property
    def has_edges(self) -> bool:
        """Whether something is moving, as opposed to silence or noise."""
        return self.structure > 0.06 and len(self.left) + len(self.right) > 20


@dataclass(frozen=True)
class Frame:
    """Both time surfaces at `t_us`, with the slices since the last frame.

    Most frames' surfaces are never looked at, so each may be given as a function that draws it once, when asked.
    """

    t_us: int
    left_surface: Array | Callable[[], Array]
    right_surface: Array | Callable[[], Array]
    decay_s: float  # that of a typical event; busy parts of the image have a shorter one, and quiet parts a longer
    slices: tuple[Slice, ...]
    grey: tuple[Grey, ...] = ()  # the latest left and right one, rectified, if they are recent

    @property
    def left(self) -> Array:
        """(height, width) int8, rectified: polarity times 127 exp(-age / decay)."""
        return self.left_surface() if callable(self.left_surface) else self.left_surface

    @property
    def right(self) -> Array:
        """As `left`."""
        return self.right_surface() if callable(self.right_surface) else self.right_surface


@dataclass(frozen=True)
class Quality:
    """How well a slice's events bear out its pose. All zero where the pose was not measured."""

    inlier_share: float = 0.0  # of the landmarks that should have had events, those whose events fit
    residual_px: float = 0.0  # root mean square, over the inliers
    landmarks: int = 0  # that had events


@dataclass(frozen=True)
class Motion:
    """The left camera's pose and velocity at the end of a slice."""

    t_us: int
    state: State
    T_odom_left: Array
    T_world_odom: Array
    twist: Array  # (6,) linear then angular velocity, in the left frame
    pose_covariance: Array  # (6, 6) position then rotation, about odom's axes
    twist_covariance: Array  # (6, 6)
    epoch: int = 0  # changes when tracking starts afresh, so that older landmarks no longer line up
    quality: Quality = Quality()
    at_rest: Array | None = None  # (6,) gyro bias (rect frame) and gravity (odom), if the IMU alone began the run
    doubted: bool = (
        False  # the state is LOST although the pose follows the map, which may be wrong: moving, or too distant
    )

    @property
    def T_world_left(self) -> Array:
        """The pose that is written to the trajectory."""
        return self.T_world_odom @ self.T_odom_left


@dataclass(frozen=True)
class ImuEstimate:
    """What the mapper's bundle adjustment knows about the IMU."""

    trusted: bool  # False while its mounting is unknown, or the cameras contradict it
    R_rect_imu: Array
    delay_s: float  # how much later it stamps a moment than the cameras do, beyond the calibration's shift
    # (12,) what to add to the tracker's velocity, in the world; gyro and accel bias, in the rectified frame; and
    # gravity, in the world. None unless a keyframe has just renewed them.
    states: Array | None
    covariance: Array  # (12, 12) of these
    up: Array | None  # the unit vector against gravity in the world, if that has ever been known
    in_question: bool = False  # it is trusted, but has yet to prove itself or has just been contradicted


@dataclass(frozen=True)
class EdgeMap:
    """The local map: short pieces of edge as the rectified left camera saw them at `t_us`."""

    t_us: int
    edges: Array  # EDGE
    T_odom_rect: Array
    T_world_odom: Array
    misalignment: Array  # how the right camera differs from its calibration; see `numerics.edges`
    decay_s: float  # of the frame; the shorter it is, the faster the image moves
    epoch: int  # of the motions that it was built from; 0 if the mapper has had none
    provisional: bool  # made from one stereo pair without poses, for the tracker to start on
    imu: ImuEstimate | None = None
    proven: Array | None = None  # for each edge, whether it has been seen to move with the world; None for all
    odom_covariance: Array | None = None  # (6, 6) of the pose that a restarted tracker goes on from


@dataclass(frozen=True)
class Revision:
    """How bundle adjustment has changed its mind, up to one keyframe."""

    t_us: Array  # of the keyframes in the window, oldest first
    T_world_rect: Array  # (n, 4, 4) their poses now
    T_odom_rect: Array  # the tracker's pose at the newest one
    changed_us: Array  # the times since the last keyframe after which the live poses took a new T_world_odom
    T_world_odom: Array  # (m, 4, 4) those


@dataclass(frozen=True)
class Keyframe:
    """A view that bundle adjustment has refined, with its landmarks in its own frame, so that a loop can move both."""

    id: int  # counts from 0
    t_us: int
    piece: int  # changes after a loss in which the old map was not found: poses of different pieces are only guessed
    T_world_rect: Array
    edges: Array  # EDGE: the landmarks in view that several keyframes have confirmed
    up: Array | None  # the unit vector against gravity in the rectified frame; None without an IMU
    retired: Array  # (n, 3) float32 in the rectified frame: what joined the global cloud since the last keyframe
    revision: Revision | None = None  # None with given poses


Poses = dict[int, tuple[Array, Array]]  # by the end of a slice: T_world_rect, and the twist in the rectified frame


@dataclass(frozen=True)
class MapView:
    """What the mapper knows at one frame. It shares nothing that the mapper changes, so another thread may use it."""

    frame: Frame
    state: State
    T_world_rect: Array
    poses: Poses  # of the frame's slices that were tracked; empty at rest
    edges: Array  # EDGE: the landmarks whose depth is certain
    right_shift_px: Array  # (u, v): how far the right image lies from where the calibration puts it


@dataclass(frozen=True)
class DepthImage:
    """Depth as seen by the rectified left camera."""

    t_us: int
    depth: Array  # (height, width) float32, metres along z, NaN where unknown
    confidence: Array | None = None  # (height, width) float32 up to 1; exactly 0 where depth was filled in
