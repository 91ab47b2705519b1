"""Studies: their statistics, their report, and their behaviour when runs stop or fail."""

import multiprocessing
import os
import shlex
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir, nullcontext
from pathlib import Path

import pandas as pd
import pytest
import submitit
import torch
from helpers import (
    ROOT,
    TINY,
    Killed,
    contents,
    flags,
    held_by_another,
    python,
    same_weights,
)
from scipy import stats
from tiny import Pairing

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs.build import build_run
from robustnb.runs.training import Training
from robustnb.runtime import code_hashes
from robustnb.studies.study import read_study

SMALL = TINY | {"model": "mlp", "epochs": 1, "attacks": "fgsm", "eval_size": 200}


def test_the_report_agrees_with_its_runs_and_with_scipy():
    label = r"=a|b $\x$ 50%"
    study = rn.compare({"at": "at", label: "at+tart"}, [0, 1, 2], None, "study", lr=0.1, **SMALL)
    table = pd.read_csv("study/runs.csv")
    assert {"label", "seed", "clean", "clean_all", "fgsm", "worst"} <= {*table} and len(table) == 6
    ours, base = (
        [
            100 * rn.train(**SMALL, method=m, lr=0.1, seed=s).results["accuracy"]["best"]["worst"]
            for s in range(3)
        ]
        for m in ("at+tart", "at")
    )
    assert (100 * table[table.label == f"'{label}"].worst).tolist() == pytest.approx(ours)
    row, expected = study.differences().iloc[-1], stats.ttest_rel(ours, base)
    assert row.base == "at"
    assert [row.p, row.low, row.high] == pytest.approx(
        [expected.pvalue, *expected.confidence_interval()]
    )
    assert r"=a\|b \$\\x\$ 50%" in Path("study/README.md").read_text()
    assert r"=a\textbar{}b \$\textbackslash{}x\$ 50\%" in Path("study/table.tex").read_text()
    assert (
        r"\toprule" in Path("study/table.tex").read_text() and len([*Path("runs").iterdir()]) == 6
    )


def test_a_killed_study_goes_on_and_a_failure_is_reported(monkeypatch):
    step = Training.step

    def dies_in_sd(training, batch):
        if training.config.method == "at+sd":
            raise Killed
        return step(training, batch)

    arguments = ["compare", "--methods=at,wild=at[lr=1e30],at+sd", "--seeds=0", "--study-dir=study"]
    arguments += [f"--{name}={value}" for name, value in SMALL.items()]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Training, "step", dies_in_sd)
        main(arguments)
    before = contents(first := build_run(SMALL).folder.path)
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    page = Path("study/README.md").read_text()
    assert "wild, seed 0: failed with FloatingPointError" in page and "one seed: no test" in page
    assert contents(first) == before


def test_one_more_attack_on_a_finished_study_trains_nothing(monkeypatch):
    given = SMALL | {"methods": "at,at+sd", "seeds": "0,1,2", "eval_size": 10}
    first = rn.compare(**given)
    before = first.runs
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    second = rn.compare(**given | {"attacks": "fgsm,fast"})
    assert not second.missing and second.runs.run.equals(before.run)
    assert second.runs.fgsm.equals(before.fgsm) and (second.runs.fast <= before.clean).all()
    assert "fast on 10" in (second.path / "README.md").read_text() and first.runs.equals(before)


def test_text_around_the_report_outlives_a_rerun():
    rn.compare("at", "0", study_dir="study", **SMALL)
    page = Path("study/README.md")
    page.write_text(f"Before.\n\n{page.read_text()}\nAfter.\n", newline="\r\n")
    rn.compare("at,at+sd", "0", study_dir="study", **SMALL)
    text = page.read_text()
    assert text.startswith("Before.") and text.endswith("After.\n")
    assert text.count("Test accuracy in percent") == 1 and "| at+sd |" in text


