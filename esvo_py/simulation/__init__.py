"""Simulated stereo event recordings with exact truth."""
