"""The network that reads depth out of the volume of ray density, its samples and its loss."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from esvo_py.data import LEFT, RIGHT, Array
from esvo_py.depth.history import RAY
from esvo_py.depth.learned.neighbourhoods import FEATURES
from esvo_py.depth.rays import CELL_PX, FIRST_STEP_PX, GROWTH, RAYS_PER_PIXEL, TRAVEL_BASELINES, Volume, plane_disparity
from esvo_py.mapping.matching import widest_disparity
from esvo_py.training.camera import StereoCamera
from esvo_py.training.loop import Batch, Recipe
from esvo_py.training.painter import Painter
from esvo_py.training.scenes import Scenes
from esvo_py.training.stereo import SIZE, error_loss

BATCH, CELLS_PER_SCENE = 4096, 512
WIDTH = 128
OFFSET_PLANES = 0.2  # a unit of the network's first answer, as the corrections are small
ONE_CAMERA_SHARE = 0.15
MATCHED_PX = 2.0  # a peak this near the truth is the right one
JUMP_SHARE = 0.1  # of the disparity: next to a larger jump, a pixel may show either side


class RayNetwork(nn.Module):
    """From a cell's neighbourhood to an offset in planes, and the logarithm of the expected error in pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH))
        self.think = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(2)
        )
        self.answer = nn.Linear(WIDTH, 2)
        nn.init.zeros_(self.answer.weight)  # so it starts as the classic read-out
        nn.init.zeros_(self.answer.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self.read(features)
        for block in self.think:
            x = x + block(x)
        offset, log_error = self.answer(F.silu(x)).float().unbind(1)
        return OFFSET_PLANES * offset, log_error


def recipe(size: tuple[int, int] = SIZE, batch: int = BATCH, steps_per_block: int = 64) -> Recipe:
    """Each sample is drawn once for every eight steps of a block."""
    block = partial(generate, max(batch // 64, 1), size)
    return Recipe(
        f"rays at {size[0]}x{size[1]}, batch {batch}", RayNetwork, block, loss, batch, steps_per_block, 48, 0.5
    )


def loss(network: nn.Module, batch: Batch) -> Tensor:
    """It is that of the cell's pixel, so a cell that spans two depths learns to expect a large error."""
    offset, log_error = network(batch["features"].float())
    errors = FIRST_STEP_PX / GROWTH * torch.sinh(GROWTH * (batch["plane"] + offset))[:, None] - batch["truths"]
    error = errors.abs().amin(1)
    return (torch.log1p(error / 0.1) + 0.5 * error_loss(error, log_error)).mean()


def generate(n: int, size: tuple[int, int], device: torch.device) -> Batch:
    """The scenes are rendered on the device, and swept on the processor by the mapper's own code."""
    scenes = Scenes(Painter(n, size, device), widest_disparity(size[0]), 0.0, TRAVEL_BASELINES)
    draw, camera, cameras = scenes.draw, StereoCamera(scenes), []
    pose_error = torch.stack([draw.normal(), draw.normal()]).flatten(1) * draw.scale(0.02, 1).flatten()
    for side in (LEFT, RIGHT):
        events = camera.record(side, 0)[0]
        rays = scenes.rays(events.scene, events.u, events.v, events.t)
        rays[:2] += pose_error[:, events.scene] * events.t
        rays[2] += side
        newest_first = (4 * events.scene - events.t.double()).argsort()
        table = torch.cat([rays, events.polarity[None]]).T[newest_first].cpu().numpy()
        cameras.append(np.split(table, torch.bincount(events.scene, minlength=n).cumsum(0).tolist()[:-1]))
    truths, seeds = scenes.truth()[0].cpu().numpy(), torch.randint(2**31, (n,)).tolist()
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        found = [samples for samples in threads.map(_samples, *cameras, truths, seeds) if len(samples[0])]
    columns = [torch.from_numpy(np.concatenate(column)).to(device) for column in zip(*found)]
    chosen = torch.arange(n * CELLS_PER_SCENE, device=device) % len(columns[0])
    return {name: column[chosen] for name, column in zip(("features", "plane", "truths"), columns)}


def _samples(left: Array, right: Array, truth: Array, seed: int) -> tuple[Array, Array, Array]:
    """For some of the pixels that get a depth: their cell's neighbourhood and plane, and five right disparities."""
    rng = np.random.default_rng(seed)
    right = right[:0] if rng.random() < ONE_CAMERA_SHARE else right
    share = min(RAYS_PER_PIXEL * truth.size / max(len(left) + len(right), 1), 1)
    left, right = (np.ascontiguousarray(rays[: int(share * len(rays))]).view(RAY)[:, 0] for rays in (left, right))
    volume = Volume(left, right, (truth.shape[1], truth.shape[0]))
    pixels = rng.permutation(volume.pixels)[:CELLS_PER_SCENE]
    (v, u), cells, padded = pixels.T + 1, pixels // CELL_PX, np.pad(truth, 1, "edge")
    near = np.column_stack([padded[v + j, u + i] for j, i in ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))])
    near = np.where(np.abs(near - near[:, :1]) > JUMP_SHARE * near[:, :1], near, near[:, :1])
    planes = volume.peaks(cells)
    errors = plane_disparity(planes) - near[:, 0]
    # The cameras' unequal delays shift the whole scene. No neighbourhood shows that, so it would be learnt by heart.
    shift = np.median(errors[matched]) if (matched := np.abs(errors) < MATCHED_PX).any() else 0
    return volume.neighbourhoods(cells).astype(np.float16), planes, (near + shift).astype(np.float32)
