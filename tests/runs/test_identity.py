"""What makes a new run, and what does not."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import adam, convolutional, interrupted, same_weights, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.methods.catalogue import PARTS
from robustnb.runs import presets


def test_a_run_on_a_dataset_object_is_given_it_again(digits):
    path = tiny(dataset=(mine := replace(digits, name="mine"))).path
    with pytest.raises(rn.InputError, match="dataset=that_one"):
        rn.load_run(path).evaluate("fgsm")
    with pytest.raises(rn.InputError, match="has changed"):
        rn.load_run(path, dataset=replace(mine, test_labels=9 - mine.test_labels)).evaluate("fgsm")
    assert "fgsm" in rn.load_run(path, dataset=mine).evaluate("fgsm").accuracy


def test_a_named_run_takes_what_is_left_out_from_its_folder(monkeypatch):
    interrupted(1, method="trades+sd", seed=2, run_dir="run")
    whole = tiny(method="trades+sd", seed=2, run_dir="whole")
    quick = presets._TABLES["quick"]
    monkeypatch.setitem(presets._TABLES, "quick", lambda s: quick(s) | {"lr": 0.3, "ema": 0.9})
    assert same_weights(rn.train(run_dir="run").path, whole.path)
    for given in ({"lr": 0.3}, {"preset": "fast"}, {"sd_gamma": 0.1}):
        with pytest.raises(rn.InputError, match="different settings"):
            rn.train(run_dir="run", **given)


def test_a_default_name_follows_the_values_and_not_what_was_typed(monkeypatch):
    path, quick = tiny().path, presets._TABLES["quick"]
    monkeypatch.setitem(presets._TABLES, "quick", lambda s: quick(s) | {"lr": 0.3})
    assert tiny(lr=0.1).path == path != tiny().path


def test_resume_needs_only_the_folder():
    start = tiny(model="helpers:with_batchnorm", run_dir="start").path
    given = {"model": "helpers:with_batchnorm", "weights": start, "method": "at+tiny:Pairing"}
    whole = tiny(**given, run_dir="whole")
    interrupted(1, **given, run_dir="run")
    shutil.rmtree(start)
    del PARTS["pairing"]
    assert main(["resume", shutil.move("run", "moved")]) == 0
    assert same_weights("moved", whole.path)


def test_a_run_of_python_objects_is_given_them_again(digits):
    given = {"model": convolutional(), "dataset": replace(digits, name="mine")}
    whole = tiny(**given, optimiser=adam(0.01), run_dir="whole")
    interrupted(1, **given, optimiser=adam(0.01), run_dir="run")
    with pytest.raises(rn.InputError, match="model and optimiser and dataset again"):
        rn.load_run("run").resume()
    run = rn.load_run("run", convolutional(), given["dataset"]).resume(optimiser=adam(0.01))
    assert same_weights(run.path, whole.path) and len(run.config["code"]) == 1


@pytest.mark.parametrize("run_dir", [None, "run"])
@pytest.mark.parametrize("bf16_first", [False, True])
def test_a_run_moves_between_machines(run_dir, bf16_first, monkeypatch, capsys):
    given = {"model": "mlp", "precision": "auto", "run_dir": run_dir}
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16_first)
    interrupted(1, **given)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not bf16_first)
    assert tiny(**given).settings.precision == ("bf16" if bf16_first else "fp32")
    assert "Resuming after epoch 1" in capsys.readouterr().out


def test_a_run_records_the_commit():
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    git("init", "--quiet"), git("commit", "--quiet", "--allow-empty", "-m", "First")
    assert tiny().config["code"][0]["commit"] == git("rev-parse", "HEAD")
