"""Parameters as people type them, and the papers' recipes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.methods.sd import TABLE_1
from robustnb.runs.config import read_parameters
from robustnb.runs.presets import resolve
from robustnb.training.optimisers import read_schedule


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"datset": "cifar10"}, "Did you mean 'dataset'"),
        ({"dataset": "cifar1O"}, "Did you mean 'cifar1"),
        ({"dataset": "svhn", "data_dir": "empty"}, "ROBUSTNB_OFFLINE forbids"),
        ({"method": "trdes"}, "Did you mean 'trades'"),
        ({"method": "sd"}, r"Did you mean 'at\+sd'"),
        ({"method": "at+trades"}, "one base"),
        ({"method": "at+sd+sd"}, "each add-on once"),
        ({"method": "clean+tart"}, "clean makes none"),
        ({"method": "at+sd", "sd_form": "identiy"}, "Did you mean 'identity'"),
        ({"method": "at+sd", "sd_gamma": 2}, "sd_gamma cannot be 2"),
        ({"method": "at+sd", "sd_k": 0}, "above 0"),
        ({"method": "at+tart", "tart_dim": 64}, "only 64 numbers"),
        ({"method": "at+tart", "tart_tangent": "exact"}, "Only the toy"),
        ({"method": "at+tart", "tart_decide_after": 3}, "has 2 steps"),
        ({"method": "gairat", "steps": 1}, "at least 2 steps"),
        ({"method": "fs", "fs_smoothing": 0.95}, "below 0.9"),
        ({"sd_lambda": 1}, "belongs to sd"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"step_size": "2"}, "Did you mean 2/255"),
        ({"eps": "8/0"}, "eps cannot be"),
        ({"lr": float("nan")}, "finite"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"epochs": 2.5}, "epochs cannot be 2.5"),
        ({"augment": "perhaps"}, "augment cannot be"),
        ({"attacks": "pgd0"}, "Unknown attack"),
        ({"model": "wrn-33-10"}, r"6n \+ 4"),
        ({"model": "os:getcwd"}, "return an nn.Module"),
        ({"schedule": "60,90"}, "FRACTION:FACTOR"),
        ({"schedule": "60:0.1"}, "fraction of the run"),
        ({"sync_batchnorm": True}, "needs CUDA"),
        ({"device": "gpu"}, "choose auto, cpu"),
        ({"train_size": 5000}, "has 1398 training images"),
        ({"val_size": 5000}, "can spare"),
        ({"preset": "paper"}, "no recipe"),
        ({"weights": "absent.pt"}, "absent.pt"),
        ({"mean": "0.5", "std": "0.2"}, "normalises its own input"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(given, message):
    with pytest.raises(rn.InputError, match=message):
        tiny(**given)
    assert not list(Path().iterdir())


def test_loose_spellings_are_the_same_run():
    tidy = tiny(method="at+sd", eps=8 / 255, augment=False, attacks="pgd20,cw", seed=1)
    loose = {
        "dataset": "Digits",
        "method": " SD+AT",
        "eps": "8 / 255",
        "augment": "False",
        "lr": "None",
    }
    loose |= {"attacks": ["PGD-20", "C&W"], "seed": np.int64(1), "epochs": "2", "model": "Small"}
    assert rn.train(**TINY | loose).path == tidy.path


@pytest.mark.parametrize("typed", ['["fgsm", "pgd20"]', "['fgsm', 'pgd20']", "[fgsm, pgd20]"])
def test_a_list_may_be_typed_with_brackets(typed):
    assert read_parameters({"attacks": typed})["attacks"] == "fgsm,pgd20"


def test_the_command_line_reports_errors_without_a_traceback(capsys):
    assert main(["train", "--bach-size", "8"]) == 2
    assert (
        capsys.readouterr().err
        == "Error: Unknown flag '--bach-size'. Did you mean '--batch-size'?\n"
    )


def resolved(digits, **given):
    return resolve(
        read_parameters({"preset": "paper", "dataset": "cifar10"} | given), digits
    ).flat()


def test_a_row_of_sds_table_1(digits):
    found = resolved(digits, dataset="Tiny-ImageNet", method="at+awp+sd")
    expected = {
        "model": "preactresnet18-tiny",
        "batch_size": 120,
        "epochs": 130,
        "lr": 0.1,
        "steps": 7,
    }
    expected |= {"sd_d": 150, "sd_k": 400, "sd_gamma": 0.3, "sd_lambda": 0.01, "sd_omega": 0.5}
    expected |= {"eps": 8 / 255, "step_size": 2 / 255, "weight_decay": 5e-4, "nesterov": False}
    assert {key: found[key] for key in expected} == expected
    factors = [read_schedule(found["schedule"])(epoch / 130) for epoch in (59.9, 60.1, 89.9, 90.1)]
    assert factors == [1, 0.1, 0.1, 0.01]


@pytest.mark.parametrize(("base", "dataset"), TABLE_1)
def test_a_base_differs_from_its_sd_run_in_sd_alone(digits, base, dataset):
    plain, added = (resolved(digits, dataset=dataset, method=m) for m in (base, f"{base}+sd"))
    assert [key for key in plain if plain[key] != added[key]] == ["method"]


def test_tarts_recipe(digits):
    for method, recipe in (("mart+tart", None), ("mart", "tart")):
        found = resolved(digits, method=method, recipe=recipe)
        assert (found["lr"], found["weight_decay"], found["mart_beta"]) == (0.01, 0.0035, 5)
        assert (found["epochs"], found["augment"], found["model"]) == (100, False, "wrn-32-10")
    found = resolved(digits, method="at+tart")
    assert (found["tart_tangent"], found["tart_decide_after"]) == ("autoencoder", None)


def test_a_recipes_step_follows_the_users_budget(digits):
    assert resolved(digits, method="trades", recipe="authors")["step_size"] == 0.007
    assert resolved(digits, method="trades", recipe="authors", steps=7)["eval_eps"] == 8 / 255
    found = resolved(digits, method="trades", recipe="authors", eps="4/255")
    assert (found["step_size"], found["eval_eps"]) == pytest.approx(
        (0.007 / 0.031 * 4 / 255, 4 / 255)
    )


def test_a_typed_default_changes_nothing(digits):
    plain = resolved(digits, method="trades", recipe="authors")
    for name in ("norm", "eps", "steps"):
        assert resolved(digits, method="trades", recipe="authors", **{name: plain[name]}) == plain


def test_auto_is_paper_only_on_cuda_with_a_recipe(digits, monkeypatch):
    assert resolved(digits, preset="auto", device="cpu")["preset"] == "quick"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    cuda = {"preset": "auto", "device": "cuda", "precision": "bf16"}
    assert resolved(digits, **cuda)["preset"] == "paper"
    assert resolved(digits, **cuda, dataset="digits")["preset"] == "quick"
