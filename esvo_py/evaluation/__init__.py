"""Scores results against the truth, and shows them."""
