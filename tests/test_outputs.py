"""An output belongs to whatever made it."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from helpers import ROOT, TINY, contents, interrupted, same_weights, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.plots.pages import write_run_report

RUN = {"model": "mlp", "attacks": "fgsm", "eval_size": 50}


@pytest.fixture
def runs():
    return [tiny(**RUN, lr=lr, run_dir=name) for name, lr in (("a", 0.1), ("b", 0.01))]


@pytest.mark.parametrize("name", ["best.safetensors", "last.safetensors", "results.json"])
def test_another_runs_file_is_refused_and_kept(name, runs):
    shutil.copy(f"b/{name}", "a")
    before, run = contents("a"), rn.load_run("a")
    with pytest.raises(rn.InputError, match=f"{name} was written by another run"):
        rn.train(run_dir="a")
    with pytest.raises(rn.InputError, match=name):
        _ = run.model, run.checkpoint("last"), run.results
    assert contents("a") == before


def test_another_runs_state_or_history_is_never_taken(runs):
    interrupted(1, **RUN, run_dir="c")
    shutil.copy("b/state.pt", "c")
    with pytest.raises(rn.InputError, match=r"state\.pt was written by another run"):
        rn.train(run_dir="c")
    own = runs[0].history
    shutil.copy("b/history.csv", "a")
    assert rn.train(run_dir="a").history.equals(own)


def test_overwrite_replaces_another_run_and_nothing_else(runs):
    Path("a/evaluations/notes.txt").write_text("Mine.")
    run = tiny(**RUN, lr=0.01, run_dir="a", overwrite=True)
    assert same_weights("a", "b") and run.results["accuracy"] == runs[1].results["accuracy"]
    names = [{file.name for file in Path(name, "evaluations").glob("*.json")} for name in "ab"]
    assert Path("a/evaluations/notes.txt").read_text() == "Mine." and names[0] == names[1]
    before = contents("a")
    tiny(**RUN, lr=0.01, run_dir="a", overwrite=True)
    with pytest.raises(rn.InputError, match="weights that this run starts from"):
        tiny(**RUN, weights="a", run_dir="a", overwrite=True)
    assert contents("a") == before


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt2", "model.pt"])
def test_an_export_replaces_only_its_own_runs(name, runs):
    for _ in range(2):
        first = runs[0].export(name, weights_only=name == "model.pt").read_bytes()
    with pytest.raises(rn.InputError, match=r"exists.*overwrite"):
        runs[1].export(name)
    assert Path(name).read_bytes() == first
    assert main(["export", "--run-dir=b", f"--output={name}", "--overwrite"]) == 0
    Path("plain").touch()
    assert Path(name).read_bytes() != first
    assert stat.S_IMODE(os.stat(name).st_mode) == stat.S_IMODE(os.stat("plain").st_mode)


def test_a_runs_report_replaces_only_its_own(runs):
    Path("mine").mkdir(), Path("mine/results.json").write_text('{"format": 1}')
    write_run_report(runs[0], "report", {})
    before = contents(".")
    for folder in ("a", "mine", "report"):
        with pytest.raises(rn.InputError, match="overwrite"):
            write_run_report(runs[1], folder, {})
    assert contents(".") == before
    write_run_report(runs[0], "report", {})
    assert "--lr 0.01" in write_run_report(runs[1], "report", {}, overwrite=True).read_text()


def test_an_evaluations_report_may_grow_but_not_change_its_subject(runs):
    line = ["evaluate", "--report-dir=report", "--eval-size=20", "--budgets=none"]
    assert main([*line, "--run-dir=a", "--attacks=fgsm"]) == 0
    assert main([*line, "--run-dir=a", "--attacks=fgsm,pgd5"]) == 0
    before = contents("report")
    assert main([*line, "--run-dir=b", "--attacks=fgsm,pgd5"]) == 2 and contents("report") == before
    assert main([*line, "--run-dir=b", "--attacks=fgsm", "--overwrite"]) == 0
    assert "--run-dir b --attacks fgsm" in Path("report/README.md").read_text()


def test_another_study_is_refused_or_leaves_no_plot_of_the_first():
    given = TINY | RUN | {"seeds": "0", "study_dir": "study"}
    rn.compare("at,at+awp", **given)
    Path("study/mine.png").write_text("Mine.")
    (tiny(**RUN, method="mart").path / "config.json").write_text("damaged")
    before = contents(".")
    for methods in ("trades", "trades,mart"):
        with pytest.raises(rn.InputError, match="another study"):
            rn.compare(methods, **given)
    with pytest.raises(rn.InputError, match="another study"):
        rn.compare("at,at+awp", **given | {"attacks": "none"})
    assert contents(".") == before
    rn.compare("trades", **given, overwrite=True)
    assert {file.name for file in Path("study").glob("*.png")} == {"mine.png", "tradeoff.png"}


def test_a_chapter_leaves_a_users_plot_alone():
    Path("figures").mkdir(), Path("figures/risk-bound.png").write_text("Mine.")
    notebook, names = json.loads((ROOT / "nbs/32_risk_bound.ipynb").read_text()), {"In": []}
    with pytest.raises(rn.InputError, match=r"risk-bound\.png"):
        for cell in (cell for cell in notebook["cells"] if cell["cell_type"] == "code"):
            exec("".join(cell["source"]), names)
            names |= {"trials": 10, "report_dir": "figures"}
    assert Path("figures/risk-bound.png").read_text() == "Mine."


def test_a_read_only_run_is_evaluated_without_storing_and_not_trained(runs, monkeypatch):
    interrupted(1, **RUN, run_dir="c")
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # root may write anywhere
    before = contents(".")
    assert "pgd6" in rn.load_run("a").evaluate("pgd6").accuracy and rn.train(run_dir="a").results
    with pytest.raises(rn.InputError, match="Cannot write"):
        rn.load_run("c").resume()
    assert contents(".") == before


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("README.md", "evaluate --run-dir={} --report-dir=mine"),
        ("accuracy.png", "evaluate --run-dir={} --report-dir=mine"),
        ("x.npz", "evaluate --run-dir={} --examples=mine/x.npz"),
        ("runs.csv", "compare --study-dir=mine"),
        ("README.md", "benchmark --report-dir=mine"),
        ("notes.txt", "train --run-dir=mine"),
        ("model.onnx", "export --run-dir={} --output=mine/model.onnx"),
    ],
)
def test_a_users_file_is_refused_before_any_work(name, line, trained, monkeypatch, capsys):
    Path("mine").mkdir(), Path("mine", name).write_text("Mine.")
    before = contents(".")
    monkeypatch.setattr("robustnb.evaluation.runner.AttackRunner.attack", None)
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    assert main(line.format(trained.path).split()) == 2
    assert contents(".") == before and "mine" in capsys.readouterr().err
