"""The shipped model files, and what happens with wrong ones."""

import subprocess
import sys

import pytest
from pictures import side_by_side

from esvo_py.depth.learned.model import SHIPPED
from esvo_py.errors import EsvoError
from esvo_py.pipeline import Pipeline
from esvo_py.settings import Settings

STEREO = SHIPPED / "learned.onnx"


def test_the_shipped_models_are_under_5_mb():
    sizes = [file.stat().st_size for file in SHIPPED.glob("*.onnx")]
    assert len(sizes) == 2
    assert sum(sizes) < 5e6


@pytest.mark.parametrize(
    "spoil",
    [lambda good: b"", lambda good: good[:100_000], lambda good: good[:500_000] + bytes(8) + good[500_008:]],
    ids=["empty", "cut", "changed weights"],
)
def test_a_damaged_model_is_refused(tmp_path, spoil):
    (tmp_path / "model.onnx").write_bytes(spoil(STEREO.read_bytes()))
    with pytest.raises(EsvoError, match=r"model\.onnx is damaged"):
        Pipeline(side_by_side(), Settings(mapper="learned", model=str(tmp_path / "model.onnx")))


@pytest.mark.parametrize(
    ("mapper", "model", "message"),
    [
        ("rays", STEREO, "is a model for --mapper learned, not for rays"),
        ("mono", STEREO, "is a model for --mapper learned, not for mono"),
        ("learned", SHIPPED, "there is no model file"),
        ("mono", "", "esvo train mono"),
        ("block", STEREO, "takes no model"),
    ],
)
def test_a_model_must_suit_the_mapper(mapper, model, message):
    with pytest.raises(EsvoError, match=message):
        Pipeline(side_by_side(), Settings(mapper=mapper, model=str(model)))


def test_the_runtime_is_loaded_only_for_a_learned_method_and_pytorch_never():
    script = """
import sys, pictures
from esvo_py.pipeline import Pipeline, Settings
for mapper in ("block", "dense", "learned"):
    Pipeline(pictures.side_by_side(), Settings(mapper=mapper))
    print("onnxruntime" in sys.modules, "torch" in sys.modules)
"""
    folder = sys.modules["pictures"].__file__.rpartition("/")[0]
    said = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    assert said.stdout.splitlines() == ["False False", "False False", "True False"]
