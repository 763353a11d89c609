"""A person-sized board that walks through the view of a small simulated rig."""

from dataclasses import replace
from functools import cache

import numpy as np
from scenarios import SMALL

from esvo_py.simulation.render import ray_depth
from esvo_py.simulation.simulation import START_US, Simulation

WIDTH_M, HEIGHT_M, SPEED_M_S = 0.5, 1.7, 1.5


class Walker(Simulation):
    """It crosses from left to right, `distance_m` ahead of where the camera starts, and is midway at half time."""

    def __init__(self, sequence, distance_m):
        super().__init__(sequence)
        self.distance_m = distance_m

    def movers(self, t):
        position, rotation = self._routes[0](np.zeros(1))
        left_m = SPEED_M_S * (t - self.sequence.seconds / 2) - WIDTH_M / 2
        rectangles = np.tile(
            [[0, HEIGHT_M / 2, self.distance_m], [WIDTH_M, 0, 0], [0, -HEIGHT_M, 0]], (len(t), 1, 1, 1)
        )
        rectangles[:, 0, 0, 0] = left_m
        rectangles = rectangles @ rotation.as_matrix()[0].T
        rectangles[:, :, 0] += position
        return rectangles

    def pixels(self, t_us):
        """The true depth image, and a mask of the walker's pixels that the right camera sees too."""
        rectified = self.rig.rectified
        depth, (position, rotation) = self.true_depth(t_us, rectified), self._routes[0](t := seconds_of(t_us))
        v, u = np.indices(depth.shape)
        rays = (np.dstack([u, v]) - rectified.K[:2, 2]) / rectified.K.diagonal()[:2]
        own = ray_depth(self.movers(t)[0], position[0], rotation.as_matrix()[0] @ rectified.R_rect[0].T, rays)
        return depth, np.isclose(own, depth) & (u > rectified.focal_times_baseline / depth)


def seconds_of(t_us):
    return np.array([(t_us - START_US) / 1e6])


@cache
def walk(distance_m=1.0, speed=0.0):
    """The simulation and its chunks. With `speed` 0 the rig never moves."""
    simulation = Walker(replace(SMALL, seconds=2, speed=speed, mover_share=0.2, frames_per_s=250), distance_m)
    return simulation, list(simulation.chunks())
