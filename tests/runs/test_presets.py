"""Presets are tables: a parameter changes itself, and what is defined from it."""

import json

import pytest
import torch
from helpers import ROOT, blank_data, with_batchnorm

import robustnb as rn
from robustnb.methods.sd import SD
from robustnb.models.networks import Residual, small
from robustnb.runs.build import on_this_machine
from robustnb.runs.config import GENERAL, read_parameters
from robustnb.runs.presets import resolve
from robustnb.studies.grid import configurations


def resolved(peers=(), **given):
    given = {"dataset": "cifar10", "method": "at", "preset": "quick", "device": "cpu"} | given
    return resolve(read_parameters(given), blank_data(given["dataset"]), peers).flat()


def test_every_papers_recipe_is_as_it_was_released():
    """stored/recipes.json has what c849dad resolved, as changes to one common row."""
    recipes = json.loads((ROOT / "tests/stored/recipes.json").read_text())
    newer = {name: parameter.default for name, parameter in GENERAL.items()}  # since that release
    common = newer | {"balance_classes": False} | recipes.pop("common")
    for key, changes in recipes.items():
        dataset, book, method = key.split()
        given = {"dataset": dataset, "recipe": book, "method": method, "preset": "paper"}
        given |= {"device": "cpu", "precision": "fp32", "attack_precision": "same"}
        config = on_this_machine(resolve(read_parameters(given), blank_data(dataset)))
        expected = common | changes | {"dataset": dataset, "method": method}
        if expected.get("sd_k") == "auto":  # SD under another paper's recipe: Table 1's now
            expected |= {name: config.options[name] for name in config.options if "sd_" in name}
            assert config.sd_k != "auto"
        elif "sd" in method.split("+"):
            expected["sd_form"] = "mcr2" if dataset == "svhn" else SD.form
        assert config.changed(cache_dir=None).flat() == expected, key
    assert len(recipes) > 100


def test_quick_takes_one_long_step_and_muon():
    found = resolved()
    assert (found["steps"], found["step_size"]) == (1, pytest.approx(1.25 * 8 / 255))
    assert (found["muon_lr"], found["ema"], found["shift"]) == (0.04, 0.995, 0)


@pytest.mark.parametrize("preset", ["quick", "mini", "fast", "paper", "modern"])
@pytest.mark.parametrize(
    ("given", "follows"),
    [
        ({"eps": 0.0314}, {"step_size", "eval_eps"}),
        ({"eps": "16/255"}, {"step_size", "eval_eps"}),
        ({"norm": "l2"}, {"eps", "step_size", "eval_eps"}),
        ({"eval_eps": 0.05}, set()),
        ({"epochs": 11}, {"validate_every"}),
        ({"steps": 3}, {"step_size", "validate_every"}),
        ({"lr": 0.03}, {"muon_lr"}),
        ({"batch_size": 24}, {"sd_d", "sd_k", "validate_every"}),
    ],
)
def test_a_parameter_changes_only_what_is_defined_from_it(preset, given, follows):
    before, after = (resolved(method="at+sd", preset=preset, **own) for own in ({}, given))
    changed = {name for name in before if before[name] != after[name]}
    assert {*given} <= changed <= {*given, *follows}


@pytest.mark.parametrize("preset", ["quick", "mini", "fast", "paper", "modern"])
@pytest.mark.parametrize("method", ["at+sd", "trades", "nfgsm"])
def test_typing_a_value_that_was_chosen_anyway_changes_nothing(preset, method):
    chosen = resolved(method=method, preset=preset)
    for name in chosen.keys() - {"method", "preset", "model"}:
        assert resolved(method=method, preset=preset, **{name: chosen[name]}) == chosen, name


def test_clipping_can_be_turned_off():
    given = {"preset": "finetune", "weights": "mine.pt"}
    assert (resolved(**given)["clip_norm"], resolved(**given, clip_norm=0)["clip_norm"]) == (1, 0)


@pytest.mark.parametrize(
    "given",
    [
        {"dataset": "svhn"},
        {"train_size": 4999},
        {"model": "preactresnet18"},
        {"weights": "mine.pt"},
    ],
)
def test_quick_keeps_sgd_outside_the_searchs_range(given):
    found = resolved(**given)
    assert (found["steps"], found["muon_lr"], found["ema"]) == (2, 0, None)


