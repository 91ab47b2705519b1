"""A model that leaves robustnb gives the same logits."""

from pathlib import Path

import pytest
import torch
from helpers import python, tiny, with_batchnorm
from safetensors.torch import load_file

import robustnb as rn
from robustnb.__main__ import main


def test_onnx_gives_the_runs_logits_at_two_batch_sizes(trained, digits):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", f"--run-dir={trained.path}", "--output=m.onnx"]) == 0
    session = runtime.InferenceSession("m.onnx")
    for images in (digits.test_images[:1] / 255, digits.test_images[:7] / 255):
        (logits,) = session.run(None, {"images": images.numpy()})
        torch.testing.assert_close(torch.tensor(logits), trained.model(images), atol=1e-4, rtol=0)


def test_plain_weights_load_into_the_users_own_class(digits, monkeypatch):
    monkeypatch.setattr("robustnb.runs.fit.best_epoch", lambda *_: 1)
    run, images = tiny(model="helpers:with_batchnorm", mean=0.3, std=0.4), digits.test_images / 255
    states = {
        "best": load_file(run.export("plain.safetensors")),
        "last": torch.load(run.export("plain.pt", "last", weights_only=True)),
    }
    again = rn.load_model("helpers:with_batchnorm", run.path)
    torch.testing.assert_close(again(images), run.model(images))
    assert not torch.equal(states["best"]["0.weight"], states["last"]["0.weight"])
    for which, state in states.items():
        (own := with_batchnorm().eval()).load_state_dict(state)
        torch.testing.assert_close(own((images - 0.3) / 0.4), run.checkpoint(which)(images))


def test_an_export_replaces_only_an_export(trained):
    for name in ("twice.safetensors", "twice.pt") * 2:
        trained.export(name, weights_only=True)
    torch.save({"model": torch.load("twice.pt"), "notes": "mine"}, "mine.pt")
    for file in (Path("mine.pt"), trained.path / "last.safetensors"):
        before = file.read_bytes()
        with pytest.raises(rn.InputError, match="no export of this run"):
            trained.export(file)
        assert file.read_bytes() == before
    with pytest.raises(rn.InputError, match=r"Cannot export to m\.h5"):
        trained.export("m.h5")


def test_an_export_runs_without_robustnb(trained, digits):
    assert main(["export", "--run-dir", str(trained.path), "--output", "model.pt2"]) == 0
    torch.save([images := digits.test_images / 255, trained.model(images).detach()], "expected.pt")
    done = python(
        "-c",
        "import sys, torch; sys.modules['robustnb'] = None\n"
        "model, (images, logits) = torch.export.load('model.pt2').module(), "
        "torch.load('expected.pt')\n"
        "for n in (1, 359): torch.testing.assert_close(model(images[:n]), logits[:n], atol=1e-4, "
        "rtol=1e-4)",
    )
    assert done.returncode == 0, done.stderr


def test_an_exported_model_can_be_evaluated(trained, digits):
    models = (trained.model, torch.export.load(trained.export("model.pt2")).module())
    ours, exported = (rn.evaluate(m, *digits.test.take(slice(50)), 0.15, "pgd10") for m in models)
    assert ours.accuracy == exported.accuracy
