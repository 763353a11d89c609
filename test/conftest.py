"""Kernels run with bounds checks on, and property-based tests are seeded."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

# numba's cache does not tell checked kernels from unchecked ones, so they are kept apart.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".numba_cache")
os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share one worker: they use the same recordings, and only one ROS graph runs at a time."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings, which are not part of the project."""
    if not os.environ.get("ESVO_TEST_DATA"):
        pytest.skip("ESVO_TEST_DATA is not set")
    return Path(os.environ["ESVO_TEST_DATA"])
