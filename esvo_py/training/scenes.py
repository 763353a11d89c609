"""Random stereo scenes in motion: layers of curved, slanted and thin things, each with its own disparity.

Geometry is in pixels of the left camera's latest view, so one scene stands for every focal length and baseline. A line
of sight is a ray as in `depth.history`: at disparity d it meets that view at (u + d * u_step, v + d * v_step).
Time runs from -1 to 0, which is now, and on into the future.
"""

import torch
from torch import Tensor

from esvo_py.training.painter import Painter, blurred, sampled

WALLS, THINGS = 3, 4  # layers: a backdrop, a floor and a side wall; and groups of shapes
LAYERS = WALLS + THINGS
FURTHEST_PX = 0.05
LONGEST_WAY_PX = 50.0  # of the image's motion; rendering takes steps of under 2 px


class Scenes:
    """A batch, with disparities up to `widest`.

    With the chance `still` the rig stands and only things move; else it travels up to `baselines`.
    """

    def __init__(self, draw: Painter, widest: float, still: float, baselines: float) -> None:
        self.draw, size = draw, draw.size
        self.still = draw.chance(still)
        self.nearest = torch.where(draw.chance(0.5), draw.scale(5, widest), draw.uniform(widest / 6, widest))
        self.layers = self._layers(widest)  # (n, LAYERS, 3, h, w): disparity, brightness and opacity

        way = draw.uniform(8, LONGEST_WAY_PX) * ~self.still
        self._focal = size[0] * draw.scale(0.5, 3)
        heading = torch.stack([draw.normal(), draw.normal(0.6), draw.normal() * draw.scale(0.3, 8)])
        heading = heading / heading.norm(dim=0)
        sideways = heading[:2].norm(dim=0) + heading[2].abs() * size[0] / 2 / self._focal
        travel = torch.minimum(baselines * draw.uniform(0.3, 1), way / (0.7 * self.nearest * sideways))
        travel = travel * draw.chance(0.8)
        travel = travel * torch.where(draw.chance(0.2), draw.uniform(0, 1), 1.0)
        turn = torch.stack([draw.normal(0.6), draw.normal(0.4), draw.normal(0.15)]) * way * draw.uniform(0.2, 1.1)
        self._velocity = torch.cat([heading * travel, turn])  # baselines, then pixels, in a unit of time
        self._swerve = self._velocity[[1, 0, 2, 4, 3, 5]] * torch.stack([draw.normal(0.7) for _ in range(6)])
        self._pace = torch.where(draw.chance(0.35), draw.uniform(2, 12), draw.uniform(0.01, 2))  # radians of a swing

        moves = [draw.chance(0.0)] * WALLS + [self.still | draw.chance(0.06)]
        moves += [torch.where(self.still, draw.chance(0.6), draw.chance(0.03)) for _ in range(THINGS - 1)]
        self.moves = torch.stack(moves, 1)
        speeds = [torch.stack([draw.normal(), draw.normal(0.7), draw.normal(0.03)]) * draw.scale(10, 50) for _ in moves]
        self._own = torch.stack(speeds, 2) * self.moves  # across, down, and the change of disparity

    def _layers(self, widest: float) -> Tensor:
        draw, near = self.draw, self.nearest
        width, height = draw.size
        x, y = draw.u / width - 0.5, draw.v / height - 0.5
        far = near * torch.where(draw.chance(0.25), draw.uniform(0, 0.15), draw.uniform(0.15, 0.7))
        backdrop = far * (1 + draw.normal(0.3) * x + draw.normal(0.12) * y - draw.uniform(0, 0.8) * self._ridge())
        floor = far + (near - far) * draw.uniform(0.5, 2) * (y - draw.uniform(-0.2, 0.4) + draw.normal(0.15) * x)
        side = x * draw.normal().sign() - draw.uniform(-0.1, 0.4) + draw.normal(0.04) * y
        wall = far + (near - far) * draw.uniform(0.4, 1.6) * side
        surfaces = [backdrop, floor, wall]
        covers = [draw.chance(p).expand_as(floor).float() for p in (1.0, 0.55, 0.3)]
        size = width * draw.scale(0.06, 0.28)
        for _ in range(THINGS):
            level = torch.lerp(far, near, draw.uniform(0.05, 0.95))
            surface, cover = self._things(level, size)
            surfaces.append(surface)
            covers.append(cover)

        folded, contrast, plain = draw.chance(0.5), draw.uniform(0.15, 0.7), draw.scale(0.5, 1.3)
        light, layers, shade = (draw.normal(), draw.normal()), [], torch.zeros_like(floor)
        for surface, cover in reversed(list(zip(surfaces, covers))):
            grain = draw.scale(20, 120)
            folds = draw.noise(grain, draw.scale(1, 4)) * grain * draw.scale(0.005, 0.06) * near / widest
            surface = surface + folds * (folded & draw.chance(0.6))
            down, across = torch.gradient(surface / near * 150, dim=(1, 2))
            shading = (across * light[0] + down * light[1]).tanh() * draw.uniform(0, 0.4)
            level = draw.texture() * plain + draw.normal() * contrast + shading - shade * draw.uniform(-0.3, 0.5).relu()
            layers.append(
                torch.stack([surface.clamp(FURTHEST_PX, widest), (level - 1).exp().clamp(0.01, 1.5), cover], 1)
            )
            if len(layers) <= THINGS:
                shade = torch.maximum(shade, blurred(cover, 2).roll((6, 9), (1, 2)))
        return torch.stack(layers[::-1], 1)

    def _ridge(self) -> Tensor:
        """The distance from a line, in image widths, or 0: two faces that meet at a corner."""
        return self.draw.axes(0.9)[0].abs() / self.draw.size[0] * self.draw.normal().sign() * self.draw.chance(0.4)

    def _things(self, level: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """The disparity and opacity of up to six shapes."""
        draw, (width, height) = self.draw, self.draw.size
        wobble = draw.noise(draw.scale(10, 60)) * draw.uniform(0, 0.5) * draw.chance(0.4)
        crowding, inside = draw.uniform(0, 0.9), draw.shape(size * draw.scale(0.5, 2), wobble)
        for _ in range(5):
            shape = draw.shape(size * draw.scale(0.3, 1.5), wobble)
            inside = torch.where(draw.uniform(0, 1) < crowding, torch.maximum(inside, shape), inside)
        slant = draw.normal(0.4) * (draw.u / width - 0.5) + draw.normal(0.2) * (draw.v / height - 0.5)
        bulge = blurred((inside.relu() / size).sqrt(), 2) * draw.uniform(0, 0.2) * draw.chance(0.5)
        surface = level * (1 + slant * draw.scale(0.1, 1.5) + bulge + self._ridge() * draw.uniform(0, 1))
        return surface, (inside + 0.5).clamp(0, 1)

    def rays(self, scene: Tensor, u: Tensor, v: Tensor, t: Tensor, rate: bool = False) -> Tensor:
        """The left camera's rays (4, ...) at a time; or, with `rate`, how fast they change. `scene` is an index."""
        pace, focal = self._pace.flatten()[scene], self._focal.flatten()[scene]
        along, aside = ((pace * t).cos(), (pace * t).sin()) if rate else ((pace * t).sin(), 1 - (pace * t).cos())
        motion = self._velocity.flatten(1)[:, scene] * along + self._swerve.flatten(1)[:, scene] * aside
        tx, ty, tz, pan, tilt, roll = motion if rate else motion / pace
        half = self.draw.size[0] / 2
        x, y = u - half, v - self.draw.size[1] / 2
        shift_u, shift_v = pan - roll * y / half, tilt + roll * x / half
        if not rate:
            shift_u, shift_v = shift_u + u, shift_v + v
        return torch.stack([shift_u, shift_v, tx - tz * x / focal, ty - tz * y / focal])

    def render(self, u: Tensor, v: Tensor, t: float, side: int, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """What one camera's pixels (n, h, w) see: the brightness, and each layer (n, LAYERS, 3, h, w).

        Where a ray meets a layer is found by iteration. `start` is the layers of a moment before, which saves most.
        """
        scene = torch.arange(len(u), device=u.device)[:, None, None]
        ray_u, ray_v, u_step, v_step = self.rays(scene, u, v, torch.full_like(self.nearest, t))[:, :, None]
        ray_u, ray_v, u_step = ray_u + (side * self._own[2] - self._own[0]) * t, ray_v - self._own[1] * t, u_step + side
        layers = self.layers if start is None else start
        for last in [False] * (7 if start is None else 1) + [True]:
            d = layers[:, :, 0]
            at = torch.addcmul(ray_u, d, u_step).flatten(0, 1), torch.addcmul(ray_v, d, v_step).flatten(0, 1)
            layers = sampled(self.layers.flatten(0, 1)[:, : 3 if last else 1], *at).unflatten(0, (-1, LAYERS))
        front, brightness = layers[:, 0, 0], layers[:, 0, 1]
        for disparity, own, opacity in layers[:, 1:].permute(1, 2, 0, 3, 4):
            cover = opacity * (20 * (disparity - front)).clamp(0, 1)
            brightness, front = torch.lerp(brightness, own, cover), torch.where(cover > 0.5, disparity, front)
        return brightness, layers

    def truth(self) -> tuple[Tensor, Tensor]:
        """The left camera's disparity now, and where it sees a thing that moves."""
        disparity, layer = (self.layers[:, :, 0] * (self.layers[:, :, 2] > 0.5)).max(1)
        return disparity, self.moves.expand(-1, -1, *layer.shape[1:]).gather(1, layer[:, None])[:, 0]
