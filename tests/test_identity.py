"""What makes a new run, what does not, and the evaluations that are stored beside one."""

import importlib
import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import TINY, contents, interrupted, tiny

import robustnb as rn
from robustnb.evaluation import suite
from robustnb.runs import presets


@pytest.fixture
def attacked(monkeypatch):
    """The attack and the first row of each batch, other than those of the sanity checks."""
    attack, seen = suite.Suite.attack, []

    def counted(self, name, clean, labels, batch=None):
        seen.extend([(name, batch)] * (batch is not None and not name.startswith("clean")))
        return attack(self, name, clean, labels, batch or 0)

    monkeypatch.setattr(suite.Suite, "attack", counted)
    return seen


def test_other_attacks_and_more_images_cost_only_what_is_new(monkeypatch, attacked):
    first = tiny(epochs=1, attacks="fgsm", eval_size=64)
    (first.path / "state.pt").unlink()
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    second = tiny(epochs=1, attacks="fgsm,cw", eval_size=100)
    assert attacked == [("fgsm", 0), ("fgsm", 64), ("cw", 0), ("cw", 64)]
    assert (
        second.path == first.path and first.results["evaluation"]["best"]["samples"]["fgsm"] == 64
    )
    opened = rn.load_run(first.path)
    assert opened.results == second.results and opened.settings.attacks == "fgsm,cw"
    assert tiny(epochs=1, attacks="fgsm", eval_size=64).results == first.results


def test_a_runs_evaluation_is_stored_and_equals_a_direct_one(digits, monkeypatch):
    run = tiny(eval_size=50)
    results, given = run.results, {"attacks": "pgd10", "eps": 0.05, "restarts": 2}
    found = run.evaluate(checkpoint="last", **given)
    direct = rn.evaluate(run.checkpoint("last"), *digits.test, eval_size=50, batch_size=64, **given)
    monkeypatch.setattr("robustnb.runs.run.evaluate", None)
    monkeypatch.setattr("robustnb.runs.run.load_dataset", None)
    before, again = contents(run.path), rn.load_run(run.path).evaluate(checkpoint="last", **given)
    for result in (found, again):
        torch.testing.assert_close(result.survived, direct.survived)
        assert result.by_class().equals(direct.by_class())
    assert contents(run.path) == before and rn.load_run(run.path).results == results


def test_a_run_on_a_dataset_object_is_given_it_again(digits):
    path = tiny(dataset=(mine := replace(digits, name="mine"))).path
    with pytest.raises(rn.InputError, match="dataset=that_one"):
        rn.load_run(path).evaluate("fgsm")
    with pytest.raises(rn.InputError, match="has changed"):
        rn.load_run(path, dataset=replace(mine, test_labels=9 - mine.test_labels)).evaluate("fgsm")
    assert "fgsm" in rn.load_run(path, dataset=mine).evaluate("fgsm").accuracy


def test_a_strengthened_attack_never_returns_its_old_figure(monkeypatch):
    given = {"attacks": "pgd10", "train_size": 400, "model": "mlp"}
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for module in ("suite", "evaluate"):
            patch.setattr(f"robustnb.evaluation.{module}.definition", lambda *_: [])
        weak = tiny(**given).results["accuracy"]["best"]["pgd10"]
    assert tiny(**given).results["accuracy"]["best"]["pgd10"] < weak - 0.1


def test_a_named_run_outlives_a_change_of_default(monkeypatch, capsys):
    interrupted(1, run_dir="run")
    tiny(run_dir="chosen", lr=0.1)
    quick = presets._quick
    monkeypatch.setattr(presets, "_quick", lambda *given: quick(*given) | {"lr": 0.3})
    assert tiny(run_dir="run").history.lr.equals(rn.load_run("chosen").history.lr)
    assert "in place of today's defaults: lr=0.1" in capsys.readouterr().out
    for given in ({"run_dir": "chosen"}, {"run_dir": "run", "preset": "fast"}):
        with pytest.raises(rn.InputError, match="different settings"):
            tiny(**given)


