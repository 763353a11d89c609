"""What the stereo network is taught, and by which losses."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from esvo_py.depth.learned.stacks import LEVEL_PX, LEVELS
from esvo_py.training.loop import Batch, Recipe
from esvo_py.training.stereo_network import CELL_PX, Estimate, StereoNetwork
from esvo_py.training.stereo_samples import generate

SIZE, BATCH = (384, 224), 16
REUSE, BLOCKS = 20, 24  # each scene is drawn about this often; the blocks take 14 GB
TAUGHT_SHARE = 4  # one sample in so many also goes through the teacher
FINE_PX = 0.25  # errors below this count in proportion, and larger ones ever less
GROSS_PX = 8.0  # the expected error takes a larger one as this


def recipe(size: tuple[int, int] = SIZE, batch: int = BATCH, concentrate: bool = True, teacher: bool = True) -> Recipe:
    """The flags are for measuring what each idea gains."""
    name = f"stereo at {size[0]}x{size[1]}, batch {batch}, concentration {concentrate}, teacher {teacher}"
    network, block = partial(StereoNetwork, concentrate), partial(generate, 4 * batch, size)
    return Recipe(name, network, block, partial(loss, teacher=teacher), batch, 4 * REUSE, BLOCKS)


def loss(network: nn.Module, batch: Batch, teacher: bool) -> Tensor:
    """The teacher is the same network, shown the future's events too. The student imitates its cost volume."""
    students = len(batch["stacks"])
    taught = -(-students // TAUGHT_SHARE) if teacher else 0
    stacks = torch.cat([batch["stacks"], batch["future"][:taught]]) if teacher else batch["stacks"]
    grey, truth, weight = (torch.cat([batch[name], batch[name][:taught]]) for name in ("grey", "disparity", "weight"))
    found = estimate(network, stacks, grey)
    total = (
        disparity_loss(found, truth, weight.float()) + 0.2 * error_loss(found.disparity - truth, found.log_error).mean()
    )
    if taught:
        student, future = found.logits[:taught].log_softmax(1), found.logits[students:].detach().log_softmax(1)
        total = total + 0.1 * F.kl_div(student, future, reduction="none", log_target=True).sum(1).mean()
    return total


def estimate(network: nn.Module, stacks: Tensor, grey: Tensor) -> Estimate:
    """Runs the network on samples (n, 2 cameras, ...)."""
    stacks, grey = (images.transpose(0, 1).flatten(0, 1) for images in (stacks, grey))
    if stacks.is_cuda:
        return network(stacks.to(torch.bfloat16, memory_format=torch.channels_last), grey.float())
    return network(stacks.float(), grey.float())


def disparity_loss(found: Estimate, truth: Tensor, weight: Tensor) -> Tensor:
    """A robust loss of the result, and the cross-entropy of the cost volume with the two levels around the truth."""
    error = (found.disparity - truth).abs()
    fine = (weight * (torch.log1p(error / FINE_PX) + 0.04 * error)).mean()
    level, weight = (F.pixel_unshuffle(image, CELL_PX) for image in (truth / LEVEL_PX, weight))
    below, likelihood = level.floor().clamp(0, LEVELS - 2), found.logits.log_softmax(1)
    between = torch.lerp(likelihood.gather(1, below.long()), likelihood.gather(1, below.long() + 1), level - below)
    return fine - 0.5 * (weight * between).mean()


def error_loss(error: Tensor, log_error: Tensor) -> Tensor:
    """The negative log-likelihood of a Laplace distribution, whose scale is the expected absolute error."""
    return (error.detach().abs().clamp(max=GROSS_PX) + 0.01) * (-log_error.clamp(min=-5)).exp() + log_error
