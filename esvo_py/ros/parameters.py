"""The nodes' parameters: the settings of the algorithm, and what only a ROS graph needs."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, cast

import yaml

from esvo_py.errors import SettingsError
from esvo_py.io.documents import read_document
from esvo_py.io.results import PLACES
from esvo_py.settings import Settings, setting

INPUTS = "recording", "right", "calibration", "poses", "model"  # the parameters that may name something to read
MAX_SECTIONS = 1000  # of a parameter file, whose aliases could otherwise multiply them


@dataclass(frozen=True)
class Parameters(Settings):
    """Every node accepts all of them, so that one file serves the whole graph."""

    calibration: str = setting("", "Calibration file or folder. Empty: read the camera_info topics.")
    map: str = setting("", "Output folder of an earlier run: find the camera in its map, and extend a copy.")
    output: str = setting("", "Folder for the trajectory, the map and the summary. Empty: write nothing.")
    save_depth: bool = setting(False, "Write depth.h5 into the output folder.")
    poses: str = setting("", "Map along 'odometry', 'tf', 'static' or a TUM file. Empty: along the tracker's poses.")

    map_frame: str = setting("map", "The world, as corrected by the mapper and by loops.")
    odom_frame: str = setting("odom", "The frame in which the pose never jumps.")
    base_frame: str = setting("base_link", "The robot's body.")
    camera_frame: str = setting("", "The left optical frame, to be found in /tf_static. Empty: use `mounting`.")
    mounting: tuple[float, ...] = setting((0.0,) * 6, "Left camera in base_frame: x, y, z (m), roll, pitch, yaw (rad).")
    publish_tf: bool = setting(True, "Publish odom_frame to base_frame, and map_frame to odom_frame.")
    publish_map_tf: bool = setting(True, "False leaves map_frame to odom_frame to another node.")
    one_process: bool = setting(False, "Start the nodes in one process, which takes less memory.")

    recording: str = setting("", "What the player plays.")
    right: str = setting("", "The right camera's file, where each camera has its own.")
    start: float = setting(0.0, "Seconds of the recording to skip.", range=(0.0, 1e9))
    duration: float = setting(0.0, "Seconds to play; 0 plays to the end.", range=(0.0, 1e9))
    rate: float = setting(1.0, "Playing speed, as a multiple of real time.", range=(0.01, 100.0))
    crowd: int = setting(1, "Send each event this many times, to try an overload.", range=(1, 10))
    loop: bool = setting(False, "Play the recording again and again.")
    lockstep: bool = setting(False, "Play no faster than the nodes work, and shed nothing: the result of `esvo run`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.mounting) != 6 or not all(type(v) in (int, float) and math.isfinite(v) for v in self.mounting):
            raise SettingsError(f"mounting is {list(self.mounting)}; expected six numbers: x, y, z, roll, pitch, yaw")
        frames = [self.map_frame, self.odom_frame, self.base_frame]
        if not all(frames) or len(set(frames)) < 3:
            raise SettingsError(f"map_frame, odom_frame and base_frame are {frames}; expected three different names")
        if self.map and self.poses:
            raise SettingsError("both map and poses are given, but given poses have a world of their own; drop one")
        if self.lockstep and not self.recording:
            raise SettingsError("lockstep needs a recording, since live cameras cannot be made to wait")

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Parameters":
        """From values as YAML has them, where a whole number may stand for a float."""
        kinds: dict[str, Any] = {spec.name: type(spec.default) for spec in fields(cls)}
        values = dict(given)
        for name, value in given.items():
            if (kinds.get(name), type(value)) in ((float, int), (tuple, list)):
                values[name] = kinds[name](value)
            elif (kinds.get(name), type(value)) == (int, float) and value.is_integer():  # 1e6
                values[name] = int(value)
        return cast(Parameters, super().from_mapping(values))

    def to_mapping(self) -> dict[str, Any]:
        """As ROS takes them: an array has one type."""
        return asdict(self) | {"mounting": list(map(float, self.mounting))}

    def path(self, name: str) -> Path | None:
        """The file or folder that a parameter names; None if it is empty."""
        return Path(text).expanduser() if (text := getattr(self, name)) else None

    @property
    def input_paths(self) -> list[Path]:
        """All that the run may read."""
        saved_map = [folder, folder / PLACES] if (folder := self.path("map")) else []
        return [path for name in INPUTS if (path := self.path(name))] + saved_map

    @property
    def node_names(self) -> list[str]:
        """The nodes that these parameters call for, but the player, in the order in which data flows."""
        return ["time_surface", "mapping"] if self.poses else ["time_surface", "tracking", "mapping", "slam"]

    @property
    def settings(self) -> Settings:
        """The part that the stages take."""
        return Settings(**{spec.name: getattr(self, spec.name) for spec in fields(Settings)})

    @property
    def needs_one_camera(self) -> bool:
        """Without the tracker, rays along given poses and the mono network need no second camera."""
        return bool(self.poses) and (self.mapper == "mono" or (self.mapper == "rays" and self.poses != "static"))


def parse_value(name: str, text: str) -> Any:
    """A parameter's value from the command line. One that holds text stays text, even if it looks like a number."""
    if isinstance(getattr(Parameters, name, ""), str):
        return text
    try:
        value = yaml.load(text, yaml.BaseLoader)  # all as text, since YAML 1.1 has no 1e6, and reads 010 as 8
    except (yaml.YAMLError, RecursionError):
        return text
    return [_scalar(item) for item in _flat(name, value)] if isinstance(value, list) else _scalar(_flat(name, value))


def _scalar(text: Any) -> Any:
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            return kind(text)
    return {"true": True, "false": False}.get(str(text).lower(), text)


def _flat(name: str, value: Any) -> Any:
    """Refuses nested values, which no parameter has, and which aliases can make enormous."""
    if any(isinstance(item, list | dict | tuple) for item in (value if isinstance(value, list) else [value])):
        raise SettingsError(f"{name} is nested; expected one value, or a list of numbers")
    return value


def read_parameters(path: Path) -> dict[str, Any]:
    """The names and values in a ROS parameter file or a flat one. All nodes share them, whatever the section."""
    found: dict[str, Any] = {}
    sections = [read_document(path, SettingsError)]
    for section in sections:  # the list grows as sections are found
        for name, value in section.items():
            if isinstance(value, dict):
                sections.append(value)
            elif found.setdefault(name, _flat(name, value)) != value:
                raise SettingsError(f"{name} is both {found[name]!r} and {value!r} in {path}; give it once")
        if len(sections) > MAX_SECTIONS:
            raise SettingsError(f"{path} has over {MAX_SECTIONS} sections; remove its nested aliases")
    return found
