"""Parameters from a YAML file, or from a run's config.json."""

import sys
from pathlib import Path

import pytest
import yaml
from helpers import TINY, blank_data, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs.build import build_run
from robustnb.runs.config import read_parameters
from robustnb.runs.config_files import with_config_file
from robustnb.runs.presets import resolve
from robustnb.runs.request import read_request
from robustnb.runtime.files import write_json

RECIPE = """# A recipe
method: at+sd
lr: 1e-2
eps: 8/255
seed: 010
augment: off
attacks: [fgsm, pgd10]
weight-decay: 0
schedule: 0.5:0.1
ema:
"""
TYPED = {"method": "at+sd", "lr": 0.01, "eps": 8 / 255, "seed": 10, "augment": False}
TYPED |= {"attacks": "fgsm,pgd10", "weight_decay": 0, "schedule": "0.5:0.1"}


def config_of(file=None, **keywords):
    return build_run(read_request(keywords, file)).training.config


@pytest.mark.parametrize(
    "saved",
    [{}, {"newline": "\r\n"}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16"}],
    ids=str,
)
def test_a_recipe_means_what_its_keywords_would(saved):
    Path("recipe.yaml").write_text(RECIPE, **saved)
    assert config_of("recipe.yaml") == config_of(**TYPED)
    assert config_of("recipe.yaml", seed=1, lr=None) == config_of(**TYPED | {"seed": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "NAME: VALUE"),
        ("lr = 0.1", "NAME: VALUE"),
        ("lr: 0.1\nlr: 0.2", "lr twice"),
        ("batch-size: 8\nbatch_size: 16", "batch_size twice"),
        ("epoch: 3", "Did you mean 'epochs'"),
        ("lr: 0,1", "lr cannot be"),
        ("lr: [0.1", "recipe.yaml"),
        ("a: &a [1, 2]\nb: [*a, *a]", "alias"),
        ("model: !!python/object/apply:os.getcwd []", "Unknown model"),
    ],
)
def test_a_bad_recipe_is_refused_in_words(text, message):
    Path("recipe.yaml").write_text(text)
    with pytest.raises(rn.InputError, match=message):
        rn.train(config="recipe.yaml")


def test_a_runs_config_json_is_that_run_again():
    run = tiny(method="at+sd+tiny:Pairing", precision=None, lr=0.05)
    file = run.path / "config.json"
    assert rn.train(config=file).path == run.path
    copy = rn.train(config=file, seed=1).path / "config.json"
    other = config_of(copy, eps=0.2, batch_size=64)
    assert config_of(copy, preset="fast").steps == 1 != run.settings.steps
    assert (other.lr, other.eval_eps) == (0.05, 0.2)
    assert (other.step_size, other.sd_k) == (2 * run.settings.step_size, 2 * run.settings.sd_k)
    assert config_of(file, method="trades").options.keys() == {"trades_beta", "trades_noise"}


def flat(parameters):
    given = read_parameters(parameters)
    return resolve(given, blank_data(given["dataset"])).flat()


@pytest.mark.parametrize(
    ("typed", "change"),
    [
        ({}, {"epochs": 2}),
        ({}, {"steps": 10}),
        ({}, {"val_size": 100}),
        ({}, {"track_geometry": True}),
        ({"method": "at+sd"}, {"accumulate": 2}),
        ({"method": "at+sd"}, {"sd_form": "rate"}),
        ({"method": "at+helpers:Wider"}, {"batch_size": 32}),
        ({"dataset": "mnist"}, {"norm": "l2"}),
        ({"preset": "modern"}, {"cutmix": 1}),
    ],
)
def test_a_change_to_a_stored_run_gives_what_a_new_command_would(typed, change):
    typed = {"dataset": "cifar10", "method": "at", "preset": "mini", "device": "cpu"} | typed
    record = tiny().record | {"given": typed, "settings": flat(typed)}
    write_json(Path("config.json"), record)
    assert flat(with_config_file("config.json", change)) == flat(typed | change)


def test_a_stored_calibration_stays_one_at_another_batch_size():
    run = tiny(method="at+sd", sd_d="auto", sd_k="auto")
    chosen = run.record | {"given": {"method": "at+sd"}}  # as when that was the default
    write_json(Path("config.json"), chosen)
    assert config_of("config.json", batch_size=64).sd_k == "auto"


def test_the_command_line_takes_a_file_for_a_study():
    rows = {"plain": "at", "mine": {"method": "at+tiny:Pairing", "pairing_weight": 0.2}}
    Path("study.yaml").write_text(
        yaml.dump(TINY | {"methods": rows, "seeds": [0, 1], "model": "mlp"})
    )
    assert main(["compare", "--config=study.yaml", "--seeds=3", "--study-dir=study"]) == 0
    assert {*rn.load_study("study").finished} == {("plain", 3), ("mine", 3)}


def test_code_inside_a_received_folder_needs_trust(monkeypatch):
    config = (run := tiny(model="helpers:convolutional", run_dir="received")).config
    Path("received/sly.py").write_text(
        "open('ran', 'w').close()\nfrom helpers import convolutional"
    )
    config["settings"]["model"] = "received.sly:convolutional"
    write_json(run.path / "config.json", config)
    monkeypatch.setattr(sys, "path", [*sys.path])
    line = ["evaluate", "--run-dir=received", "--attacks=none"]
    assert main(line) == 2 and not Path("ran").exists()
    assert main([*line, "--trust-code"]) == 0 and Path("ran").exists()
