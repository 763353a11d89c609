"""Adapts the stereo network to a recording without labels.

The labels know more than the network does at one moment: its own depth once fused over time, with the grey frames if
there are any, and the landmarks. It then has to find them again from one input, often without frames.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from esvo_py.data import Array
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.stereo import Learned
from esvo_py.errors import RecordingError
from esvo_py.rig import Rectified
from esvo_py.training import stereo
from esvo_py.training.export import load_weights
from esvo_py.training.loop import Batch, Recipe
from esvo_py.training.recorded import Moment, as_stacked
from esvo_py.training.stereo_network import StereoNetwork

MOST_SAMPLES = 240  # about 1.2 GB; a longer recording is sampled more thinly
BATCH, STEPS_PER_BLOCK, RATE = 2, 10, 0.03
LANDMARK_WEIGHT = 30.0  # in pixels of its own depth: landmarks are few, and the only news
LEAST_KNOWN = 0.02  # of a sample's pixels


def collect(moments: Iterable[Moment], method: Learned, rectified: Rectified) -> list[dict[str, Array]]:
    """Cut-outs of the network's inputs, evenly spread over the recording, with their labels."""
    samples: list[dict[str, Array]] = []
    rng, stride = np.random.default_rng(0), 1
    for count, moment in enumerate(moment for moment in moments if moment.dense is not None):
        if count % stride or moment.dense is None or moment.sparse is None or method.inputs is None:
            continue
        stacker, stacks, grey = method.inputs
        scale = rectified.focal_times_baseline * stacker.scale
        own, landmarks = (as_stacked(scale / depth, stacker)[None] for depth in (moment.dense, moment.sparse))
        mapped = np.isfinite(landmarks) & method.needs_poses
        disparity, weight = np.where(mapped, landmarks, own), np.where(mapped, LANDMARK_WEIGHT, np.isfinite(own))
        size = np.minimum(stereo.SIZE[::-1], samples[0]["weight"].shape[1:] if samples else stacker.shape)
        if (size > stacker.shape).any() or (weight > 0).mean() < LEAST_KNOWN:
            continue
        top, left = (rng.integers(whole - part + 1) for whole, part in zip(stacker.shape, size.tolist()))
        images: list[Array] = [stacks, grey, np.nan_to_num(disparity), weight]
        cut = (image[..., top : top + size[0], left : left + size[1]] for image in images)
        kinds = {"stacks": np.float16, "grey": np.float16, "disparity": np.float32, "weight": np.float16}
        samples.append({name: image.astype(kind) for (name, kind), image in zip(kinds.items(), cut)})
        if len(samples) == MOST_SAMPLES:
            samples, stride = samples[::2], 2 * stride
    if len(samples) < BATCH:
        raise RecordingError("the recording has no depth to learn from; move the rig, or give --poses static")
    return samples


def recipe(samples: list[dict[str, Array]], model: Model, name: str) -> Recipe:
    """Goes on from `model`, in small steps."""
    network, block = partial(_network, model), partial(_block, samples)
    return Recipe(f"{model.path.name} adapted to {name}", network, block, loss, BATCH, STEPS_PER_BLOCK, 1, RATE)


def loss(network: nn.Module, batch: Batch) -> Tensor:
    """Agreeing with itself must not make the network sure of itself, so it keeps the errors that it expected."""
    found = stereo.estimate(network, batch["stacks"], batch["grey"])
    with torch.no_grad():
        before = stereo.estimate(network.get_submodule("original"), batch["stacks"], batch["grey"])
    kept = (found.log_error - before.log_error).abs().mean()
    return stereo.disparity_loss(found, batch["disparity"], batch["weight"].float()) + 0.5 * kept


def _network(model: Model) -> nn.Module:
    """The normalisation stays as it is: two images of one place would spoil its statistics."""
    network, original = StereoNetwork(), StereoNetwork().requires_grad_(False)
    for copy in (network, original):
        load_weights(copy, model)
    network.add_module("original", original)
    return network.eval()


def _block(samples: list[dict[str, Array]], device: torch.device) -> Batch:
    chosen = [samples[k] for k in torch.randint(len(samples), (BATCH * STEPS_PER_BLOCK,))]
    block = {name: torch.from_numpy(np.stack([sample[name] for sample in chosen])).to(device) for name in chosen[0]}
    block["grey"][::2] = 0
    return block
