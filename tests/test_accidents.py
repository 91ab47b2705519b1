"""Damage is repaired or put in words, and nobody else's file is replaced."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import TINY, contents, flags, interrupted, same_weights, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runtime.files import write_json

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


def test_one_damaged_run_does_not_stop_a_studys_report():
    study = rn.compare("at", "0,1", **TINY | RUN)
    (study.finished["at", 1].path / "last.safetensors").unlink()
    (study.finished["at", 1].path / "state.pt").unlink()
    again = rn.compare("at", "0,1", **TINY | RUN)
    assert [*again.finished] == [("at", 0)]
    assert "has lost last.safetensors" in (again.path / "README.md").read_text()


def test_divergence_in_the_last_step_is_reported_like_any_other(monkeypatch):
    step = rn.Trainer.train_on

    def blows_up(trainer, batch):
        notes = step(trainer, batch)
        if trainer.steps_taken == trainer.total_steps:
            trainer.model[-1].weight.data.fill_(torch.inf)
        return notes

    monkeypatch.setattr(rn.Trainer, "train_on", blows_up)
    with pytest.raises(FloatingPointError, match="step 4 of epoch 2"):
        tiny(**RUN, run_dir="run")
    assert rn.load_run("run").evaluate().accuracy["clean"] > 0.1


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


def test_two_writers_of_one_file_both_end():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_json(Path("shared.json"), [n] * 100), range(100)))
    assert len({*json.loads(Path("shared.json").read_text())}) == 1 == len([*Path().iterdir()])


def test_code_inside_a_received_folder_needs_trust(monkeypatch):
    config = (run := tiny(model="helpers:convolutional", run_dir="received")).config
    Path("received/sly.py").write_text("open('ran', 'w')\nfrom helpers import convolutional")
    config["settings"]["model"] = "received.sly:convolutional"
    write_json(run.path / "config.json", config)
    monkeypatch.setattr(sys, "path", [*sys.path])
    line = ["evaluate", "--run-dir=received", "--attacks=none"]
    assert main(line) == 2 and not Path("ran").exists()
    assert main([*line, "--trust-code"]) == 0 and Path("ran").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "wrn-1000-100"}, "Choose a smaller network"),
        ({"model": "robustbench/dm-wrn-1000-100"}, "Choose a smaller network"),
        ({"image_size": 200_000}, "image_size"),
        ({"model": "os:getcwd"}, "return an nn.Module"),
        ({"model": "no.such:thing"}, "no.such"),
        ({"weights": "."}, "best.safetensors"),
        ({"extra_data": "nothing.npz"}, "nothing.npz"),
        ({"class_map": "1,2"}, "needs a trained model"),
        ({"eps": "1/0"}, "eps cannot be"),
    ],
)
def test_a_slip_is_refused_in_words(given, message, capsys):
    assert main(["train", *flags(TINY | given)]) in (1, 2)
    assert message in capsys.readouterr().err and not [*Path().iterdir()]