def test_a_sweep_is_shown_on_validation_images(capsys):
    rn.compare("at", "0", "lr=0.05,0.1", "study", **SMALL)
    printed = capsys.readouterr().out
    last = rn.train(**SMALL, lr=0.1).history.iloc[-1]
    row = f"| at, lr=0.1 | {100 * last.val_clean:.1f} | {100 * last.val_robust:.1f} |"
    page = Path("study/README.md").read_text()
    assert row in page and "Test accuracy" not in page and "worst" not in printed
    assert pd.read_csv("study/runs.csv").lr.tolist() == [0.05, 0.1]
    assert Path("study/sensitivity-lr.png").exists()


def test_a_baseline_is_what_all_others_are_compared_with():
    study = rn.compare("at,trades,half=at[lr=0.02]", "0,1", baseline="trades", **SMALL)
    found, runs = study.differences().query("accuracy == 'clean'"), study.runs
    means = 100 * runs.groupby("label").clean.mean()
    assert found.base.to_dict() == {"at": "trades", "half": "trades"}
    assert found.difference["half"] == pytest.approx(means["half"] - means["trades"])
    assert {"method", "lr"} <= {*runs} and "epochs" not in runs


def test_a_method_is_tested_against_its_bases_curve(monkeypatch):
    methods = "at,slow=at[eps=0.3;eval_eps=0.2;lr=0.01],at+sd,at+tart"
    study = rn.compare(methods, "0,1", curve="0.05,0.2", eps=0.2, step_size=0.12, **SMALL)
    assert study.curves() == {
        "at": ["at, eps=0.05", "at"],
        "slow": ["slow, eps=0.05", "slow, eps=0.2", "slow"],
    }
    weak = study.finished["at, eps=0.05", 0].settings
    assert (weak.eps, weak.step_size, weak.eval_eps) == pytest.approx((0.05, 0.03, 0.2))

    points = {  # each seed's clean and worst-case accuracy
        "at": [(0.6, 0.4), (0.5, 0.4)],
        "at, eps=0.05": [(0.8, 0.2), (0.9, 0.2)],
        "at+sd": [(0.7, 0.31), (0.6, 0.38)],  # 1 and 3 points above the lines
        "at+tart": [(0.81, 0.3), (0.7, 0.3)],
    }
    runs = study.runs
    for label, own in points.items():
        runs.loc[runs.label == label, ["clean", "worst"]] = own
    monkeypatch.setattr(type(study), "runs", runs)
    found, expected = study.against_curves(), stats.ttest_1samp([1, 3], 0)
    assert [*found.loc["at+sd", ["difference", "low", "high"]]] == pytest.approx(
        [2, *expected.confidence_interval()]
    )
    assert found.verdict["at+tart"].startswith("past an end") and len(found) == 2
    assert "## Against the base's curve" in (study.path / "README.md").read_text()


def test_a_curve_holds_only_runs_that_start_from_its_bases_weights():
    starts = {name: rn.train(**SMALL, seed=n, run_dir=name).path for n, name in enumerate("ab")}
    rows = {name: {"weights": path} for name, path in starts.items()}
    curves = rn.compare(rows, "0", curve="0.05", **SMALL).curves()
    assert curves == {name: [f"{name}, eps=0.05", name] for name in "ab"}


