"""Real-time stereo visual odometry and mapping for event cameras."""

__version__ = "0.1.0"
