"""Studies: their statistics, their report, and their behaviour when runs stop or fail."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import TINY, Killed, contents
from scipy import stats

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs.loop import Loop
from robustnb.runs.plan import plan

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
    epoch = Loop.train_epoch

    def dies_in_sd(loop, *arguments):
        if loop.settings.method == "at+sd":
            raise Killed
        return epoch(loop, *arguments)

    arguments = ["compare", "--methods=at,wild=at[lr=1e30],at+sd", "--seeds=0", "--study-dir=study"]
    arguments += [f"--{name}={value}" for name, value in SMALL.items()]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Loop, "train_epoch", dies_in_sd)
        main(arguments)
    before = contents(first := plan(**SMALL).folder.path)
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


def test_a_run_that_another_worker_holds_is_passed_over():
    with plan(**SMALL, seed=1).folder.claimed():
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
        ({"seed": 3}, "sets seed itself"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(given, message):
    with pytest.raises(rn.InputError, match=message):
        rn.compare(**SMALL | given)
    assert not list(Path().iterdir())
