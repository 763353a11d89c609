"""Where DSEC keeps what is not in a sequence's folder: the IMU, its mounting, and the lidar's."""

import re
from pathlib import Path

# The download `lidar_imu` holds `imu_calibration/` and, for each drive, `data/DRIVE/`.
# These are the places where people unpack it.
PLACES = "", "data", "lidar_imu", "lidar_imu/data"
LEVELS_UP = 3  # from a sequence's `calibration/` to the folder that holds all downloads
DRIVE = re.compile(r"[a-z]+(?:_[a-z]+)?_\d\d(?=_|$)")  # zurich_city_04, of which zurich_city_04_a is a sequence


def find_near(folder: Path, name: str, subfolder: str | None = None) -> Path | None:
    """A file in `folder`, or near it in `subfolder`, which by default is named for the drive that `folder` is of."""
    levels = [folder.absolute(), *folder.absolute().parents][: LEVELS_UP + 1]
    subfolder = subfolder or next((match[0] for level in levels if (match := DRIVE.match(level.name))), None)
    elsewhere = [level / place / subfolder for level in levels for place in PLACES] if subfolder else []
    return next((path for place in (folder, *elsewhere) if (path := place / name).is_file()), None)
