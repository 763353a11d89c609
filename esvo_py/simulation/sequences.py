"""What can be simulated, and the named sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from numpy.random import Generator

from esvo_py.errors import SettingsError
from esvo_py.simulation.paths import Route, Triple, circuit, drive, hover
from esvo_py.simulation.scenes import Scene, corridor, desk, hall, paving, room, street, town
from esvo_py.simulation.sensor import Pixels

MAX_SECONDS = 1800
IMU_FAULTS = ("stops", "spikes", "axes", "units")


@dataclass(frozen=True)
class RigDesign:
    """A rig's nominal values. Each seed builds it a little differently."""

    size: tuple[int, int]  # width, height
    focal_px: float
    baseline_m: float
    model: str
    distortion: tuple[float, float, float, float]
    towards_right: Triple = (1, 0, 0)  # from the left camera to the right one


DAVIS240 = RigDesign((240, 180), 199, 0.15, "radtan", (-0.37, 0.15, -3e-4, -8e-4))
DAVIS346 = RigDesign((346, 260), 226, 0.10, "equidistant", (-0.048, 0.011, -0.05, 0.02))
VGA_HANDHELD = RigDesign((640, 480), 330, 0.17, "radtan", (-0.03, 0.04, 5e-4, -1e-3))
VGA_CAR = RigDesign((640, 480), 553, 0.60, "radtan", (-0.094, 0.19, 1e-4, 2e-3))
HD = RigDesign((1280, 720), 1030, 0.12, "radtan", (-0.11, 0.14, 3e-4, -5e-4))


@dataclass(frozen=True)
class Sequence:
    """Everything but the seed. Times are seconds from the start."""

    rig: RigDesign = DAVIS346
    scene: Callable[[Generator], Scene] = room
    path: Callable[[Generator], Route] = hover
    seconds: float = 20  # rounded up to a tenth
    frames_per_s: int = 250  # images rendered at speed 1; keeps motion near or under one pixel an image
    pixels: Pixels = field(default_factory=Pixels)
    speed: float = 1.0  # how many times faster the path is travelled
    stops: tuple[tuple[float, float], ...] = ()  # from, to: the rig is at rest
    blackouts: tuple[tuple[float, float], ...] = ()  # from, to: both cameras give noise alone
    light_steps: tuple[tuple[float, float], ...] = ()  # time, factor: all light changes at once
    mover_share: float = 0.0  # of the image, covered by a board that swings in front of the rig
    people: int = 0  # who cross in front of a rig near the origin
    cheap_imu: bool = False  # with gain errors, wandering biases and vibration
    imu_euler_deg: Triple = (0, 0, 0)
    imu_offset_m: Triple = (0, 0, 0)
    imu_fault: str | None = None  # one of IMU_FAULTS
    calibration_error_px: float = 0.0  # in the focal lengths and centres
    right_pitch_deg: float = 0.0  # of the right camera against its calibration
    right_lag_s: float = 0.0  # how late the right camera stamps its events

    def __post_init__(self) -> None:
        if not 0.1 <= self.seconds <= MAX_SECONDS:
            raise SettingsError(f"the sequence is {self.seconds:g} s long; expected 0.1 to {MAX_SECONDS}")
        if self.imu_fault not in (None, *IMU_FAULTS):
            raise SettingsError(f"imu_fault is {self.imu_fault!r}; choose from {', '.join(IMU_FAULTS)}")


_handheld = partial(
    hover, centre=(0.1, 0, 1.35), reach=(0.3, 0.5, 0.15), reach_hz=0.12, turn_deg=(24, 9, 7), turn_hz=0.16, pitch_deg=16
)
_wheeled = partial(hover, centre=(0, 0, 0.7), reach=(0, 0.15, 0.005), turn_deg=(4, 0.5, 0.5), pitch_deg=0)
_looking_down = partial(hover, reach_hz=0.1, turn_deg=(15, 4, 4), turn_hz=0.1, pitch_deg=75)

WORN = Pixels(mismatch=0.2, bandwidth_hz=150, jitter_s=4e-4, noise_hz=1, blur_px=0.7, slow_below=150, stamp_us=1000)
_field = partial(Sequence, pixels=WORN, cheap_imu=True, calibration_error_px=0.2, seconds=15)

SEQUENCES = {
    "demo": Sequence(
        replace(DAVIS346, baseline_m=0.14), room, partial(circuit, radius_m=1.0, lap_s=6.5, swing_deg=40), 9, 200
    ),
    "room": Sequence(),
    "stopgo": Sequence(
        frames_per_s=400, pixels=Pixels(noise_hz=2, hot_pixels=40, flicker=0.14), stops=((-1, 2), (9, 12))
    ),
    "rough": Sequence(
        scene=partial(room, clutter=0.45),
        pixels=Pixels(off_ratio=2.5, mismatch=0.3, bandwidth_hz=60, jitter_s=1e-3, noise_hz=1),
        imu_euler_deg=(0, 180, 90),
        imu_offset_m=(0.03, -0.02, -0.04),
        calibration_error_px=0.3,
        right_lag_s=1e-3,
    ),
    "fast": Sequence(DAVIS346, room, partial(hover, reach_hz=0.2, turn_deg=(45, 14, 18), turn_hz=0.45), 8, 1000),
    "loop": Sequence(DAVIS346, room, partial(hover, spin_deg_s=18), 45),
    "desk": Sequence(VGA_HANDHELD, desk, _handheld, 12, 300),
    "street": Sequence(VGA_CAR, street, partial(drive, speed_m_s=8), 10, 500, Pixels(contrast=0.12)),
    "hd": Sequence(HD, room, hover, 5, 500),
    "street-11": Sequence(VGA_CAR, street, partial(drive, speed_m_s=11), 8, 700, Pixels(contrast=0.12)),
    "crowd": _field(path=partial(hover, reach=(0.3, 0.9, 0.2)), people=5, stops=((-1, 1.5), (8, 10))),
    "creep": _field(scene=hall, path=partial(_wheeled, forward_m_s=0.3, turn_deg=(1, 0.2, 0.2)), seconds=20),
    "corridor": _field(scene=corridor, path=partial(_wheeled, forward_m_s=1), seconds=20),
    "aloft": _field(scene=town, path=partial(_looking_down, centre=(0, 0, 24), reach=(2, 3, 1), forward_m_s=3)),
    "tiles": _field(scene=paving, path=partial(_looking_down, reach=(0.2, 0.4, 0.15), forward_m_s=0.4)),
    "night": _field(pixels=replace(WORN, bandwidth_hz=20, noise_hz=6, hot_pixels=60)),
    "blind": _field(blackouts=((4, 5.2), (9, 10.5))),
    "crawl": Sequence(speed=0.2),
    "rush": Sequence(speed=5, seconds=4),
    "blackout": Sequence(blackouts=((8, 9),)),
    "mover": Sequence(mover_share=0.2),
    "light": Sequence(light_steps=((6, 0.25), (13, 4))),
    "pitched": Sequence(right_pitch_deg=0.5),
    **{f"imu-{fault}": Sequence(imu_fault=fault) for fault in IMU_FAULTS},
    "davis240": Sequence(DAVIS240),
    "narrow": Sequence(replace(DAVIS346, baseline_m=0.06)),
    "vertical": Sequence(replace(DAVIS346, towards_right=(0, 1, 0))),
}
