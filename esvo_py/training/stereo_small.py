"""The stereo network's training without a GPU: small scenes, each varied and used many times, and no teacher."""

from functools import partial

import torch
from torch import Tensor, nn

from esvo_py.depth.learned.stacks import CHANNELS
from esvo_py.training import stereo
from esvo_py.training.loop import Batch, Recipe
from esvo_py.training.stereo_network import StereoNetwork
from esvo_py.training.stereo_samples import generate

SIZE, SPARE_PX = (192, 96), 32  # of the scenes; and the columns that each view's cut-out leaves unused
SCENES, BATCH, STEPS_PER_BLOCK, BLOCKS, RATE = 8, 4, 40, 200, 0.7  # so a block takes a fifth of the time


def recipe() -> Recipe:
    """Minutes on one core give a usable model, and hours a better one."""
    block = partial(generate, SCENES, SIZE, future_steps=0)
    return Recipe("small stereo", StereoNetwork, block, loss, BATCH, STEPS_PER_BLOCK, BLOCKS, RATE)


def loss(network: nn.Module, batch: Batch) -> Tensor:
    """That of the full training, on a varied batch."""
    return stereo.loss(network, varied(batch), teacher=False)


def varied(batch: Batch) -> Batch:
    """Cuts the two views out at different columns, which changes every disparity; may turn and negate the images."""
    left, right = (slice(k, k + SIZE[0] - SPARE_PX) for k in torch.randint(SPARE_PX + 1, (2,)).tolist())
    cut = {n: torch.stack([batch[n][:, 0, ..., left], batch[n][:, 1, ..., right]], 1) for n in ("stacks", "grey")}
    disparity = batch["disparity"][..., left] + right.start - left.start
    cut |= {"disparity": disparity.relu(), "weight": batch["weight"][..., left] * (disparity > 0)}
    if torch.rand(()) < 0.5:  # upside down
        cut = {name: images.flip(-2) for name, images in cut.items()}
        cut["stacks"][:, :, 1::CHANNELS] *= -1
    if torch.rand(()) < 0.5:  # the negative, in which no grey may become the 0 that stands for no frame
        for gradient in range(2):
            cut["stacks"][:, :, gradient::CHANNELS] *= -1
        cut["grey"] = (256 / 255 - cut["grey"]) * (cut["grey"] > 0)
    return cut