def test_a_run_that_another_worker_holds_is_passed_over():
    with held_by_another(**SMALL, seed=1):
        assert rn.compare("at", "0,1", **SMALL).missing == {("at", 1): "not finished"}
    assert not rn.compare("at", "0,1", **SMALL).missing


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"methods": "at,at[eps=0.05]"}, "different eval_eps"),
        ({"methods": "at,at+sd[attacks=cw]"}, "different attacks"),
        ({"methods": "at,trdes"}, "Did you mean 'trades'"),
        ({"methods": "at,at"}, "different label"),
        ({"sweep": "sd_lamda=1,2"}, "Did you mean 'sd_lambda'"),
        ({"sweep": "sd_gamma=0.5,7"}, "sd_gamma cannot be"),
        ({"curve": "4/255,wide"}, "eps cannot be"),
        ({"curve": 4}, "Did you mean 4/255"),
        ({"baselin": "at"}, "Did you mean 'baseline'"),
        ({"curve": "0.05", "sweep": "lr=0.1,0.2"}, "has no curve"),
        ({"sweep": {"sd_gamma": []}}, "no value for sd_gamma"),
        ({"sweep": ["lr=0.1"]}, "values of each name"),
        ({"methods": {"mine": {"method": ["at", "sd"]}}}, "mine needs a method"),
        ({"seed": 3}, "sets seed itself"),
        ({"methods": "at,at+sd[seeds=5]"}, "they share none"),
        ({"sweep": dict.fromkeys(("steps", "shift", "split_seed"), range(100))}, "1,000,000 runs"),
        ({"seeds": range(10**9)}, "the limit is 2,000"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(given, message):
    with pytest.raises(rn.InputError, match=message):
        rn.compare(**SMALL | given)
    assert not list(Path().iterdir())


def test_a_pair_differs_in_its_method_alone_or_the_table_says_in_what_else():
    study = rn.compare("at,at+sd,at+las", "0", **SMALL, las_network="mlp", study_dir="study")
    also = study.differences().also_differs_in
    assert also.to_dict() == {"at+sd": "", "at+las": "step_size, steps"}
    assert r"| step\_size, steps |" in Path("study/README.md").read_text()
    study.finished["at+sd", 0].config["settings"]["epochs"] = 9  # as another recipe would
    assert {*study.differences().index} == {"at+las"}


def test_the_report_shows_how_two_bases_differ(capsys):
    rn.compare("at,fat,trades", "0", **SMALL, study_dir="study")
    page = Path("study/README.md").read_text()
    assert "| Setting | at | fat | trades |" in page and "| steps | 2 | 5 | 2 |" in page
    assert "| trades\\_beta |  |  | 6 |" in page  # which only one row has
    assert "The rows also differ in: steps, step_size." in capsys.readouterr().out


def test_two_optimisers_that_differ_in_a_closed_over_value_are_two_runs():
    def adam(beta):
        return lambda model: torch.optim.Adam(model.parameters(), 0.01, (beta, 0.999))

    rows = {"plain": {"optimiser": adam(0.0)}, "momentum": {"optimiser": adam(0.9)}}
    study = rn.compare(rows, "0", baseline="plain", **SMALL)
    assert not same_weights(*(run.path for run in study.finished.values()))
    assert {*study.differences().also_differs_in} == {"the optimiser"}


def test_a_study_opens_as_it_was_written_after_a_move_and_a_later_evaluation():
    Path("project").mkdir()
    with chdir("project"):
        study = rn.compare("at,at+sd,wild=at[lr=1e30]", "0,1", None, "s", curve=0.05, **SMALL)
        tables = [study.runs, study.differences(), study.against_curves()]
        rn.train(run_dir=study.finished["at", 0].path, attacks="pgd10", eval_size=20)
    shutil.move("project", "moved")
    before, again = contents("moved"), rn.load_study("moved/s")
    for table, read in zip(
        tables, [again.runs, again.differences(), again.against_curves()], strict=True
    ):
        pd.testing.assert_frame_equal(table, read)
    assert again.missing == study.missing != {} and contents("moved") == before


def test_the_command_in_a_report_makes_it_again():
    rows = {"at": "at", "it's $mine": {"method": "at+tiny:Pairing", "pairing_weight": 0.2}}
    study = rn.compare(rows, [0, 1], {"eps": [4 / 255, 0.1]}, "study", eval_eps=0.1, **SMALL)
    run = study.finished["it's $mine, eps=0.1", 1]
    (line,) = [
        line for line in (study.path / "README.md").read_text().splitlines() if "--seeds" in line
    ]
    Path("again").mkdir()
    with chdir("again"):
        assert main(shlex.split(run.command)[1:]) == 0 and Path("runs", run.path.name).exists()
        assert main(shlex.split(line)[1:]) == 0
    assert rn.load_study("again/study").runs.run.equals(study.runs.run)


def test_a_users_method_brings_its_flags_to_the_command_line():
    line = ["compare", "--methods=at,at+tiny:Pairing", "--pairing-weight=0.2", "--seeds=0"]
    assert main([*line, "--study-dir=study", *flags(SMALL)]) == 0
    record = rn.load_study("study").finished["at+tiny:Pairing", 0].config
    assert (
        record["parts"] == {"pairing": "tiny:Pairing"}
        and record["settings"]["pairing_weight"] == 0.2
    )


def test_a_study_says_about_a_line_a_run_and_a_callback_knows_its_run(capsys):
    seen = []

    def note(row, model, run):
        seen.append((run.label, run.settings.seed, run.path))

    study = rn.compare("at,mine=at+sd", "0,1,2", callbacks=[note], **SMALL)
    assert seen == [(label, seed, run.path) for (label, seed), run in study.finished.items()]
    lines = capsys.readouterr().out.splitlines()
    assert len([line for line in lines if not line.startswith("Warning")]) <= 6 + 8


def note_the_process(row, model, run):
    (run.path / "process.log").write_text(str(os.getpid()))


def executor_of(kind):
    if kind == "submitit":
        executor = submitit.LocalExecutor("jobs")
        executor.update_parameters(timeout_min=5)
        return nullcontext(executor)
    return ProcessPoolExecutor(2, multiprocessing.get_context(kind))


@pytest.mark.parametrize(
    "kind", ["fork", pytest.param("spawn", marks=pytest.mark.slow), "submitit"]
)
def test_an_executor_trains_what_one_process_would(kind, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([f"{ROOT}/tests/{f}" for f in ("", "stored", "studies")])
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rn.register(Pairing)
    given = SMALL | {"methods": "at+pairing,wild=at[lr=1e30]", "seeds": "0"}
    with executor_of(kind) as executor:
        study = rn.compare(**given, executor=executor, callbacks=[note_the_process])
    Path("alone").mkdir()
    with chdir("alone"):
        alone = rn.compare(**given)
    ours, theirs = (each.finished["at+pairing", 0].path for each in (study, alone))
    assert same_weights(ours, theirs) and ours.name == theirs.name
    assert (ours / "process.log").read_text() != str(os.getpid())
    assert study.missing == alone.missing and "FloatingPointError" in study.missing["wild", 0]


def test_a_worker_with_other_code_is_refused(monkeypatch):
    class Stale(ThreadPoolExecutor):
        def submit(self, *arguments):
            spec, source = code_hashes._sources["robustnb.methods.sd"]
            monkeypatch.setitem(
                code_hashes._sources, "robustnb.methods.sd", (spec, source + b"x = 1")
            )
            return super().submit(*arguments)

    with Stale() as executor:
        study = rn.compare("at,at+sd", "0", executor=executor, **SMALL)
    assert [*study.finished] == [("at", 0)] and "methods/sd.py" in study.missing["at+sd", 0]


IN_A_NOTEBOOK = """
import multiprocessing, submitit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
import robustnb as rn

@rn.register
@dataclass
class Decay(rn.AddOn):
    name = "decay"
    power: int = rn.option(2, "Power.")

    def penalty(self, step):
        return WEIGHT * step.output.logits.pow(self.power).mean()

given = dict(methods="at+decay", seeds="0", model="mlp", epochs=1, train_size=64, attacks="none")
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    for WEIGHT in (0.0, 0.5):
        print("MISSING", *rn.compare(**given, executor=pool).missing.values())
print("MISSING", *rn.compare(**given, executor=submitit.LocalExecutor("jobs")).missing.values())
"""


@pytest.mark.slow
def test_a_worker_trains_a_notebooks_method_only_with_its_present_values():
    done = python("-c", IN_A_NOTEBOOK)
    first, stale, sent = [line for line in done.stdout.splitlines() if line.startswith("MISSING")]
    assert first == sent == "MISSING" and "WEIGHT" in stale


RUN = {"model": "mlp", "attacks": "fgsm", "eval_size": 20}


def test_one_damaged_run_does_not_stop_a_studys_report():
    study = rn.compare("at", "0,1", **TINY | RUN)
    (study.finished["at", 1].path / "last.safetensors").unlink()
    (study.finished["at", 1].path / "state.pt").unlink()
    pd.testing.assert_frame_equal(rn.compare("at", "0,1", **TINY | RUN).runs, study.runs)
    other = rn.compare("at", "0,1", study_dir="other", **TINY | RUN)
    assert [*other.finished] == [("at", 0)]
    assert "has lost last.safetensors" in (other.path / "README.md").read_text()
    assert str(Path.cwd()) not in (other.path / "study.json").read_text()


def test_a_method_that_brings_more_steps_is_tested_though_it_validates_more_often(digits):
    own = rn.Dataset("own", *digits.train.take(slice(200)), *digits.test, digits.classes)
    given = {"dataset": own, "model": "mlp", "las_network": "mlp", "attacks": "none"}
    given |= {"epochs": 2, "val_size": 2}  # which only the longer attack affords to validate twice
    differences = rn.compare("at,at+las", "0", **given).differences()
    assert "validate_every" in differences.also_differs_in.iloc[0]


def test_a_study_outlives_its_run_folders_and_trains_only_what_it_lacks(capsys):
    given = SMALL | {"methods": "at,at+sd", "study_dir": "study", "curve": 0.05}
    given["data_dir"] = Path.cwd()
    first = rn.compare(seeds="0", **given)
    shutil.rmtree("runs")
    assert str(Path.cwd()) not in Path("study/study.json").read_text()
    opened = rn.load_study("study")
    pd.testing.assert_frame_equal(opened.runs, first.runs)
    pd.testing.assert_frame_equal(opened.against_curves(), first.against_curves())
    with pytest.raises(rn.InputError, match="is gone"):
        opened.finished["at", 0].checkpoint("last")

    grown = rn.compare(seeds="0,1", **given)
    assert "6 runs, of which 3 are still to do" in capsys.readouterr().out
    assert {path.name for path in Path("runs").iterdir()} == set(grown.runs.query("seed == 1").run)
    pd.testing.assert_frame_equal(grown.runs.query("seed == 0"), first.runs)


def test_a_kept_figure_stands_in_for_no_other_run_or_evaluation(capsys):
    given = SMALL | {"methods": "at", "seeds": "0", "study_dir": "study"}
    first = rn.compare(**given)
    shutil.rmtree("runs")
    failed = rn.compare(**given | {"attacks": "fgsm,pgd10"}, callbacks=[lambda row, model: 1 / 0])
    assert failed.missing and "folders are gone" in capsys.readouterr().out
    assert read_study(failed.path)["runs"][0]["results"] == first.finished["at", 0].results
    stronger = rn.compare(**given | {"attacks": "fgsm,pgd10"})
    assert stronger.finished["at", 0].path.exists() and "pgd10" in stronger.runs
    shutil.rmtree("runs")
    other = rn.compare(**given | {"lr": 0.02}, overwrite=True)
    assert other.finished["at", 0].path.exists() and other.runs.run[0] != first.runs.run[0]


def test_a_long_study_reports_each_run_as_it_comes(monkeypatch):
    def dies_in_sd(row, model, run):
        if run.label == "at+sd":
            raise Killed

    monkeypatch.setattr("robustnb.studies.compare.REPORT_SECONDS", 0)
    with pytest.raises(Killed):
        rn.compare("at,at+sd", "0", study_dir="study", callbacks=[dies_in_sd], **SMALL)
    assert pd.read_csv("study/runs.csv").label.tolist() == ["at"]


def test_a_report_that_cannot_be_written_meanwhile_stops_no_run(monkeypatch):
    def edits_the_table(row, model):
        Path("study").mkdir(exist_ok=True)
        Path("study/table.tex").write_text("mine")

    monkeypatch.setattr("robustnb.studies.compare.REPORT_SECONDS", 0)
    with pytest.raises(rn.InputError, match=r"table\.tex"):
        rn.compare("at", "0,1", study_dir="study", callbacks=[edits_the_table], **SMALL)
    assert rn.list_runs().state.tolist() == ["finished"] * 2


def test_a_row_may_have_seeds_of_its_own_and_its_curve_takes_them():
    study = rn.compare("at[seeds=0,3],at+sd", "0", curve=0.05, **SMALL)
    seeds = study.runs.groupby("label").seed.agg(list).to_dict()
    assert seeds == {"at[seeds=0,3]": [0, 3], "at+sd": [0], "at[seeds=0,3], eps=0.05": [0, 3]}
    assert set(study.differences().seeds) == {1}
    history = study.finished["at+sd", 0].history
    assert study.runs.set_index("label").last_train_robust["at+sd"] == history.train_robust.iloc[-1]
