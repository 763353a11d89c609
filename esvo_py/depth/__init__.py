"""The depth methods that `mapper` chooses from, behind one interface."""

from importlib import import_module
from typing import Protocol

from esvo_py.data import DepthImage, Frame, Poses
from esvo_py.errors import SettingsError
from esvo_py.rig import Rectified


class DepthMethod(Protocol):
    """Makes depth images from frames. Frames, and the poses of all but a frame's last slice, may be missing."""

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The depth at this frame, if one is due."""


def create(name: str, rectified: Rectified, still: bool) -> DepthMethod | None:
    """None stands for the moving rig's block mapper, whose depth images are drawn from the tracker's own map."""
    if name == "block" and not still:
        return None
    if name in ("rays", "dense") and still:
        raise SettingsError(f"the {name} mapper needs a moving rig; with static poses choose block or cooperative")
    module = "still" if name == "block" else name
    return getattr(import_module(f"{__name__}.{module}"), module.title())(rectified)
