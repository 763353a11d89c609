"""Plays small simulated sequences through the pipeline and compares the result with the truth."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from esvo_py.data import EVENT, State
from esvo_py.evaluation.trajectory import score_trajectory
from esvo_py.numerics.geometry import quaternion
from esvo_py.pipeline import Pipeline
from esvo_py.simulation.paths import hover
from esvo_py.simulation.sequences import DAVIS240, Sequence
from esvo_py.simulation.simulation import START_US, Simulation
from esvo_py.sync.queues import join

SMALL = Sequence(DAVIS240, seconds=4, frames_per_s=150)
# Changes to it: a rig that is waved as for a calibration, with its IMU askew.
WAVED = {
    "rig": replace(DAVIS240, distortion=(-0.12, 0.03, -3e-4, -8e-4)),
    "path": partial(hover, reach=(0.4, 0.5, 0.3), reach_hz=0.25, turn_deg=(20, 12, 15), turn_hz=0.25),
    "seconds": 5,
    "imu_euler_deg": (0, 180, 90),
    "imu_offset_m": (0.03, -0.02, -0.04),
}


@cache
def _rendered(changes):
    simulation = Simulation(replace(SMALL, **dict(changes)))
    return simulation, list(simulation.chunks())


def recording(**changes):
    """The simulation of SMALL with these changes, and its chunks; each is rendered once."""
    return _rendered(tuple(changes.items()))


def looped_packets(chunks, seconds):
    """[left, right] for each millisecond, in µs from 0: forth and back, so that it repeats seamlessly."""
    streams = []
    for side in ("left", "right"):
        forth = join([getattr(chunk, side) for chunk in chunks])
        forth["t"] -= START_US
        back = np.array(forth[::-1], EVENT)
        back["t"], back["p"] = 2 * seconds * 10**6 - 1 - back["t"], 1 - back["p"]
        both = join([forth, back])
        streams.append(np.split(both, both["t"].searchsorted(np.arange(1, 2000 * seconds) * 1000)))
    return list(zip(*streams))


@dataclass
class Run:
    simulation: Simulation
    pipeline: Pipeline
    motions: list

    def between(self, start_s=0.0, end_s=np.inf):
        """The motions that have a pose."""
        return [m for m in self.motions if m.state != State.WAITING and start_s <= (m.t_us - START_US) / 1e6 < end_s]

    def ate_cm(self, start_s=0.0, end_s=np.inf):
        poses = [(m.t_us / 1e6, m.T_world_left) for m in self.between(start_s, end_s)]
        rows = np.array([(t, *T[:3, 3], *quaternion(T[:3, :3])) for t, T in poses])
        return 100 * score_trajectory(rows, self.simulation.truth).ate_m

    def share(self, state, start_s=0.0, end_s=np.inf):
        return np.mean([m.state == state for m in self.motions if start_s <= (m.t_us - START_US) / 1e6 < end_s])

    def true_pose(self, t_us):
        truth = self.simulation.truth
        t = np.clip(np.divide(t_us, 1e6), truth[0, 0], truth[-1, 0])
        position = np.stack([np.interp(t, truth[:, 0], axis) for axis in truth[:, 1:4].T], -1)
        return position, Slerp(truth[:, 0], Rotation.from_quat(truth[:, 4:]))(t)

    @property
    def findings(self):
        return {finding.kind for finding in self.pipeline.findings}


def play(simulation, chunks, settings=None, rig=None):
    pipeline = Pipeline(rig or simulation.rig, settings)
    motions = [motion for chunk in chunks for step in pipeline.process(chunk) for motion in step.motions]
    return Run(simulation, pipeline, motions)
