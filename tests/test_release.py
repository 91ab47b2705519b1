"""What was written against the release at abb93b0, and what it stored, must go on working.

release/abb93b0.zip holds that release's notebooks and examples, and folders that it wrote.
"""

import ast
import json
import runpy
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, contents, python
from record import FINISHED, KILLED, STUDIES, flat, options
from tiny import net

import robustnb as rn
from robustnb.__main__ import parse
from robustnb.data.dataset import split
from robustnb.data.sources import Source
from robustnb.runs import presets

ARCHIVE = zipfile.ZipFile(ROOT / "tests/release/abb93b0.zip")
EXPECTED = json.loads(ARCHIVE.read("expected.json"))
NOTEBOOKS = [name for name in ARCHIVE.namelist() if name.endswith(".ipynb")]


@pytest.fixture(autouse=True)
def _unpacked(_own_folder):
    ARCHIVE.extractall()


def test_its_names_and_flags_are_there():
    assert set(EXPECTED["all"]) <= set(rn.__all__) <= set(vars(rn))
    for command, names in EXPECTED["flags"].items():
        given = dict.fromkeys(names, "at")
        assert parse([command, *(f"--{name}=at" for name in names)])[1] == given


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_its_notebooks_find_their_imports(name):
    cells = [c for c in json.loads(ARCHIVE.read(name))["cells"] if c["cell_type"] == "code"]
    lines = ast.parse("\n".join("".join(cell["source"]) for cell in cells)).body
    imports = [line for line in lines if isinstance(line, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), name, "exec"), found := {})
    assert {alias.asname or alias.name for line in imports for alias in line.names} <= set(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_its_notebooks_run(name):
    report = ["-p", "report_dir", "report"] if "report_dir" in Path(name).read_text() else []
    done = python("-m", "papermill", name, "out.ipynb", *report, IN_TEST="1")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("number", [pytest.param(0, marks=pytest.mark.slow), 1, 2])
def test_its_examples_run(number):
    found = runpy.run_path(f"example_{number}.py", run_name="__main__")
    assert "run" in found or "result" in found


def test_the_formulas_that_its_manual_names_are_there():
    from robustnb.methods import fs, gairat, mart, trades

    named = trades.trades_loss, mart.mart_loss, gairat.gairat_weights, fs.transport_distance
    assert all(map(callable, named))


@pytest.mark.parametrize("method", EXPECTED["steps"])
def test_a_plain_loop_takes_the_steps_that_its_runs_took(method, digits):
    model, train = net(), split(digits, 64, 40, seed=0).train
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    settings = {"eps": 0.1, "steps": 3, "precision": "fp32", **options(method)}
    trainer = rn.Trainer(model, method, optimiser, sample=train, total_steps=4, **settings)
    trainer.set_up(train, 16)
    trainer.prepare()
    for batch in Source(train, 16, shift=1).epoch(0):
        trainer.train_on(batch)
    torch.testing.assert_close(flat(model), EXPECTED["steps"][method], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", FINISHED)
def test_a_finished_run_opens_and_its_command_returns_it(case):
    before, expected = contents("."), EXPECTED["finished"][case]
    run = rn.train(**FINISHED[case])
    assert run.path.name == expected["folder"] and contents(".") == before
    for found in (run, rn.load_run(run.path)):
        assert flat(found.model) == expected["weights"] and len(found.history) == 3
        assert found.results == json.loads((run.path / "results.json").read_text())
        assert found.config == json.loads((run.path / "config.json").read_text())


def test_a_named_folder_keeps_its_settings_when_a_default_changes(monkeypatch):
    quick = presets._quick
    monkeypatch.setattr(presets, "_quick", lambda *given: quick(*given) | {"eps": 0.2, "steps": 5})
    assert rn.train(**FINISHED["run_dir"]).settings.eps == 0.1
    weights = flat(rn.train(**KILLED["run_dir"]).checkpoint("last"))
    torch.testing.assert_close(weights, EXPECTED["killed"]["run_dir"]["weights"], atol=1e-4, rtol=0)
    with pytest.raises(rn.InputError, match="epochs is 3 there and 4 here"):
        rn.train(**FINISHED["run_dir"] | {"epochs": 4})


def test_another_attack_on_its_run_trains_nothing_and_loses_nothing():
    Path("finished/state.pt").unlink()
    before, old = contents("finished"), rn.load_run("finished").results
    run = rn.train(**FINISHED["run_dir"] | {"attacks": "pgd10,cw"})
    assert old["accuracy"]["best"]["pgd10"] == run.results["accuracy"]["best"]["pgd10"]
    assert json.loads(Path("finished/evaluations/results-format-1.json").read_text()) == old
    assert [file.name for file in before if contents("finished")[file] != before[file]] == [
        "results.json"
    ]


@pytest.mark.parametrize("case", KILLED)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(case, capsys):
    run, expected = rn.train(**KILLED[case]), EXPECTED["killed"][case]
    printed = capsys.readouterr().out
    assert run.path.name == expected["folder"] and "Resuming after epoch 1" in printed
    assert list(run.history.epoch) == [1, 2, 3] and "pgd10" in run.results["accuracy"]["last"]
    torch.testing.assert_close(flat(run.checkpoint("last")), expected["weights"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", STUDIES)
def test_a_study_is_found_whole(case):
    name = EXPECTED["studies"][case]
    path = Path(name) if case == "study_dir" else Path("runs", name)
    listed, table = (path / "study.json").read_text(), pd.read_csv(path / "runs.csv")
    before = {run: contents(run) for run in Path("runs").glob("digits-*")}
    study = rn.compare(**STUDIES[case])
    assert study.path == path.absolute() and (path / "study.json").read_text() == listed
    assert {run: contents(run) for run in Path("runs").glob("digits-*")} == before
    pd.testing.assert_frame_equal(pd.read_csv(path / "runs.csv")[[*table]], table)
