"""Depth images, by the methods that `mapper` chooses from, and the occupancy map that is built from them."""

from importlib import import_module
from pathlib import Path
from typing import Protocol

from esvo_py.data import DepthImage, Frame, Poses
from esvo_py.depth.learned.model import Model
from esvo_py.errors import SettingsError
from esvo_py.rig import Rectified
from esvo_py.settings import Settings

WITH_MODELS = {"rays": "rays", "learned": "learned.stereo", "mono": "learned.mono"}  # and their modules


class DepthMethod(Protocol):
    """Makes depth images from frames. Frames, and the poses of all but a frame's last slice, may be missing."""

    needs_poses: bool  # if not, it is given every frame, and is trusted to show what moves

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The depth at this frame, if one is due."""


def create(settings: Settings, rectified: Rectified, still: bool) -> DepthMethod | None:
    """None stands for the block mapper, whose depth images are drawn from the tracker's own map when asked for."""
    name, path = settings.mapper, Path(settings.model).expanduser() if settings.model else None
    if path and name not in WITH_MODELS:
        raise SettingsError(f"the {name} mapper takes no model; choose {', '.join(WITH_MODELS)}, or drop the model")
    if name == "block":
        return None
    if name == "mono" and not path:
        raise SettingsError(
            "the mono mapper needs a model of this site; make it with `esvo train mono`, and give --model"
        )
    kind = getattr(import_module(f"{__name__}.{WITH_MODELS.get(name, name)}"), name.title())
    method: DepthMethod = kind(rectified, Model(name, path), still) if name in WITH_MODELS else kind(rectified)
    if still and method.needs_poses:
        raise SettingsError(
            f"the {name} mapper needs a moving rig; with static poses choose block, cooperative or learned"
        )
    return method
