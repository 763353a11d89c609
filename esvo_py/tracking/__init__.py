"""Pose and velocity against the map, with or without an IMU."""
