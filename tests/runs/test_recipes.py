"""The papers' recipes."""

import pytest
import torch

from robustnb.methods.sd import TABLE_1
from robustnb.runs.config import read_parameters
from robustnb.runs.presets import resolve
from robustnb.training.optimisers import read_schedule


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


def test_auto_is_paper_only_on_cuda_with_a_recipe(digits, monkeypatch):
    assert resolved(digits, preset="auto", device="cpu")["preset"] == "quick"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("robustnb.runtime.device._require_kernels", lambda _: None)
    cuda = {"preset": "auto", "device": "cuda", "precision": "bf16"}
    assert resolved(digits, **cuda)["preset"] == "paper"
    assert resolved(digits, **cuda, dataset="digits")["preset"] == "quick"


def test_a_typed_default_changes_nothing(digits):
    plain = resolved(digits, method="trades", recipe="authors")
    for name in ("norm", "eps", "steps"):
        assert resolved(digits, method="trades", recipe="authors", **{name: plain[name]}) == plain
