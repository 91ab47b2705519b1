"""What each release stored opens whole. stored/record.py makes the archives."""

import json
import zipfile
from pathlib import Path

import numpy as np
import own_data
import pandas as pd
import pytest
import torch
from helpers import ROOT, contents, evaluate_one, weights
from record import flat
from tiny import Pairing

import robustnb as rn
from robustnb.plots.pages import write_run_report
from robustnb.studies.report import study_figures

pytestmark = pytest.mark.filterwarnings("ignore:.*(collapsed|chance)")  # the network is tiny

ARCHIVES = {path.stem: zipfile.ZipFile(path) for path in ROOT.glob("tests/stored/*.zip")}


def each(kind):
    cases = [
        pytest.param(archive, case, id=f"{release}, {name}")
        for release, archive in sorted(ARCHIVES.items())
        for name, case in json.loads(archive.read("expected.json"))[kind].items()
    ]
    return pytest.mark.parametrize(("archive", "case"), cases)


@each("finished")
def test_a_finished_run_opens_and_its_folder_returns_it(archive, case, capsys):
    archive.extractall()
    before, folder = contents("."), Path(case["folder"])
    runs = [rn.load_run(folder), rn.train(**case["command"] | {"run_dir": folder})]
    assert "recorded no code" in capsys.readouterr().out
    runs.append(runs[0].resume())
    assert contents(".") == before

    stored = json.loads((folder / "results.json").read_text())
    for run in runs:
        assert flat(run.model) == case["weights"] and stored.items() <= run.results.items()
        assert run.history.best_epoch.iloc[-1] == stored["epoch"]["best"]
    assert "robustnb train" in write_run_report(runs[0], "report", {}).read_text()
    assert rn.list_runs(folder.parent).set_index("folder").state[str(folder)] == "finished"


@each("finished")
def test_another_attack_on_it_trains_nothing_and_loses_nothing(archive, case):
    archive.extractall()
    folder = Path(case["folder"])
    (folder / "state.pt").unlink()
    rn.register(Pairing)  # those releases did not note where a user's part came from
    before, old = contents(folder), json.loads((folder / "results.json").read_text())
    run = rn.load_run(folder).resume(attacks="pgd10,cw")
    assert old["accuracy"]["best"]["pgd10"] == run.results["accuracy"]["best"]["pgd10"]
    after = contents(folder)
    assert [file.name for file in before if after[file] != before[file]] == ["results.json"]
    kept = [json.loads(file.read_text()) for file in folder.glob("evaluations/*.json")]
    assert old in kept or any(each["accuracy"] == old["accuracy"]["best"] for each in kept)


@each("killed")
@pytest.mark.parametrize("how", ["run_dir", "resume"])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(archive, case, how, capsys):
    """So an SD run also keeps the calibrated strength that it began with."""
    archive.extractall()
    command, folder = case["command"], case["folder"]
    run = (
        rn.load_run(folder).resume()
        if how == "resume"
        else rn.train(**command | {"run_dir": folder})
    )
    assert "Resuming after epoch 1" in capsys.readouterr().out
    assert run.history.epoch.tolist() == [1, 2, 3] and "pgd10" in run.results["accuracy"]["last"]
    torch.testing.assert_close(flat(run.checkpoint("last")), case["weights"], atol=1e-4, rtol=0)


def test_without_its_folder_the_command_is_a_new_run_that_names_the_old(capsys):
    ARCHIVES["c849dad"].extractall()
    case = json.loads(Path("expected.json").read_text())["finished"]["default name"]
    before, run = contents(case["folder"]), rn.train(**case["command"])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "resume" in line]
    assert case["folder"] in line and contents(case["folder"]) == before
    assert rn.load_run(case["folder"]).settings.sd_k == "auto" != run.settings.sd_k


@each("studies")
def test_a_study_opens_whole(archive, case):
    archive.extractall()
    before, folder = contents("."), Path(case["folder"])
    study, table = rn.load_study(folder), pd.read_csv(folder / "runs.csv")
    numbers = [name for name in table if name not in ("sd_lambda", "method")]
    pd.testing.assert_frame_equal(study.runs[numbers], table[numbers])
    assert not study.missing and {*study.differences().base} == {"at"}
    assert study.sweeps == ("sweep" in case["command"])
    assert bool(study.curves()) == ("curve" in case["command"])
    assert study_figures(study) and contents(".") == before


def unpack_runs_on_own_data():
    zipfile.ZipFile(ROOT / "tests/stored/own_data/c849dad.zip").extractall()
    for file in Path("runs").glob("*/config.json"):
        file.write_text(file.read_text().replace("/project", str(Path.cwd())))
    own_data.write_data()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", own_data.COMMANDS)
def test_a_run_on_a_users_data_keeps_its_images_but_for_those_that_leaked(name, monkeypatch):
    unpack_runs_on_own_data()
    then = json.loads(Path("runs/expected.json").read_text())[name]
    given = {"dataset": own_data.source("pair")} if "pair" in name else {}

    run = rn.load_run(f"runs/{name}", **given)
    fair = [image for image in then["test"] if image not in then["trained"]]
    leaked = name in ("copies", "overlap", "extra", "folder", "streamed folder")
    assert (len(fair) < len(then["test"])) == leaked
    assert own_data.checksums(run.data().test_images) == fair
    keys = [file.stem.partition("-")[2] for file in run.path.glob("evaluations/best-*.json")]
    with monkeypatch.context() as patch:  # as for a built-in network, whose results are reused
        patch.setattr("robustnb.runs.evaluations.earlier_evaluation_keys", lambda *_: keys)
        assert keys and len(run.evaluate().labels) == len(fair)
    assert run.results["evaluation"]["best"]["samples"]["clean"] == len(then["test"])

    resumed = rn.load_run(f"runs/{name}, stopped", **given).resume()
    torch.testing.assert_close(weights(resumed.path), weights(run.path), atol=1e-4, rtol=0)
    assert resumed.results["evaluation"]["best"]["samples"]["clean"] == len(fair)
    assert bool(resumed.results["left_out"]) == leaked


def test_a_child_of_a_run_that_recorded_no_images_is_not_tested_on_them():
    unpack_runs_on_own_data()
    parent = rn.load_run("runs/streamed arrays")
    trained = set(own_data.checksums(parent.trained_on().images))
    for start in ({"weights": parent.path}, {"model": parent.model}):
        child = rn.train(**own_data.RUN | start, dataset="plain.npz", split_seed=1)
        assert child.results["left_out"]
        assert not trained & set(own_data.checksums(child.data().test_images))

    np.savez("floats.npz", x=own_data.IMAGES[1:] / 256, y=own_data.LABELS[1:])
    with pytest.raises(rn.InputError, match="did not record its training images"):
        evaluate_one(run_dir="runs/floats", dataset="floats.npz")
