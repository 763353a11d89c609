"""The errors that are the user's to fix. Each message is one line: what was found, and what to do."""

HARMLESS = "hot_pixels", "flicker"  # kinds of finding that the filters deal with, and that explain no failure


class EsvoError(Exception):
    """Base of every error that the command prints without a traceback."""


class RecordingError(EsvoError):
    """A recording or a message cannot be read."""


class CalibrationError(EsvoError):
    """A calibration is unreadable, impossible, or does not fit the recording."""


class SettingsError(EsvoError):
    """A setting is unknown or out of range."""


class ResultsError(EsvoError):
    """Results cannot be written or read."""


class MapError(EsvoError):
    """A saved map is missing, damaged or newer than this program, or does not suit the rig."""


class ModelError(EsvoError):
    """A learned model is missing, damaged or of the wrong kind, or cannot be trained."""


class NoResultError(EsvoError):
    """A run has read its input, and found no pose in it."""
