"""Real-time stereo visual odometry and mapping for event cameras.

`run` turns two arrays of events into a `Result`, and `load` opens a folder of results; see docs/python.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esvo_py.errors import EsvoError

if TYPE_CHECKING:
    from esvo_py.api import run
    from esvo_py.result import Result, load

__version__ = "0.2.0"
__all__ = ["EsvoError", "Result", "load", "run"]

_MODULES = {"run": "api", "Result": "result", "load": "result"}


def __getattr__(name: str) -> Any:
    """NumPy, numba and OpenCV are imported only when a name that needs them is first used."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
