"""Calibration without a target: the odometry finds edges, and one bundle adjustment fits the rig to all of them."""
