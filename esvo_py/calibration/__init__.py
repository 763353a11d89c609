"""Estimates of the rig, and the checks that explain a bad calibration."""
