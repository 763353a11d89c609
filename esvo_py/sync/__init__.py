"""Clocks, ordering and gaps: puts the streams of a file or a robot on one time line."""