def test_a_run_that_sees_each_image_often_is_regularised():
    for found, shift in ((resolved(train_size=10_000), 2), (resolved(preset="fast"), 3)):
        assert (found["shift"], found["muon_decay"], found["muon_lr"]) == (shift, 0.1, 0.02)


def test_only_a_one_step_base_takes_one_step_for_an_hour():
    at, nfgsm = (resolved(preset="fast", method=method) for method in ("at", "nfgsm"))
    assert (at["steps"], nfgsm["steps"]) == (2, 1)
    assert at["epochs"] == nfgsm["epochs"] == 36  # or a study could not compare them


@pytest.mark.parametrize("preset", ["quick", "fast"])
@pytest.mark.parametrize(("method", "steps"), [("trades", 2), ("nfgsm", 1), ("fat", 5)])
def test_other_bases_keep_their_own_attack(preset, method, steps):
    found = resolved(preset=preset, method=method)
    assert (found["method"], found["steps"]) == (method, steps) and found["muon_lr"]
    assert found["step_size"] <= found["eps"]


@pytest.mark.parametrize(("hook", "as_at"), [("loss", True), ("objective", False)])
def test_a_users_base_has_the_recipe_of_at_unless_it_changes_the_attack(hook, as_at):
    rn.register(type("Mine", (rn.Base,), {"name": "mine", hook: lambda self, step: None}))
    assert (resolved(method="mine") == resolved() | {"method": "mine"}) == as_at


def test_auto_gives_sd_a_small_copy_of_its_recipe():
    found = resolved(method="at+sd", preset="auto")
    assert (found["preset"], found["steps"], found["muon_lr"]) == ("mini", 2, 0)
    assert found["augment"] and found["shift"] and found["flip"]
    assert resolved(preset="auto")["preset"] == "quick"


@pytest.mark.parametrize(
    ("device", "methods", "expected"),
    [
        ("cpu", "at,at+sd,at+tart", ("mini", "auto", "small")),
        ("cpu", "at,trades", ("quick", "auto", "small")),
        ("cuda", "at,at+sd,at+tart", ("paper", "sd", "wrn-34-10")),
        ("cuda", "mart,mart+tart,at", ("paper", "tart", "wrn-32-10")),
        ("cuda", "fat,at+sd", ("mini", "auto", "small")),
        ("cuda", "fat,fat+sd", ("mini", "auto", "small")),
    ],
)
def test_the_methods_of_a_study_get_one_recipe(device, methods, expected, monkeypatch):
    monkeypatch.setattr("robustnb.runs.presets.pick_device", lambda _: torch.device(device))
    peers = [row.parts for row in configurations(methods, None, {})]
    for method in methods.split(","):
        found = resolved(peers, method=method, preset="auto")
        assert (found["preset"], found["recipe"], found["model"]) == expected


def test_a_residual_layer_with_no_output_passes_its_input_on():
    blocks = [layer for layer in small((3, 32, 32), 10, 96, 2) if isinstance(layer, Residual)]
    features = torch.randn(4, 96, 8, 8)
    assert len(blocks) == 2 and not torch.equal(blocks[0](features), features)
    torch.nn.init.zeros_(blocks[0][1].weight)
    assert torch.equal(blocks[0](features), features)


def test_the_fast_preset_learns():
    run = rn.train(
        preset="fast",
        epochs=3,
        attacks="pgd10",
        device="cpu",
    )
    assert (run.settings.steps, run.settings.step_size) == (1, 0.125) and run.settings.muon_lr
    assert run.results["accuracy"]["best"]["pgd10"] > 0.7


def test_finetune_gives_a_network_without_batchnorm_a_far_lower_rate():
    data, given = blank_data("own", 1000), {"method": "at", "preset": "finetune"}
    with_norm, without = (
        resolve(given | {"model": f"helpers:{name}"}, data).lr
        for name in ("with_batchnorm", "convolutional")
    )
    assert with_norm == pytest.approx(100 * without)
    assert (
        resolve(given | {"model": "<Sequential>"}, data, network=with_batchnorm()).lr == with_norm
    )
    assert resolve(given | {"model": "helpers:convolutional", "epochs": 1}, data).lr < without / 2
