"""A few steps of each training, at a tiny size."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from pictures import side_by_side
from scenarios import recording

from esvo_py.cli.main import main
from esvo_py.depth.learned.model import Model
from esvo_py.errors import EsvoError, ModelError
from esvo_py.pipeline import Pipeline
from esvo_py.settings import Settings
from esvo_py.training import jobs, rays, stereo, stereo_small
from esvo_py.training.export import load_weights
from esvo_py.training.loop import Training
from esvo_py.training.stereo_network import StereoNetwork
from esvo_py.training.teacher import to_metres

torch.set_num_threads(1)


@cache
def small(mapper):
    """The job on one block of samples, so that the loss says how well they are learnt."""
    recipe = rays.recipe((96, 64), 256) if mapper == "rays" else stereo.recipe((96, 64), 2)
    job = replace(jobs.generated(mapper, small=False), recipe=recipe)
    torch.manual_seed(0)
    block = job.recipe.block(torch.device("cpu"))
    return replace(job, recipe=replace(job.recipe, block=lambda _: block, steps_per_block=10, blocks=2)), block


def trained(job, steps, path):
    training = Training(job.recipe, steps, 0, path.with_suffix(".checkpoint"))
    losses = list(training.run())
    job.export(training.network, path)
    return training.network, losses


@pytest.mark.parametrize(("mapper", "steps"), [("learned", 40), ("rays", 200)])  # rays start from the classic peak
def test_the_loss_falls_and_onnx_agrees_with_pytorch(mapper, steps, tmp_path):
    job, block = small(mapper)
    network, losses = trained(job, steps, tmp_path / "model.onnx")
    assert losses[-1] < 0.85 * losses[0]

    model = Model(mapper, tmp_path / "model.onnx")
    load_weights(network, model)  # as they are stored, in 16 bits
    if mapper == "rays":
        inputs = {"features": block["features"][:300].float()}
    else:  # of another size than the export's
        inputs = {name: block[name][0].float().repeat(1, 1, 2, 2) for name in ("stacks", "grey")}
    with torch.no_grad():
        expected = network.eval()(*inputs.values())
    for found, wanted in zip(model.run(**{name: x.numpy() for name, x in inputs.items()}), expected):
        assert np.mean(np.abs(found - wanted.numpy()) < 0.01) > 0.99  # a tie between two levels may fall either way


def test_the_shipped_network_finds_the_disparity_of_fresh_scenes():
    network, block = StereoNetwork().eval(), small("learned")[1]
    load_weights(network, Model("learned"))
    with torch.no_grad():
        found = stereo.estimate(network, block["stacks"], block["grey"])
    sure = found.log_error < np.log(0.5)
    assert sure.float().mean() > 0.05
    assert ((found.disparity - block["disparity"]).abs()[sure] < 1).float().mean() > 0.85


def test_a_varied_sample_keeps_its_views_and_its_disparity_together():
    torch.manual_seed(0)
    wide = torch.rand(1, 1, 8, stereo_small.SIZE[0] + 40) + 0.01
    grey = torch.stack([wide[..., :-40], wide[..., 40:]], 1)
    ones = torch.ones_like(grey[:, 0])
    batch = {"stacks": grey.repeat(1, 1, 12, 1, 1), "grey": grey, "disparity": 40 * ones, "weight": ones}
    for _ in range(8):
        cut = stereo_small.varied(batch)
        d = int(cut["disparity"].max())
        for name in ("stacks", "grey"):
            assert torch.equal(cut[name][:, 0, ..., d:], cut[name][:, 1, ..., :-d])


def test_an_interrupted_training_ends_as_an_unbroken_one(tmp_path):
    recipe = small("rays")[0].recipe
    whole, broken = (Training(recipe, 40, 3, tmp_path / name) for name in ("whole", "broken"))
    list(whole.run())
    next(blocks := broken.run())
    blocks.close()
    resumed = Training(recipe, 40, 3, tmp_path / "broken")
    assert resumed.done == 10
    list(resumed.run())
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)

    with pytest.raises(ModelError, match="another training"):
        Training(recipe, 40, 4, tmp_path / "broken")
    (tmp_path / "broken").write_bytes((tmp_path / "whole").read_bytes()[:1000])
    with pytest.raises(ModelError, match="damaged"):
        Training(recipe, 40, 3, tmp_path / "broken")


def test_the_command_writes_a_model_and_keeps_it(tmp_path, capsys):
    words = ["train", "rays", "--small", "--steps", "5", "--output", str(tmp_path / "a.onnx")]
    assert main(words) == 0
    assert [file.name for file in tmp_path.iterdir()] == ["a.onnx"]
    Model("rays", tmp_path / "a.onnx")
    assert main(words) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mono", "recording"),
        ("rays a.bag", "generated"),
        ("learned --steps 0", "--steps"),
        ("rays --teacher .", "no use"),
    ],
)
def test_the_command_refuses_what_makes_no_sense(words, message, tmp_path, capsys):
    assert main(["train", *words.split(), "--output", str(tmp_path / "a.onnx")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("teacher", [np.sqrt, lambda depth: 7 + 40 / depth])
def test_a_teacher_is_brought_to_metres_and_distrusted_where_it_is_wrong(teacher):
    rng, depth = np.random.default_rng(0), np.tile(np.linspace(1, 8, 120), (90, 1))
    believed = depth.copy()
    believed[:30, 40:70] *= 1.6
    sparse = np.where(rng.random(depth.shape) < 0.05, depth * rng.normal(1, 0.02, depth.shape), np.nan)
    log_depth, trust = to_metres(teacher(believed), sparse)
    assert np.median(np.abs(log_depth - np.log(depth))) < 0.03
    assert trust[5:25, 48:62].mean() < 0.3 < 0.7 < trust[50:].mean()


@pytest.mark.parametrize("from_folder", [False, True])
def test_mono_learns_a_site_and_says_that_it_holds_only_there(tmp_path, from_folder):
    simulation, chunks = recording(seconds=1.0)
    rig, folder = simulation.rig, tmp_path / "teacher"
    folder.mkdir()
    u, v = rig.left.to_rectified(rig.rectified.R_rect[0], rig.rectified.K).transpose(2, 0, 1)
    for chunk in chunks * from_folder:
        depth = simulation.true_depth(chunk.until_us, rig.rectified).astype(np.float32)
        nearness = cv2.remap(30_000 / np.sqrt(depth), u, v, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
        cv2.imwrite(str(folder / f"{chunk.until_us / 1e6:.3f}.png"), nearness.astype(np.uint16))
    job = jobs.distilled(chunks, rig, "the room", None, folder if from_folder else None)
    trained(job, 30, tmp_path / "mono.onnx")

    settings = Settings(mapper="mono", model=str(tmp_path / "mono.onnx"))
    pipeline = Pipeline(rig, settings, "static")
    steps = (step for chunk in chunks for step in pipeline.process(replace(chunk, right=chunk.right[:0])))
    image = [image for step in steps if step.frame and (image := pipeline.mapper.depth())][-1]
    ratio = image.depth / simulation.true_depth(image.t_us, rig.rectified)
    assert np.mean(np.abs(np.log(ratio)) < np.log(1.25)) > 0.6
    assert any("only where the room" in finding.message for finding in pipeline.findings)
    with pytest.raises(EsvoError, match="another lens"):
        Pipeline(side_by_side(), settings)


def test_adaptation_needs_no_labels_and_keeps_the_network_right(tmp_path):
    simulation, chunks = recording(seconds=1.0)
    trained(jobs.adapted(chunks, simulation.rig, "the room", None, still=False), 4, tmp_path / "own.onnx")
    assert Model("learned", tmp_path / "own.onnx").content != Model("learned").content
    pipeline = Pipeline(simulation.rig, Settings(mapper="learned", model=str(tmp_path / "own.onnx")))
    steps = (step for chunk in chunks for step in pipeline.process(chunk))
    image = [image for step in steps if step.frame and (image := pipeline.mapper.depth())][-1]
    assert np.nanmedian(np.abs(image.depth / simulation.true_depth(image.t_us, simulation.rig.rectified) - 1)) < 0.06
