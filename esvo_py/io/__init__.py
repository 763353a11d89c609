"""Recordings, calibrations and results on disk."""
