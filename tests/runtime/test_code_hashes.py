"""Which edits of code make a new run or a new evaluation, and which do not."""

import importlib
import shutil
import threading
from pathlib import Path

import pytest
import torch
from every_method import HELPERS
from helpers import ROOT, TINY, adam, interrupted, python, same_weights, tiny

import robustnb as rn
from robustnb.methods.sd import SD
from robustnb.runs.build import build_run
from robustnb.runtime import code_hashes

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


def folder_of(**given):
    return build_run(TINY | given).folder.path


@pytest.mark.parametrize(
    "change",
    [
        ("flatten(1)", "flatten(1) - 0.5"),
        ("square", "abs"),
        ("0.01", "0.5"),
        ("1.75", "0.5"),
        ("def prepared", "def unused(): pass\ndef prepared"),
    ],
)
def test_any_edit_of_an_imported_module_makes_a_new_run(change, edit, capsys):
    first = tiny(**OWN)
    edit(*change)
    assert tiny(**OWN).path != first.path
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "resume" in line]
    assert first.path.name in line and "tools.py" in line
    with pytest.raises(rn.InputError, match=r"code has changed.*: tools\.py\..*resume"):
        tiny(**OWN, run_dir=first.path)


def test_comments_docstrings_and_layout_do_not_count(edit):
    first = folder_of(**OWN)
    edit("def _flat(x):", '# a note\n\n\ndef _flat(\n    x,\n):\n    """Flatten."""')
    assert folder_of(**OWN) == first


@pytest.mark.parametrize("part", HELPERS)
def test_the_code_of_a_helper_network_counts(part, edit):
    given = {"method": part if part == "lbgat" else f"at+{part}", HELPERS[part]: "mine:net"}
    first = folder_of(**given)
    edit("flatten(1)", "flatten(1) - 0.5")
    assert folder_of(**given) != first


def test_a_value_that_is_set_from_outside_counts(edit, monkeypatch):
    first = folder_of(**OWN)
    monkeypatch.setitem(importlib.import_module("tools").SCALES, "outer", 2)
    assert folder_of(**OWN) != first


def test_an_edit_that_is_not_imported_yet_never_passes_for_the_new_code(edit):
    Path("tools.py").write_text(TOOLS.replace("x.flatten(1)", "2 * x.flatten(1)"))
    with_old_code = folder_of(**OWN)
    edit("x.flatten(1)", "2 * x.flatten(1)")
    assert folder_of(**OWN) != with_old_code


def test_resume_goes_on_under_new_code_and_that_run_is_never_reused(edit):
    interrupted(1, **OWN)
    (path,) = Path("runs").absolute().glob("digits-*")
    edit("0.01", "0.5")
    code = rn.load_run(path).resume().config["code"]
    assert [entry["from_step"] for entry in code] == [0, 4]
    assert folder_of(**OWN) != path
    edit()
    fresh = tiny(**OWN)
    assert fresh.path != path and fresh.name != rn.load_run(path).name
    assert not same_weights(fresh.path, path)
    assert same_weights(tiny(**OWN, run_dir=path, overwrite=True).path, fresh.path)


SCRIPT = """
import torch
SCALE = 2

def scaled(x):
    return SCALE * x

class Net(torch.nn.Sequential):
    def __init__(self, shift):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        self.shift = shift

    def forward(self, x):
        import late
        return late.squash(super().forward(scaled(x) + self.shift)) if "a" in {"a", "b"} else x

torch.manual_seed(0)
model = Net(shift=1)
unused = 1
"""


def test_in_a_script_only_what_the_run_uses_counts(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def folder(old="", new="", squash="x"):
        Path("late.py").write_text(f"def squash(x): return {squash}")
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("late"))
        exec(SCRIPT.replace(old, new), names := {"__name__": "__main__"})
        return folder_of(model=names["model"])

    same = [("unused = 1", "unused = 2"), ("    return SCALE", '    "Scale."\n\n    return SCALE')]
    assert {folder(*change) for change in same} == {folder()}
    changes = [("SCALE = 2", "SCALE = 3"), ("shift=1", "shift=2"), ("SCALE *", "SCALE +")]
    assert len({folder(), folder(squash="x.tanh()"), *(folder(*c) for c in changes)}) == 5


