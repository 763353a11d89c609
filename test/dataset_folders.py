"""Writes a recording in each public dataset's layout, with its calibration and truth."""

import json

import h5py
import hdf5plugin
import numpy as np
import yaml
from event_files import SIDES, SIZE, plain_rig, write_columns

from esvo_py.io.camchain import write_kalibr
from esvo_py.numerics.geometry import from_quaternion, inverse, quaternion, transform


def _poses(truth):
    return np.array([transform(from_quaternion(row[4:]), row[1:4]) for row in truth])


def _carrier_rows(truth, T_left_body, times):
    return [(t, *T[:3, 3], *quaternion(T[:3, :3])) for t, T in zip(times, _poses(truth) @ T_left_body)]


def _intrinsics(camera):
    return camera.K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()


def write_mvsec(folder, left, right, imu, rig, truth):
    with h5py.File(folder / "indoor_flying1_data.hdf5", "w") as file:
        for side, e in zip(SIDES, (left, right)):
            file[f"davis/{side}/events"] = np.column_stack([e["x"], e["y"], e["t"] / 1e6, 2.0 * e["p"] - 1])
        file["davis/left/imu"], file["davis/left/imu_ts"] = np.hstack([imu["accel"], imu["gyro"]]), imu["t"] / 1e6
    with h5py.File(folder / "indoor_flying1_gt.hdf5", "w") as file:
        file["davis/left/pose"], file["davis/left/pose_ts"] = _poses(truth), truth[:, 0]
    for scene, its_rig in (("indoor_flying", rig), ("outdoor_day", plain_rig())):
        (folder / f"{scene}_calib").mkdir()
        write_kalibr(its_rig, folder / f"{scene}_calib" / f"camchain-imucam-{scene}.yaml")


def write_dsec(folder, left, right, imu, rig, truth):
    """DSEC has neither IMU nor poses in these folders."""
    for side, events in zip(SIDES, (left, right)):
        write_columns(folder / "events" / side / "events.h5", events, np.int64(left["t"][0] - 1000))
        h5py.File(folder / "events" / side / "rectify_map.h5", "w").close()
    lenses = [
        {
            "camera_matrix": _intrinsics(c),
            "distortion_model": c.model,
            "distortion_coeffs": c.distortion.tolist(),
            "resolution": list(c.size),
        }
        for c in rig.cameras
    ]
    chain = {"T_10": np.eye(4).tolist(), "T_21": rig.T_right_left.tolist(), "T_32": np.eye(4).tolist()}
    (folder / "calibration").mkdir()
    document = {"intrinsics": {"cam0": lenses[0], "cam3": lenses[1]}, "extrinsics": chain}
    (folder / "calibration" / "cam_to_cam.yaml").write_text(yaml.dump(document))


def write_tum_vie(folder, left, right, imu, rig, truth):
    for side, events in zip(SIDES, (left, right)):
        write_columns(folder / f"mocap-desk-events_{side}.h5", events)
    extras = folder / "mocap-desk-vi_gt_data"
    extras.mkdir()
    rows = np.column_stack([imu["t"], imu["gyro"], imu["accel"], np.full(len(imu), 30)])
    np.savetxt(extras / "imu_data.txt", rows, header="time(us) gx gy gz ax ay az temperature")
    marker = {"px": 0.07, "py": 0.05, "pz": 0.06, "qx": 0.5, "qy": 0.1, "qz": 0.7, "qw": 0.5}
    T_left_marker = rig.T_left_imu @ transform(from_quaternion([0.5, 0.1, 0.7, 0.5]), np.array([0.07, 0.05, 0.06]))
    np.savetxt(extras / "mocap_data.txt", _carrier_rows(truth, T_left_marker, truth[:, 0] * 1e6), header="time(us)")
    for letter, pose in (("A", marker), ("B", marker | {"px": 0})):
        (folder / f"mocap-imu-calibration{letter}.json").write_text(json.dumps({"value0": {"T_imu_marker": pose}}))
    for letter, its_rig in (("A", rig), ("B", plain_rig())):
        T_imu = [inverse(T @ its_rig.T_left_imu) for T in (np.eye(4), its_rig.T_right_left)]
        poses = [
            dict(zip(("px", "py", "pz", "qx", "qy", "qz", "qw"), (*T[:3, 3], *quaternion(T[:3, :3])))) for T in T_imu
        ]
        names = ("fx", "fy", "cx", "cy", "k1", "k2", "k3", "k4")
        lenses = [
            {"camera_type": "kb4", "intrinsics": dict(zip(names, (*_intrinsics(c), *c.distortion)))}
            for c in its_rig.cameras
        ]
        content = {"T_imu_cam": poses[::-1] + poses, "intrinsics": lenses[::-1] + lenses, "resolution": [SIZE] * 4}
        (folder / f"camera-calibration{letter}.json").write_text(json.dumps({"value0": content}, indent="\t"))


