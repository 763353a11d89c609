"""Geometry, the numba set-up and the edge measurement model, which all stages share."""
