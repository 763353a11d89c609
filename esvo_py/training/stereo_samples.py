"""Training samples for the stereo network: the stacks of `depth.learned.stacks`, for batches of generated scenes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from esvo_py.data import LEFT, RIGHT
from esvo_py.depth.learned.stacks import CHANNELS, LENGTHS, LEVEL_PX, LEVELS, LOOKUPS, SINGLE_EVENT, TRAVEL_BASELINES
from esvo_py.training.camera import STEPS, Events, StereoCamera
from esvo_py.training.painter import Painter, sampled
from esvo_py.training.scenes import Scenes

STILL_SHARE, FRAMES_SHARE = 0.14, 0.25  # of the scenes
FUTURE_STEPS = 7  # that the teacher sees
OUTLINE_PX = 2  # from a still rig, events this near a moving thing are that thing's
UNSEEN_WEIGHT = 0.02  # of pixels of which a still rig without frames can know nothing


def generate(
    n: int, size: tuple[int, int], device: torch.device, future_steps: int = FUTURE_STEPS
) -> dict[str, Tensor]:
    """`stacks`, `future` and `grey` are (n, 2 cameras, channels, h, w); `disparity` and `weight` are (n, 1, h, w)."""
    widest = min(LEVEL_PX * (LEVELS - 2), size[0] / 2)
    scenes = Scenes(Painter(n, size, device), widest, STILL_SHARE, TRAVEL_BASELINES)
    draw, camera = scenes.draw, StereoCamera(scenes)
    (left, left_grey), (right, right_grey) = (camera.record(side, future_steps) for side in (LEFT, RIGHT))
    disparity, moving = scenes.truth()
    guess = _last_depth_image(scenes, disparity)
    oldest = torch.where(draw.chance(0.85), 1.0, draw.scale(0.15, 1)).flatten()  # as soon after a start
    left, right = (events.where(events.t > -oldest[events.scene]) for events in (left, right))
    stack_of_step = _stack_of_step(scenes, left, right)
    pose_error = (
        torch.stack([draw.normal(), draw.normal()]).flatten(1) * (draw.scale(0.03, 1.5) * ~scenes.still).flatten()
    )
    sums = torch.stack(
        [_sums(scenes, e, side, guess, stack_of_step, pose_error) for side, e in enumerate((left, right))], 2
    )

    framed = draw.chance(FRAMES_SHARE)
    late_u, late_v = draw.u + draw.normal(0.3), draw.v + draw.normal(0.3)  # a frame is moved to now, imperfectly
    grey = torch.stack([sampled(image, late_u, late_v) for image in (left_grey, right_grey)], 1)
    outline = F.max_pool2d(disparity * moving, 2 * OUTLINE_PX + 1, 1, OUTLINE_PX)
    blind = scenes.still & ~framed
    disparity = torch.where(blind & ~moving, torch.maximum(outline, disparity), disparity)
    fired = F.max_pool2d(sums[0, :, LEFT, 1, -1], 3, 1, 1) > 0
    weight = torch.where(blind, torch.where(outline > 0, 0.5 + 3.5 * fired, UNSEEN_WEIGHT), 1.0)
    future = {"future": _compressed(sums[0] + sums[1])} if future_steps else {}
    return future | {
        "stacks": _compressed(sums[0]),
        "grey": (grey * framed[..., None, None]).half(),
        "disparity": disparity[:, None],
        "weight": weight[:, None].half(),
    }


def _last_depth_image(scenes: Scenes, disparity: Tensor) -> Tensor:
    """The truth, spoilt so that the network cannot read it from how the events were moved."""
    draw = scenes.draw
    bend = draw.scale(1, 8)
    u, v = (axis + bend * draw.noise(draw.scale(10, 40)) for axis in (draw.u, draw.v))
    guess = sampled(disparity[:, None], u, v, "nearest")[:, 0] + draw.noise(draw.scale(15, 80)) * draw.scale(0.05, 1)
    wrong = draw.noise(draw.scale(20, 100)) > torch.where(draw.chance(0.06), -9.0, draw.uniform(0.8, 3))
    return torch.where(wrong, scenes.nearest * draw.uniform(0, 0.8), guess).relu()


def _step_of(events: Events) -> Tensor:
    return (events.t.abs() * STEPS).long().clamp(max=STEPS - 1)


def _stack_of_step(scenes: Scenes, *cameras: Events) -> Tensor:
    """(n, STEPS): the shortest stack that holds each step of the past. Steps stand in for slices."""
    draw = scenes.draw
    steps = torch.cat([(events.scene * STEPS + _step_of(events))[events.t <= 0] for events in cameras])
    counts = torch.bincount(steps, minlength=draw.n * STEPS).reshape(-1, STEPS) / (2 * draw.u.numel())
    newer = (counts.cumsum(1) - counts) * draw.scale(0.5, 2)[:, 0]
    return torch.bucketize(newer, torch.tensor(LENGTHS, device=draw.device))


def _sums(scenes: Scenes, events: Events, side: int, guess: Tensor, stack_of_step: Tensor, error: Tensor) -> Tensor:
    """(past or future, n, lengths, CHANNELS, h, w). The future's stacks are as long in time as the past's."""
    n, height, width = guess.shape
    scene, t = events.scene, events.t
    ray_u, ray_v, u_step, v_step = scenes.rays(scene, events.u, events.v, t)
    u, v = ray_u, ray_v
    for _ in range(LOOKUPS):
        d = guess[scene, v.long().clamp(0, height - 1), u.long().clamp(0, width - 1)]
        u, v = ray_u + d * (u_step + side), ray_v + d * v_step
    u, v = u - side * d + error[0, scene] * t, v + error[1, scene] * t
    rates = scenes.rays(scene, events.u, events.v, t, rate=True)
    flow = -(rates[:2] + d.clamp(min=1) * rates[2:])
    flow[0] += 1e-6  # at rest, events count as moving to the right
    values = torch.cat([F.normalize(flow, dim=0) * events.polarity, torch.ones_like(t)[None]]).T

    stack = stack_of_step[scene, _step_of(events)]
    inside = (u >= 0) & (u < width - 1) & (v >= 0) & (v < height - 1) & (stack < len(LENGTHS))
    image = ((t > 0) * n + scene) * len(LENGTHS) + stack
    at, across, down = ((image * height + v.long()) * width + u.long()) * inside, u % 1, v % 1
    sums = torch.zeros(2 * n * len(LENGTHS) * height * width, CHANNELS, device=guess.device)
    for offset_v, share_v in enumerate((1 - down, down)):
        for offset_u, share_u in enumerate((1 - across, across)):
            sums.index_add_(
                0, at[inside] + offset_v * width + offset_u, (values * (share_u * share_v)[:, None])[inside]
            )
    return sums.reshape(2, n, len(LENGTHS), height, width, CHANNELS).cumsum(2).movedim(-1, 3)


def _compressed(sums: Tensor) -> Tensor:
    return (sums * torch.rsqrt(sums[:, :, :, -1:] + SINGLE_EVENT)).flatten(2, 3).half()