def write_vector(folder, left, right, imu, rig, truth):
    T_cam0_left = transform(from_quaternion([0.1, 0, 0, 1]), np.array([0, -0.04, 0.01]))
    T_left_body = transform(from_quaternion([0, 1, 0.2, 0.1]), np.array([0.1, 0.2, 0]))
    T_cam0_right = T_cam0_left @ inverse(rig.T_right_left)
    documents = {
        "small_scale_joint_camera_extrinsic_results": {
            "cam1": {},
            "cam2": {"T_cam0_cam2": T_cam0_left.ravel().tolist()},
            "cam3": {"T_cam0_cam3": T_cam0_right.ravel().tolist()},
        },
        "small_scale_camera_imu_extrinsic_results1": {"cam0": {"T_cam_imu": (T_cam0_left @ rig.T_left_imu).tolist()}},
        "camera_mocap_extrinsic_results1": {"cam0": {"T_cam_body": (T_cam0_left @ T_left_body).ravel().tolist()}},
    }
    for side, events, camera in zip(SIDES, (left, right), rig.cameras):
        write_columns(folder / f"desk_normal1.synced.{side}_event.hdf5", events, events["t"][:1], hdf5plugin.Zstd())
        documents[f"{side}_event_camera_intrinsic_results"] = {
            "image_width": camera.size[0],
            "image_height": camera.size[1],
            "camera_model": camera.model,
            "camera_matrix": {"data": camera.K.ravel().tolist()},
            "distortion_coefficients": {"data": camera.distortion.tolist()},
        }
    (folder / "calibration").mkdir()
    for name, document in documents.items():
        (folder / "calibration" / f"{name}.yaml").write_text(yaml.dump(document))
    rows = np.column_stack([imu["t"] / 1e6, imu["gyro"], imu["accel"], np.tile([0, 0, 0, 1], (len(imu), 1))])
    np.savetxt(folder / "desk_normal1.synced.imu.txt", rows, header="IMU\ntimestamp gx gy gz ax ay az qx qy qz qw")
    np.savetxt(
        folder / "desk_normal1.synced.gt.txt", _carrier_rows(truth, T_left_body, truth[:, 0]), header="truth\nt ..."
    )


def write_m3ed(folder, left, right, imu, rig, truth):
    with h5py.File(folder / "spot_data.h5", "w") as file:
        for side, events, camera, T in zip(
            SIDES, (left, right), rig.cameras, (np.eye(4), np.linalg.inv(rig.T_right_left))
        ):
            group = file.create_group(f"prophesee/{side}")
            for name in "txyp":
                group.create_dataset(
                    name, data=events[name].astype(np.int8) if name == "p" else events[name], compression="lzf"
                )
            group["calib/intrinsics"], group["calib/distortion_coeffs"] = _intrinsics(camera), camera.distortion
            group["calib/distortion_model"], group["calib/resolution"] = camera.model, camera.size
            group["calib/T_to_prophesee_left"] = T
        file["ovc/imu/ts"], file["ovc/imu/omega"], file["ovc/imu/accel"] = imu["t"], imu["gyro"], imu["accel"]
        file["ovc/imu/calib/T_to_prophesee_left"] = rig.T_left_imu
    h5py.File(folder / "spot_semantics.h5", "w").close()
    with h5py.File(folder / "spot_pose_gt.h5", "w") as file:
        file["ts"], file["Cn_T_C0"] = np.rint(truth[:, 0] * 1e6), np.linalg.inv(_poses(truth))
