"""What the nodes hold on their computer: a name that no second launch may take, and shared memory. Imports no ROS."""

import fcntl
import hashlib
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

from esvo_py.errors import SettingsError

SHARED_MEMORY = Path("/dev/shm")
SEGMENT_LOCK = re.compile(r"(fast(?:dds|rtps)_[0-9a-f]{16})_el")  # Fast DDS locks it for as long as it uses the segment
SETTLED_S = 2  # a lock file younger than this may be about to be locked


def claim_name(domain: int, name: str) -> socket.socket:
    """Refuses a node whose full name is taken in its domain on this computer. The claim lasts until it is closed.

    ROS's own list of nodes will not do: a killed node stays in it for many seconds, and would block its replacement.
    """
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0esvo_py/{domain}/{hashlib.sha256(name.encode()).hexdigest()}")  # a name only; it never listens
    except OSError:
        claim.close()
        raise SettingsError(
            f"{name} runs already in ROS domain {domain}; stop that launch, or give this one another namespace"
        ) from None
    return claim


def reclaim_shared_memory(folder: Path = SHARED_MEMORY) -> None:
    """Removes the Fast DDS segments whose process has died without freeing them."""
    for lock in folder.glob("fast*_el"):
        if (match := SEGMENT_LOCK.fullmatch(lock.name)) is None:
            continue
        with suppress(OSError), lock.open("rb") as file:  # it is in use, gone already, or another user's
            if time.time() - lock.stat().st_mtime > SETTLED_S:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / match[1]).unlink(missing_ok=True)
                lock.unlink()
