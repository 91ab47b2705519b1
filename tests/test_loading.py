"""Other people's checkpoints in, and ours out."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, convolutional, tiny, with_batchnorm
from safetensors.torch import load_file

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs import evaluate_models as checkpoints

CASES = json.loads((ROOT / "tests/robustbench.json").read_text())


def oracle(name):
    """The weights and images that gave the stored logits in RobustBench's own class."""
    case, weights = CASES[name], {}
    dice = np.random.RandomState(case["seed"])
    for key, shape in case["shapes"].items():
        if not shape:
            weights[key] = torch.tensor(0)
            continue
        u = torch.tensor(dice.uniform(-1, 1, shape), dtype=torch.float32)
        if len(shape) > 1:
            weights[key] = u * math.sqrt(3 / math.prod(shape[1:]))
        else:
            weights[key] = 1 + u / 2 if key.endswith(("weight", "running_var")) else u / 10
    images = np.random.RandomState(case["seed"]).uniform(0, 1, (2, 3, 32, 32))
    return weights, torch.tensor(images, dtype=torch.float32), torch.tensor(case["logits"])


@pytest.mark.parametrize("name", CASES)
def test_a_robustbench_checkpoint_gives_its_own_classs_logits(name, monkeypatch):
    weights, images, logits = oracle(name)
    torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}}, "theirs.pt")
    attacked = []

    def watched(model, *arguments, **more):
        attacked.append(model)
        return rn.evaluate(model, *arguments, **more)

    monkeypatch.setattr(checkpoints, "evaluate", watched)
    np.savez("ten.npz", x_test=torch.rand(10, 3, 32, 32), y_test=np.arange(10))
    line = f"evaluate --model {name} --weights theirs.pt --dataset ten.npz --attacks none"
    assert main(line.split()) == 0
    for model in (rn.load_model(name, "theirs.pt"), attacked[0].eval()):
        torch.testing.assert_close(model(images), logits, atol=1e-4, rtol=0)


def test_statistics_in_the_file_are_applied_and_an_unused_block_is_not():
    weights, images, logits = oracle(name := "robustbench/wrn-16-2")
    unused = {f"sub_{key}": 0 * value for key, value in weights.items() if "block1" in key}
    mean, std = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), torch.full((3, 1, 1), 0.5)
    torch.save(weights | unused | {"mu": mean, "sigma": std}, "theirs.pt")
    found = rn.load_model(name, "theirs.pt", 10)(images * std + mean)
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_weights_that_do_not_fit_are_recognised(name):
    torch.save({k: v[..., :1] if v.ndim else v for k, v in oracle(name)[0].items()}, "theirs.pt")
    with pytest.raises(rn.InputError, match=f"look like {name}\\."):
        rn.load_model("small", "theirs.pt", 10)


def test_a_choice_between_two_state_dicts_is_stated(capsys):
    live, averaged = convolutional(), convolutional()
    wrapped = {f"backbone.{key}": value for key, value in live.state_dict().items()}
    torch.save({"model": wrapped, "model_ema": averaged.state_dict()}, "both.pt")
    for file, expected in (("both.pt", live), ("both.pt#model_ema", averaged)):
        found = rn.load_model("helpers:convolutional", file, shape=(1, 8, 8))
        assert torch.equal(found[0].weight, expected[0].weight)
    assert "both.pt#model_ema" in capsys.readouterr().out


@pytest.mark.parametrize("wrapper", ["", "module."])
@pytest.mark.parametrize("nested", [False, True])
def test_two_copies_in_one_state_dict_are_refused_with_a_way_to_choose(wrapper, nested):
    copies = torch.nn.ModuleDict({"model": convolutional(), "ema": convolutional()})
    weights = copies.state_dict(prefix=wrapper)
    torch.save({"state_dict": weights, "epoch": 3} if nested else weights, "both.pt")
    with pytest.raises(rn.InputError, match="add #ema or #model to"):
        rn.load_model("helpers:convolutional", "both.pt", shape=(1, 8, 8))
    for name, expected in copies.items():
        found = rn.load_model("helpers:convolutional", f"both.pt#{name}", shape=(1, 8, 8))
        assert torch.equal(found[0].weight, expected[0].weight)


def test_onnx_gives_the_runs_logits_at_two_batch_sizes(trained, digits):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", f"--run-dir={trained.path}", "--output=m.onnx"]) == 0
    session = runtime.InferenceSession("m.onnx")
    for images in (digits.test_images[:1] / 255, digits.test_images[:7] / 255):
        (logits,) = session.run(None, {"images": images.numpy()})
        torch.testing.assert_close(torch.tensor(logits), trained.model(images), atol=1e-4, rtol=0)


def test_stored_statistics_are_mentioned_only_when_others_were_given(capsys):
    path = tiny(model="helpers:with_batchnorm", mean=0.3, std=0.4).path
    for std, mentioned in ((0.4, False), (0.5, True)):
        rn.load_model("helpers:with_batchnorm", path, mean=0.3, std=std)
        assert ("their own mean and std" in capsys.readouterr().out) == mentioned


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