def test_a_closures_values_count():
    makers = [(0.01,), (0.02,), (0.01, torch.optim.SGD)]
    makers += [(0.01, torch.optim.AdamW, betas) for betas in ((0.9, 0.999), (0.0, 0.5))]
    folders = [folder_of(optimiser=adam(*each)) for each in makers]
    assert len({*folders}) == 5 and folder_of(optimiser=adam(0.01)) == folders[0]


def test_what_cannot_be_hashed_is_never_reused(capsys):
    lock = threading.Lock()

    def optimiser(model):
        with lock:
            return torch.optim.SGD(model.parameters(), 0.1)

    assert tiny(optimiser=optimiser).path != tiny(optimiser=optimiser).path
    assert "cannot hash the optimiser" in capsys.readouterr().out


def test_a_method_that_is_patched_in_a_notebook_makes_a_new_run(monkeypatch):
    first, base = folder_of(method="at+sd"), folder_of(method="at")
    monkeypatch.setattr(SD, "penalty", lambda self, step: None)
    assert folder_of(method="at+sd") != first and folder_of(method="at") == base
    monkeypatch.setattr(rn.Trainer, "train_on", lambda self, batch: {})
    assert folder_of(method="at") != base


def test_a_teachers_mode_and_a_recurrent_layer_are_hashed():
    teacher = torch.nn.Sequential(torch.nn.LSTM(2, 2), torch.nn.Dropout())

    def optimiser(model):
        return teacher and torch.optim.SGD(model.parameters(), 0.1)

    first = folder_of(optimiser=optimiser)
    assert folder_of(optimiser=optimiser) == first
    teacher.eval()
    assert folder_of(optimiser=optimiser) != first


def test_a_module_that_is_only_held_or_passed_on_counts(edit):
    Path("front.py").write_text("from tools import prepared")
    front = importlib.import_module("front")

    def optimiser(model, held=front):
        return torch.optim.SGD(model.parameters(), 0.1)

    first = folder_of(optimiser=optimiser)
    edit("flatten(1)", "flatten(1) - 0.5")
    assert folder_of(optimiser=optimiser) != first


def test_a_figure_is_not_reused_under_other_code(edit, attacked, monkeypatch):
    run = tiny(**OWN)
    spec, source = code_hashes._sources["robustnb.evaluation.runner"]
    monkeypatch.setitem(
        code_hashes._sources, "robustnb.evaluation.runner", (spec, source + b"x = 1")
    )
    attacked.clear()
    assert tiny(**OWN).path == run.path and attacked

    edit("x.flatten(1)", "1 - x.flatten(1)")
    resumed = rn.load_run(run.path).resume().results["accuracy"]["best"]
    assert resumed == rn.load_run(run.path).evaluate().accuracy != run.results["accuracy"]["best"]


STUDY = """
import robustnb as rn
study = rn.compare("at,at+sd", "0", model="mlp", epochs=1, train_size=64, attacks="none")
print("RUNS", *study.runs.run)
"""


@pytest.mark.slow
def test_editing_sd_retrains_its_runs_and_leaves_its_bases():
    """Each process has another hash seed, so this also shows that a name does not depend on it."""
    library = shutil.copytree(ROOT / "robustnb", "robustnb")
    before = python("-c", STUDY, PYTHONHASHSEED="1").stdout.partition("RUNS")[2].split()
    chapter = Path(library, "methods/sd.py")
    start, end = chapter.read_text().split("return weight * self.")
    chapter.write_text(f"{start}return 3 * weight * self.{end}")
    printed, _, after = python("-c", STUDY, PYTHONHASHSEED="2").stdout.partition("RUNS")
    assert [a == b for a, b in zip(before, after.split(), strict=True)] == [True, False]
    assert "robustnb/methods/sd.py" in printed and before[1] in printed


def test_no_stored_or_half_done_evaluation_outlives_an_edit(edit, short_search):
    path = rn.train(**TINY | OWN | {"train_size": 600, "eval_size": 50}).path
    honest = rn.load_run(path).evaluate().accuracy
    edit("flatten(1)", "flatten(1).detach()")  # the same logits, and no gradient
    with pytest.warns(rn.RobustnessWarning):
        masked = rn.load_run(path).evaluate().accuracy
    assert masked["fgsm"] == masked["clean"] == honest["clean"] > honest["fgsm"]
