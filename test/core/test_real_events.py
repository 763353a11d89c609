"""The tracker on real events: 0.22 s of a flying DAVIS346 from MVSEC (Zhu et al.), with lidar depth."""

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation, Slerp

from esvo_py.data import EVENT, LEFT, EdgeMap, State
from esvo_py.mapping import initialisation, landmarks
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse, rotation_vector, transform
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.tracking.stage import Tracker

TO_TRUTH_CLOCK_S = 1504645177.456


def map_from(frame, rows, rectified, camera):
    """The frame's edges, each with the depth of the nearest event before it."""
    found = initialisation.fresh_edges(frame.left, 3.0, 2000)
    rays, earlier = (found[:, :2] - rectified.K[:2, 2]) / rectified.K[0, 0], rows[rows[:, 0] < frame.t_us / 1e6]
    rho = 1 / earlier[cKDTree(camera.undistort(earlier[:, 1:3])).query(rays)[1], 3]
    placed = initialisation.place(frame, found, rho, np.eye(4), np.zeros(6), rectified)
    edges = landmarks.view(placed, np.eye(4), rectified.pinhole)[1]
    return EdgeMap(
        frame.t_us, edges, np.eye(4), np.eye(4), np.zeros(e.MISALIGNMENT_TERMS), frame.decay_s, 0, provisional=True
    )


def test_follows_a_real_flight_on_a_map_of_its_first_50_ms(real_data):
    rows = np.loadtxt(real_data / "mono/mvsec_flying1_left_depth/events.txt")
    camera = Camera(
        (346, 260), np.array([[226.38, 0, 173.647], [0, 226.15, 133.733], [0, 0, 1]]), "radtan", np.zeros(4)
    )
    rig = Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])))
    events = np.zeros(len(rows), EVENT)
    events["t"], events["x"], events["y"], events["p"] = np.rint(rows[:, [0, 1, 2, 4]] * (1e6, 1, 1, 1)).clip(0).T

    surfaces, tracker, edge_map = TimeSurfaces(rig, Settings()), Tracker(rig, Settings()), None
    surfaces.add(LEFT, events)
    for piece, frame in surfaces.advance(int(events["t"][-1])):
        motion = tracker.step(piece)
        if frame and edge_map is None:
            tracker.set_map(edge_map := map_from(frame, rows, rig.rectified, camera))

    truth = np.loadtxt(real_data / "trajectories/flying1/groundtruth.txt")
    turns = Slerp(truth[:, 0], Rotation.from_quat(truth[:, 4:]))
    first, last = (
        transform(turns(t).as_matrix(), np.array([np.interp(t, truth[:, 0], axis) for axis in truth[:, 1:4].T]))
        for t in np.array([edge_map.t_us, motion.t_us]) / 1e6 + TO_TRUTH_CLOCK_S
    )
    moved = inverse(first) @ last
    error = inverse(moved) @ motion.T_odom_left
    (moved_cm, moved_deg), (error_cm, error_deg) = (
        (100 * np.linalg.norm(T[:3, 3]), np.degrees(np.linalg.norm(rotation_vector(T[:3, :3])))) for T in (moved, error)
    )
    print(f"moved {moved_cm:.2f} cm and {moved_deg:.2f} degrees; error {error_cm:.2f} cm and {error_deg:.2f} degrees")
    assert motion.state == State.TRACKING
    assert error_cm < 0.4 * moved_cm
    assert error_deg < 0.3 * moved_deg