def test_a_default_name_is_found_by_its_values(monkeypatch):
    path, quick = tiny().path, presets._quick
    config = json.loads((path / "config.json").read_text())
    del config["settings"]["muon_decay"]  # as if it were older than that parameter
    (path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(presets, "_quick", lambda *given: quick(*given) | {"lr": 0.3})
    assert tiny(lr=0.1).path == path != tiny().path


@pytest.mark.parametrize("run_dir", [None, "run"])
@pytest.mark.parametrize("bf16_first", [False, True])
def test_a_run_moves_between_machines(run_dir, bf16_first, monkeypatch, capsys):
    given = {"model": "mlp", "precision": "auto", "run_dir": run_dir}
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16_first)
    interrupted(1, **given)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not bf16_first)
    assert tiny(**given).settings.precision == ("bf16" if bf16_first else "fp32")
    assert "Resuming after epoch 1" in capsys.readouterr().out


MINE = """
from torch import nn
import robustnb as rn
import tools

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(tools.prepared(x))

def net():
    return Net(nn.Linear(64, 10))

class Penalty(rn.AddOn):
    name = "penalty"
    def penalty(self, step):
        return tools.weighted(step.output.logits)
"""
TOOLS = """
import torch
from argparse import Namespace
WEIGHT, SCALES, EXTRA, SHAPE = 0.01, {"outer": 1.25}, Namespace(inner=1.75), torch.square

def _flat(x):
    return x.flatten(1)

def prepared(x):
    return _flat(x)

@torch.enable_grad()
def weighted(logits):
    return WEIGHT * SCALES["outer"] * SHAPE(EXTRA.inner * logits).mean()
"""


@pytest.fixture
def edit(monkeypatch):
    """Writes the user's two files, with a change, and loads them as a new process would."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def write(old="", new=""):
        for name, text in (("tools", TOOLS), ("mine", MINE)):
            Path(f"{name}.py").write_text(text.replace(old, new))
            importlib.invalidate_caches()
            importlib.reload(importlib.import_module(name))

    write()
    return write


OWN = {"model": "mine:net", "method": "at+mine:Penalty", "attacks": "fgsm"}


@pytest.mark.parametrize(
    "change", [("flatten(1)", "flatten(1) - 0.5"), ("square", "abs"), (").mean", ").sum")]
)
def test_editing_a_function_that_is_called_makes_a_new_run(change, edit):
    first = tiny(**OWN)
    edit(*change)
    assert tiny(**OWN).path != first.path
    with pytest.raises(rn.InputError, match=r"code has changed.*another run_dir"):
        tiny(**OWN, run_dir=first.path)
    edit("def prepared", "def mean(): pass\ndef prepared")
    assert tiny(**OWN).path == first.path


@pytest.mark.parametrize(
    ("name", "value"), [("WEIGHT", "0.01"), ("outer", "1.25"), ("inner", "1.75")]
)
def test_editing_a_constant_is_remarked_on(name, value, edit, capsys):
    first = tiny(**OWN)
    assert tiny(**OWN).path == first.path and "code has changed" not in capsys.readouterr().out
    edit(value, "0.5")
    assert tiny(**OWN).path == first.path and f"{name} had another" in capsys.readouterr().out
    rn.compare(OWN["method"], "0", **TINY | {"model": OWN["model"], "attacks": "fgsm"})
    assert f"{name} had another" in capsys.readouterr().out


def test_no_stored_or_half_done_evaluation_outlives_an_edit(edit):
    path = rn.train(**TINY | OWN | {"train_size": 600}).path
    honest = rn.load_run(path).evaluate().accuracy
    edit("flatten(1)", "flatten(1).detach()")  # the same logits, and no gradient
    with pytest.warns(rn.RobustnessWarning):
        masked = rn.load_run(path).evaluate().accuracy
    assert masked["fgsm"] == masked["clean"] == honest["clean"] > honest["fgsm"]
