"""Distils a teacher's depth of one site into a recurrent network for one camera."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from esvo_py.depth.learned.mono import STATE_CHANNELS, STATE_PX, MonoInput
from esvo_py.depth.learned.stacks import CHANNELS, LENGTHS
from esvo_py.errors import RecordingError
from esvo_py.rig import Rectified
from esvo_py.training.layers import Residual, UNet, convolution, doubled
from esvo_py.training.loop import Batch, Recipe
from esvo_py.training.recorded import Moment, as_stacked
from esvo_py.training.teacher import TeacherFolder, to_metres

MOST_IMAGES = 3000  # five minutes, which take about 1.3 GB
CLIP, BATCH, STEPS_PER_BLOCK = 4, 4, 10  # images in a row through which the memory is trained; clips in a step
RELATIVE_WEIGHT = 0.3
CARRIED_SHARE = 0.5  # of the clips, which start with another clip's memory, so that the network learns to let go of it


class MonoNetwork(nn.Module):
    """An encoder, a gated memory and a decoder, with a head for metric depth and one for relative depth."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(convolution(len(LENGTHS) * CHANNELS, 16, stride=2), convolution(16, 24, stride=2))
        self.coarse = nn.Sequential(convolution(24 + 1, 32, stride=2), UNet((32, 48, 64), (1, 2)))
        self.gates = nn.Conv2d(32 + STATE_CHANNELS, 2 * STATE_CHANNELS, 3, padding=1)
        self.narrow, self.decode = convolution(32 + STATE_CHANNELS, 24, 1), Residual(24)
        self.heads = nn.Conv2d(24, 2, 3, padding=1)

    def forward(self, stacks: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logarithm of depth, the next state, and relative depth. `stacks` may hold several steps, one by one."""
        fine = self.fine(stacks)
        rows = torch.ones_like(fine[:, :1]).cumsum(2) / 12 - 1  # how far down a pixel lies says much about a floor
        coarse, states = self.coarse(torch.cat([fine, rows], 1)), []
        for seen in coarse.split(len(state)) if self.training else [coarse]:
            keep, new = self.gates(torch.cat([seen, state], 1)).float().chunk(2, 1)
            state = state + keep.sigmoid() * (new.tanh() - state)
            states.append(state)
        decoded = self.decode(fine + doubled(self.narrow(torch.cat([coarse, torch.cat(states)], 1))))
        metric, relative = F.interpolate(self.heads(decoded).float(), scale_factor=4.0, mode="bilinear").chunk(2, 1)
        return metric, state, relative


def collect(moments: Iterable[Moment], rectified: Rectified, folder: TeacherFolder | None) -> Batch:
    """The network's inputs in a row, each with the teacher's depth and the trust in it, which is 0 if it has none."""
    source, stacks, labels = MonoInput(rectified), [], []
    nothing, earlier = np.zeros((2, *source.stacker.shape), np.float16), None
    for moment in moments:
        teacher = folder.at(moment.frame.t_us) if folder else None if moment.dense is None else 1 / moment.dense
        label = None
        if teacher is not None and moment.sparse is not None:
            label = to_metres(as_stacked(teacher, source.stacker), as_stacked(moment.sparse, source.stacker))
        if (images := source.step(moment.frame)) is not None:
            stacks.append(images[0].astype(np.float16))
            labels.append(
                np.array(label or earlier or nothing, np.float16)
            )  # the teacher's turn may be a frame earlier
        earlier = label
        if len(stacks) == MOST_IMAGES:
            break
    if (taught := sum(label[1].any() for label in labels)) < CLIP:
        needs = "the rig must move and be tracked" + (", and the teacher's times be the events'" if folder else "")
        raise RecordingError(f"only {taught} moments of the recording have depth to learn from; {needs}")
    return {"stacks": torch.from_numpy(np.stack(stacks)), "labels": torch.from_numpy(np.stack(labels))}


def recipe(samples: Batch, name: str) -> Recipe:
    """`name` tells recordings apart."""
    return Recipe(f"mono on {name}", MonoNetwork, partial(_clips, samples), loss, BATCH, STEPS_PER_BLOCK, 1)


def example(samples: Batch) -> Batch:
    """Inputs of the right shape, for the export."""
    stacks = samples["stacks"][:1].float()
    return {"stacks": stacks, "state": _empty_state(stacks)}


def loss(network: nn.Module, batch: Batch) -> Tensor:
    """Metric depth is taught as far as it is trusted. Relative depth needs no trust, as it has no scale to be wrong."""
    stacks, labels = (batch[name].transpose(0, 1).flatten(0, 1).float() for name in ("stacks", "labels"))
    (log_depth, trust), clips = labels.chunk(2, 1), len(batch["stacks"])
    with torch.no_grad():
        state = network(stacks[-clips:].roll(1, 0), _empty_state(stacks[:clips]))[1]
    metric, _, relative = network(stacks, state * (torch.rand_like(state[:, :1, :1, :1]) < CARRIED_SHARE))
    known = (trust > 0).float()
    apart = relative - log_depth
    apart = apart - (apart * known).sum((2, 3), keepdim=True) / (known.sum((2, 3), keepdim=True) + 1)
    return (trust * (metric - log_depth).abs() + RELATIVE_WEIGHT * known * apart.abs()).sum() / (trust.sum() + 1)


def _empty_state(stacks: Tensor) -> Tensor:
    return stacks.new_zeros(len(stacks), STATE_CHANNELS, stacks.shape[2] // STATE_PX, stacks.shape[3] // STATE_PX)


def _clips(samples: Batch, device: torch.device) -> Batch:
    """Random clips, half of them mirrored, as if other pixels had seen them from a little aside."""
    n = 2 * BATCH * STEPS_PER_BLOCK
    images = torch.randint(len(samples["stacks"]) - CLIP + 1, (n, 1)) + torch.arange(CLIP)
    clips = {name: values[images].to(device) for name, values in samples.items()}
    for k in range(n):
        shift = int(torch.randint(-6, 7, ()))
        for values in clips.values():
            values[k] = F.pad(values[k].flip(-1) if k % 2 else values[k], (shift, -shift))
    clips["stacks"] *= (0.25 * torch.randn(n, 1, 1, 1, 1, device=device)).exp().half()
    clips["stacks"][:, :, ::CHANNELS] *= torch.randn(n, 1, 1, 1, 1, device=device).sign().half()
    return clips
