"""Writes a rig as Kalibr's camchain. `io.calibration` reads it, among the other dialects."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from esvo_py.rig import Rig


def write_kalibr(rig: Rig, path: Path) -> None:
    """Writes a camchain file."""
    Path(path).write_text(kalibr_text(rig))


def kalibr_text(rig: Rig) -> str:
    """The text of a camchain file."""
    return yaml.safe_dump(to_kalibr(rig), default_flow_style=None)


def to_kalibr(rig: Rig) -> dict[str, Any]:
    """The content of a camchain file."""
    chain: dict[str, Any] = {}
    for index, (camera, T_camera_left) in enumerate(zip(rig.cameras, (np.eye(4), rig.T_right_left))):
        entry = chain[f"cam{index}"] = {
            "camera_model": "pinhole",
            "intrinsics": camera.K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(),
            "distortion_model": camera.model,
            "distortion_coeffs": camera.distortion.tolist(),
            "resolution": [int(side) for side in camera.size],
        }
        if rig.T_left_imu is not None:
            entry |= {
                "T_cam_imu": (T_camera_left @ rig.T_left_imu).tolist(),
                "timeshift_cam_imu": float(rig.imu_shift_s),
            }
    chain["cam1"]["T_cn_cnm1"] = rig.T_right_left.tolist()
    return chain
