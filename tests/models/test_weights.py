"""Other people's checkpoints."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    convolutional,
    evaluate_one,
    tiny,
    weights,
)
from published import MEAN, STD
from toy_models import Homely

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs import evaluate_models as checkpoints


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "state_dict", "model"])
def test_checkpoints_as_people_save_them(prefix, key, trained):
    state = {prefix + name: value for name, value in weights(trained.path, "best").items()}
    torch.save(state if key is None else {key: state, "epoch": 3}, "theirs.pth")
    found = evaluate_one(model="small", weights="theirs.pth", dataset="digits", attacks="none")
    assert found.result.accuracy["clean"] == trained.results["accuracy"]["best"]["clean"]


def test_weights_that_do_not_fit_or_need_unpickling_are_refused(trained):
    torch.save({k: v for k, v in weights(trained.path).items() if k != "1.0.weight"}, "short.pth")
    torch.save(Homely(), "whole.pth")
    for file, message in (("short.pth", "1 missing"), ("whole.pth", r"model\.state_dict\(\)")):
        with pytest.raises(rn.InputError, match=message):
            evaluate_one(model="small", weights=file, dataset="digits", attacks="none")


def test_fine_tuning_on_other_classes_keeps_all_but_the_last_layer():
    torch.save((theirs := Homely(num_classes=1000)).state_dict(), "theirs.pt")
    given = {"model": "toy_models:Homely", "mean": "0.3", "std": "0.4", "lr": 1e-9}
    first = tiny(**given, weights="theirs.pt")
    second = tiny(**given, weights=first.path)  # a run's weights include its normalisation
    for run in (first, second):
        torch.testing.assert_close(rn.load_run(run.path).model[1].conv.weight, theirs.conv.weight)
        assert run.model[0].mean.item() == pytest.approx(0.3)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "clean"), [("resnet2b", 0.6925), ("resnet4b", 0.7720)])
def test_published_models_give_their_published_accuracy(name, clean):
    file = Path(os.environ["ROBUSTNB_DATA"], f"checkpoints/cifar10_{name}.pth")
    if not file.exists():
        pytest.skip(f"needs {file.name}")
    found = evaluate_one(
        model=f"published:{name}",
        weights=file,
        mean=MEAN,
        std=STD,
        dataset="cifar10",
        attacks="none",
    )
    assert found.result.accuracy == {"clean": clean}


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


def test_stored_statistics_are_mentioned_only_when_others_were_given(capsys):
    path = tiny(model="helpers:with_batchnorm", mean=0.3, std=0.4).path
    for std, mentioned in ((0.4, False), (0.5, True)):
        rn.load_model("helpers:with_batchnorm", path, mean=0.3, std=std)
        assert ("their own mean and std" in capsys.readouterr().out) == mentioned


def test_given_statistics_replace_a_familys_own():
    weights, images, logits = oracle(name := next(name for name in CASES if "dm-wrn" in name))
    torch.save(weights, "theirs.pt")
    usual = rn.load_model(name, "theirs.pt")[0]
    found = rn.load_model(name, "theirs.pt", mean=0.5, std=0.5)(0.5 + 0.5 * usual(images))
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)
