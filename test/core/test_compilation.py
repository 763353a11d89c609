"""Kernels are compiled before the first event, and again when what they depend on changes."""

import shutil
import subprocess
import sys

from esvo_py.numerics import jit

COMPILED_LATE = """
import gc, numba
from scenarios import play, recording
from esvo_py.settings import Settings
from esvo_py.warmup import compile_kernels

def compiled():
    kernels = [item for item in gc.get_objects() if isinstance(item, numba.core.dispatcher.Dispatcher)]
    return {(k.py_func.__module__, k.py_func.__name__, str(types)) for k in kernels for types in k.signatures}

source = recording(blackouts=((3, 3.4),))
compile_kernels(Settings(), False, lambda _: None)
before = compiled()
play(*source)
print(sorted(k[:2] for k in compiled() - before if k[0].startswith(("esvo_py.tracking", "esvo_py.mapping"))))
"""


def test_tracking_and_mapping_compile_nothing_after_the_warm_up():
    folder = jit.PACKAGE.parent / "test"
    done = subprocess.run([sys.executable, "-c", COMPILED_LATE], cwd=folder, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"


def test_a_constant_in_an_imported_file_renews_the_cache(tmp_path, monkeypatch):
    digests = []
    for name, addition in (("before", ""), ("after", "EVENT_VARIANCE = 1.0\n")):
        package = shutil.copytree(jit.PACKAGE, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        with (package / "numerics/edges.py").open("a") as file:
            file.write(addition)
        monkeypatch.setattr(jit, "PACKAGE", package)
        digests.append([jit.source_digest(package / file) for file in ("tracking/vision.py", "surface/kernels.py")])
    (vision, surface), (new_vision, new_surface) = digests
    assert new_vision != vision
    assert new_surface == surface
