"""The default depth image shows a walker while it is there, and only then."""

import numpy as np
import pytest
from scipy.ndimage import minimum_filter
from walker import walk

from esvo_py.depth.submaps import OCCUPIED, OccupancyMap
from esvo_py.pipeline import Pipeline
from esvo_py.settings import Settings
from esvo_py.tracking.given import GivenPoses

IN_VIEW, SEEN = 3000, 200  # pixels: of the walker in both cameras, and of those with the right depth


def watch(simulation, chunks, poses, settings=None):
    """The pipeline, and for each depth image: the image, the true depth and the walker's mask."""
    pipeline = Pipeline(simulation.rig, settings, GivenPoses.from_rows(simulation.truth) if poses == "true" else poses)
    images = [pipeline.mapper.depth() for chunk in chunks for step in pipeline.process(chunk) if step.frame]
    return pipeline, [(image, *simulation.pixels(image.t_us)) for image in images if image]


@pytest.mark.parametrize(
    ("distance_m", "speed", "poses"),
    [(1.0, 0.0, None), (1.0, 0.0, "static"), (0.4, 0.0, None), (1.0, 0.6, "true")],
    ids=["never moved", "declared still", "a disparity of 30 % of the width", "under way"],
)
def test_a_walker_is_in_every_image_and_gone_within_200_ms(distance_m, speed, poses):
    _, images = watch(*walk(distance_m, speed), poses)
    right = [(np.abs(image.depth / truth - 1) < 0.1)[on].sum() for image, truth, on in images if on.sum() > IN_VIEW]
    assert len(right) >= 8
    assert np.mean(np.array(right) > SEEN) >= 0.9
    assert max(right[:2]) > SEEN  # within 50 ms

    left_us = max(image.t_us for image, _, on in images if on.any())
    later = [(image.depth, minimum_filter(truth, 7)) for image, truth, _ in images if image.t_us >= left_us + 200_000]
    ghosts = [(depth < 0.7 * nearest).sum() for depth, nearest in later]  # an outline is a few pixels wide
    assert len(ghosts) >= 4
    assert max(ghosts) < 20


def test_a_walker_leaves_no_obstacle_in_the_occupancy_map():
    simulation, chunks = walk(1.0, 0.6)
    pipeline, _ = watch(simulation, chunks, "true", Settings(occupancy=True))
    occupancy = OccupancyMap(pipeline.mapper.depth_stage.occupancy.submaps())
    corner, across, up = simulation.movers(np.linspace(0.6, 1.4, 100))[:, 0].transpose(1, 0, 2)
    swept = np.concatenate([corner + across / 2 + share * up for share in np.linspace(0.3, 0.7, 20)])
    assert len(occupancy.surface(10**6)) > 500
    assert np.mean(occupancy.states(swept) == OCCUPIED) < 0.02
