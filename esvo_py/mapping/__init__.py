"""Depth and maps from time surfaces, events and poses."""
