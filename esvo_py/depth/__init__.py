"""Depth images, by the methods that `mapper` chooses from, and the occupancy map that is built from them."""

from importlib import import_module
from typing import Protocol

from esvo_py.data import DepthImage, Frame, Poses
from esvo_py.errors import SettingsError
from esvo_py.rig import Rectified


class DepthMethod(Protocol):
    """Makes depth images from frames. Frames, and the poses of all but a frame's last slice, may be missing."""

    needs_poses: bool  # if not, it is given every frame, and is trusted to show what moves

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The depth at this frame, if one is due."""


def create(name: str, rectified: Rectified, still: bool) -> DepthMethod | None:
    """None stands for the block mapper, whose depth images are drawn from the tracker's own map when asked for."""
    if name == "block":
        return None
    method: DepthMethod = getattr(import_module(f"{__name__}.{name}"), name.title())(rectified)
    if still and method.needs_poses:
        raise SettingsError(f"the {name} mapper needs a moving rig; with static poses choose block or cooperative")
    return method
