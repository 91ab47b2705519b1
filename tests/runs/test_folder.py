"""The run folder: its contract, and what happens when things go wrong."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    contents,
    held_by_another,
    interrupted,
    same_weights,
    tiny,
)

import robustnb as rn
from robustnb.__main__ import main
from robustnb.plots.pages import write_run_report
from robustnb.plots.section import write_section
from robustnb.runs.evaluate_models import evaluate_models


def test_the_folder_holds_what_is_documented(digits):
    run = tiny(method="at+sd", attacks="fgsm,pgd20", eval_size=100)
    assert run.path.parent == Path("runs").absolute() and run.path.name.startswith("digits-at+sd-")
    config, results = (
        json.loads((run.path / f"{n}.json").read_text()) for n in ("config", "results")
    )
    assert config["format"] == results["format"] == 3 and config["settings"]["sd_gamma"] == 0.5
    assert [config["data"][split] for split in ("train", "validation", "test")] == [128, 40, 100]
    assert {"epoch", "train_seconds", "loss", "lr", "train_robust", "val_clean"} <= {*run.history}
    assert results["evaluation"]["best"]["samples"]["pgd20"] == 100
    for which in ("best", "last"):
        guesses = rn.load_run(run.path).checkpoint(which)(digits.test_images[:100] / 255).argmax(1)
        accuracy = results["accuracy"][which]
        assert accuracy["clean"] == (guesses == digits.test_labels[:100]).sum().item() / 100
        assert accuracy["worst"] <= min(accuracy["fgsm"], accuracy["pgd20"])


def test_a_finished_run_is_returned_untouched(monkeypatch):
    before = contents((run := tiny()).path)
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    assert tiny().path == run.path and contents(run.path) == before


@pytest.mark.parametrize(
    "change", [{"lr": 0.05}, {"seed": 1}, {"method": "trades"}, {"image_size": 9}]
)
def test_a_folder_with_other_settings_is_refused_untouched(change):
    before = contents(tiny(run_dir="run").path)
    with pytest.raises(rn.InputError, match=f"different settings.*{next(iter(change))}"):
        tiny(run_dir="run", **change)
    assert contents(Path("run").absolute()) == before


def test_a_folder_of_other_files_is_refused():
    Path("thesis").mkdir()
    Path("thesis/results.json").write_text("mine")
    with pytest.raises(rn.InputError, match="holds other files"):
        tiny(run_dir="thesis")
    assert [file.read_text() for file in Path("thesis").iterdir()] == ["mine"]


def test_a_folder_in_use_is_refused(monkeypatch):
    interrupted(1, run_dir="run")
    with held_by_another(run_dir="run"):
        before = contents("run")[Path("run/state.pt")]
        with pytest.raises(rn.InputError, match="in use by another process"):
            tiny(run_dir="run")
    assert contents("run")[Path("run/state.pt")] == before


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    interrupted(1, run_dir="run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state\.pt.*No space"):
        patch.setattr(torch, "save", fill_the_disk)
        tiny(run_dir="run")
    assert len(rn.load_run("run").history) == 1
    assert same_weights(tiny(run_dir="run").path, tiny(run_dir="whole").path)


@pytest.mark.parametrize("name", ["state.pt", "config.json", "best.safetensors"])
def test_a_truncated_file_is_named(name, monkeypatch):
    interrupted(1, run_dir="run")
    (file := Path("run", name)).write_bytes(file.read_bytes()[:200])
    with pytest.raises(rn.InputError, match=name):
        _ = rn.load_run("run").model if name.startswith("best") else tiny(run_dir="run")


def test_a_newer_format_is_refused():
    config = (run := tiny()).config | {"format": 4}
    (run.path / "config.json").write_text(json.dumps(config))
    with pytest.raises(rn.InputError, match="format 4"):
        rn.load_run(run.path)


def test_a_warning_about_the_data_is_stored_with_the_figures(digits):
    images, labels = digits.train.take(slice(300))
    np.savez("d.npz", x_train=images, y_train=labels, x_test=images[:50], y_test=labels[:50])
    study = rn.compare("at", "0,1", dataset="d.npz", **TINY)
    evaluated = evaluate_models(run_dir=study.finished["at", 0].path, attacks="none")
    run = rn.load_run(study.finished["at", 1].path)
    assert any("Left out 50 of 300 training images" in text for text in run.results["warnings"])
    pages = [study.path / "README.md", write_run_report(run, "run", {})]
    for page in (*pages, write_section(evaluated, "evaluation")):
        assert page.read_text().count("Left out 50 of 300 training images") == 1


def test_a_run_opens_with_a_few_lines(capsys):
    tiny(method="at+tart", tart_fit_steps=20_000)
    opening = capsys.readouterr().out.partition("Expected time")[0]
    assert "tart_fit_steps=20000" in opening and opening.count("=") < 20


def test_runs_are_listed_with_what_varies(capsys):
    done = tiny(lr=0.05, attacks="fgsm")
    interrupted(1, method="at+sd", attacks="fgsm")
    Path("runs/broken").mkdir(), Path("runs/broken/config.json").write_text("{")
    table = rn.list_runs("runs")
    assert table.state.tolist() == ["finished", "epoch 1 of 2", "damaged"]
    assert table.worst[0] == done.results["accuracy"]["best"]["worst"]
    assert [*table] == ["folder", "dataset", "method", "state", "clean", "worst", "under", "lr"]
    assert table.under[0] == "fgsm (n=359)"
    assert main(["runs"]) == 0 and f"runs/{done.path.name} " in capsys.readouterr().out
    assert main(["list", "runs"]) == 2 and "robustnb runs" in capsys.readouterr().err


RUN = {"model": "mlp", "attacks": "fgsm", "eval_size": 20}
FILES = ["config.json", "history.csv", "best.safetensors", "last.safetensors", "state.pt"]


def zero_the_middle(file):
    content, third = bytearray(file.read_bytes()), file.stat().st_size // 3
    content[third : 2 * third] = bytes(third)
    file.write_bytes(content)


DAMAGE = {
    "deleted": Path.unlink,
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "other content": lambda file: file.write_text("{}"),
    "partly zeroed": zero_the_middle,
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    home = tmp_path_factory.mktemp("originals")
    interrupted(1, **RUN, run_dir=home / "unfinished")
    tiny(**RUN, run_dir=home / "finished")
    return home


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("state", "name"),
    [(state, name) for state in ("unfinished", "finished") for name in FILES]
    + [("finished", "results.json"), ("finished", "evaluations/*.json")],
)
def test_a_damaged_run_is_repaired_or_refused(state, name, damage, originals):
    whole, folder = (
        rn.load_run(originals / "finished"),
        Path(shutil.copytree(originals / state, "run")),
    )
    DAMAGE[damage](next(folder.glob(name)))
    before = {file: content for file, (content, _) in contents(folder).items()}
    try:
        run = tiny(**RUN, run_dir=folder)
    except rn.InputError as error:
        assert name in str(error) and name in ("config.json", "state.pt", "best.safetensors")
        assert all(file.read_bytes() == content for file, content in before.items())
        return
    assert all(same_weights(run.path, whole.path, which) for which in ("best", "last"))
    assert run.history.loss.equals(whole.history.loss)
    assert run.results["accuracy"] == whole.results["accuracy"]
    assert run.evaluate().accuracy == whole.results["accuracy"]["best"]
