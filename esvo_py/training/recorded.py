"""What a recording teaches without labels: the product's own dense depth, and the sparse map that tracking refines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from esvo_py.calibration.alignment import realigned
from esvo_py.data import Array, Chunk, Frame
from esvo_py.depth.block import map_image
from esvo_py.depth.learned.stacks import Stacker
from esvo_py.depth.learned.stereo import Learned
from esvo_py.pipeline import Pipeline


@dataclass(frozen=True)
class Moment:
    """A frame with its depth images, in metres and NaN where unknown. None stands for one that there is not."""

    frame: Frame
    sparse: Array | None = None  # the landmarks, whose depth bundle adjustment has made far better than one pair's
    dense: Array | None = None


def moments(chunks: Iterable[Chunk], pipeline: Pipeline, stereo: Learned | None) -> Iterator[Moment]:
    """One for each frame. After one with `dense`, `stereo.inputs` is what it was made from."""
    for chunk in chunks:
        pipeline.surfaces.grey.add(chunk.grey)
        for step in pipeline.process(chunk):
            if (view := step.view) and (view.poses or (stereo and not stereo.needs_poses)):
                dense = stereo.step(realigned(view.frame, view.right_shift_px), view.poses) if stereo else None
                yield Moment(view.frame, map_image(view, pipeline.rig.rectified).depth, dense.depth if dense else None)
            elif step.frame:
                yield Moment(step.frame)


def as_stacked(image: Array, stacker: Stacker) -> Array:
    """An image at the size of the stacks, with NaN in their padding. Known pixels are averaged, so lone ones stay."""
    known = np.isfinite(image)
    parts = np.where(known, image, 0), known
    total, count = (cv2.resize(part.astype(np.float32), stacker.size, interpolation=cv2.INTER_AREA) for part in parts)
    stacked = np.full(stacker.shape, np.nan, np.float32)
    np.divide(total, count, out=stacked[: len(total), : total.shape[1]], where=count > 0)
    return stacked
