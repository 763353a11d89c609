"""The trainings that `esvo train` offers: each one's recipe, its usual length, and how it is exported."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from esvo_py.data import Array, Chunk
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.mono import field_of_view
from esvo_py.depth.learned.neighbourhoods import FEATURES
from esvo_py.depth.learned.stacks import CHANNELS, LENGTHS
from esvo_py.depth.learned.stereo import Learned
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.training import adaptation, mono, rays, stereo, stereo_small
from esvo_py.training.export import export
from esvo_py.training.loop import Recipe
from esvo_py.training.recorded import moments
from esvo_py.training.teacher import TeacherFolder

STEREO_STEPS, RAYS_STEPS, ADAPTATION_STEPS, MONO_STEPS = 6000, 4000, 300, 1500
SMALL_STEREO_STEPS, SMALL_RAYS_STEPS = 3200, 1200
SETTINGS = Settings(close_loops=False)  # depth needs no loops


@dataclass(frozen=True)
class Job:
    """`export` writes the trained network to a file."""

    recipe: Recipe
    steps: int
    export: Callable[[nn.Module, Path], None]


def generated(mapper: str, small: bool) -> Job:
    """On generated scenes. The `small` trainings suit a processor, and the others need a GPU."""
    if mapper == "rays":
        write = partial(export, {"features": torch.zeros(2, FEATURES)}, ("offset", "log_error"), {"mapper": "rays"})
        recipe = rays.recipe((256, 96), 512, 40) if small else rays.recipe()
        return Job(recipe, SMALL_RAYS_STEPS if small else RAYS_STEPS, write)
    if small:
        return Job(stereo_small.recipe(), SMALL_STEREO_STEPS, export_stereo)
    return Job(stereo.recipe(), STEREO_STEPS, export_stereo)


def adapted(chunks: Iterable[Chunk], rig: Rig, site: str, start: Path | None, still: bool) -> Job:
    """The stereo network, from the model `start` on."""
    model = Model("learned", start)
    method, pipeline = Learned(rig.rectified, model, still), Pipeline(rig, SETTINGS, "static" if still else None)
    samples = adaptation.collect(moments(chunks, pipeline, method), method, rig.rectified)
    recipe = adaptation.recipe(samples, model, _name(site, [sample["stacks"] for sample in samples]))
    return Job(recipe, ADAPTATION_STEPS, export_stereo)


def distilled(chunks: Iterable[Chunk], rig: Rig, site: str, stereo_model: Path | None, teacher: Path | None) -> Job:
    """The mono network, taught by a folder of images or else by the stereo network."""
    folder = TeacherFolder(teacher, rig) if teacher else None
    method = None if folder else Learned(rig.rectified, Model("learned", stereo_model), still=False)
    samples = mono.collect(moments(chunks, Pipeline(rig, SETTINGS), method), rig.rectified, folder)
    about = {"mapper": "mono", "site": site, "field_of_view": " ".join(map(str, field_of_view(rig.rectified)))}
    write = partial(export, mono.example(samples), ("log_depth", "next_state"), about)
    return Job(mono.recipe(samples, _name(site, samples["stacks"].numpy())), MONO_STEPS, write)


def export_stereo(network: nn.Module, path: Path) -> None:
    """Grey frames are an input even for a rig that has none."""
    example = {"stacks": torch.zeros(2, len(LENGTHS) * CHANNELS, 64, 96), "grey": torch.zeros(2, 1, 64, 96)}
    export(example, ("disparity", "log_error"), {"mapper": "learned"}, network, path)


def _name(site: str, inputs: Iterable[Array]) -> str:
    """A checkpoint must not be resumed on another part of the recording."""
    return f"{site}, input {sum(zlib.crc32(images.tobytes()) for images in inputs):x}"
