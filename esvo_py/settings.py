"""The one typed configuration. Everything else is derived from the calibration or the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from esvo_py.errors import SettingsError

MAPPERS = ("block", "rays", "dense", "cooperative", "learned", "mono")
LIVE_POSES = "odometry", "tf"  # the values of `poses` that name a robot's topics


def setting(default: Any, description: str, **limits: Any) -> Any:
    """A field with its description and either `range` (lowest, highest) or `choices`."""
    return field(default=default, metadata={"description": description, **limits})


@dataclass(frozen=True)
class Settings:
    """What a user may change. The defaults suit every rig."""

    mapper: str = setting("block", "The method that makes the depth images.", choices=MAPPERS)
    model: str = setting("", "A file from `esvo train`, for the mapper learned, rays or mono. Empty: the shipped one.")
    use_frames: bool = setting(True, "Let the learned mapper use the cameras' grey frames, if there are any.")
    use_imu: bool = setting(True, "Use the IMU when there is one and the calibration gives its mounting.")
    close_loops: bool = setting(True, "Recognise places that this run has seen before, and remove the drift since.")
    occupancy: bool = setting(False, "Build an occupancy map: a floor plan, a laser scan and a dense cloud.")
    events_per_slice: int = setting(
        4500, "Most events kept per camera per 10 ms; fewer on a small sensor.", range=(500, 20_000)
    )
    edge_points: int = setting(5000, "Most map points in view at once.", range=(500, 20_000))
    map_points: int = setting(500_000, "Most points in the global cloud.", range=(1000, 10_000_000))

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, about = getattr(self, spec.name), spec.metadata
            if type(value) is not type(spec.default):
                raise SettingsError(f"{spec.name} is {value!r}; expected a value like {spec.default!r}")
            if "choices" in about and value not in about["choices"]:
                raise SettingsError(f"{spec.name} is {value!r}; choose from {', '.join(about['choices'])}")
            if "range" in about and not about["range"][0] <= value <= about["range"][1]:
                raise SettingsError(f"{spec.name} is {value}; expected {about['range'][0]} to {about['range'][1]}")

    @property
    def wants_grey(self) -> bool:
        """Whether grey frames are worth reading."""
        return self.mapper == "learned" and self.use_frames

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Settings":
        """Settings from names and values; an unknown name is refused, with the nearest known one."""
        names = [spec.name for spec in fields(cls)]
        for name in given:
            if name not in names:
                nearest = get_close_matches(str(name), names, n=1, cutoff=0)[0]
                raise SettingsError(f"there is no setting {name!r}; the nearest is {nearest!r}")
        return cls(**given)
