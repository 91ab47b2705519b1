"""Each report shows what its CSV files hold."""

import ast
import importlib
import re
import sys

import nbformat
import pandas as pd
import pytest
import yaml
from helpers import ROOT

from robustnb.runs.request import read_request
from robustnb.studies.grid import configurations


def value_of(source, names):
    """Run a cell, and return what Jupyter would show."""
    *statements, last = ast.parse(source).body
    is_shown = isinstance(last, ast.Expr)
    module = ast.Module(statements if is_shown else [*statements, last], [])
    exec(compile(module, "cell", "exec"), names)
    return eval(ast.unparse(last), names) if is_shown else None


def defined_in(report, until):
    """Run a report's cells up to the one that defines a name."""
    names = {}
    for cell in nbformat.read(ROOT / f"reports/{report}.ipynb", 4).cells:
        if cell.cell_type == "code" and until not in names:
            value_of(cell.source, names)
    return names


@pytest.fixture
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("path", sorted(ROOT.glob("reports/*.ipynb")), ids=lambda path: path.stem)
def test_the_stored_tables_are_those_of_the_csv_files(path, in_the_checkout):
    names, tables = {}, 0
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            shown = value_of(cell.source, names)
            if hasattr(shown, "_repr_markdown_"):
                stored = [output.data["text/markdown"] for output in cell.outputs]
                assert stored == [shown.data], f"Run: make book CHAPTERS={path.stem}"
                tables += 1
    assert tables


def test_only_the_rows_that_are_asked_for_are_measured(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "reports")
    measurements = importlib.import_module("measurements")
    monkeypatch.setattr(measurements, "RESULTS", tmp_path)
    clock = iter(range(100))

    def times(rows, measure):
        keys = [{"row": row} for row in rows]
        table = measurements.recorded("trial", keys, lambda _: {"time": next(clock)}, measure)
        return table.time.tolist()

    assert times("ab", "missing") == [0, 1] == times("abc", "")
    assert times("cab", "missing") == [2, 0, 1]
    assert times("ab", "b") == [0, 3] and times("ab", "*") == [4, 5]
    assert times("abc", "") == [4, 5, 2]


CURVE = {"at, 4/255": (0.80, 0.30), "at, 6/255": (0.76, 0.34), "at, 10/255": (0.60, 0.38)}
AT = (0.70, 0.36)  # clean and robust


@pytest.fixture
def study(in_the_checkout):
    """What the study's notebook defines."""
    return defined_in("study", until="verdicts")


def made_up(study, rows, seeds=3):
    """`at`, its curve, and `rows` whose robust accuracy is off by -0.1, 0 and 0.1 points."""
    runs = pd.DataFrame(
        {"label": label, "seed": seed, "clean": clean, "fit": 0.5, "best robust": 0.3}
        | dict.fromkeys(["robust", "last_val_robust"], robust + (label in rows) * (seed - 1) / 1000)
        for label, (clean, robust) in (CURVE | {"at": AT} | rows).items()
        for seed in range(3 if label in CURVE else seeds)
    )
    return study["with_measures"](runs)


@pytest.fixture
def judged(study):
    """The study's test of a made-up row against `at`."""

    def judge(row, measure, bar=0, seeds=3):
        comparison = study["Comparison"]("new", "at", measure, bar)
        return study["tested"](made_up(study, {"new": row}, seeds), comparison)

    return judge


def test_a_gain_is_supported_and_narrows_the_gap(judged):
    robust = judged((0.73, 0.38), "robust")
    half = 4.303 * 0.1 / 3**0.5  # Student's t with two degrees of freedom
    assert [robust["low"], robust["high"]] == pytest.approx([2 - half, 2 + half], abs=1e-3)
    assert robust["verdict"] == judged((0.73, 0.38), "gap")["verdict"] == "supported"


def test_an_interval_just_below_zero_is_shown_below_zero(study):
    found = {"difference": -0.81, "low": -1.6, "high": -0.02}
    assert study["interval"](found) == "-0.8 (-1.6 to -0.0)"


def test_a_height_counts_only_the_seeds_that_have_a_curve(judged):
    assert judged((0.73, 0.38), "height", seeds=5)["difference"] == pytest.approx(3)
    assert judged((0.81, 0.38), "height")["verdict"] == "past an end of the curve"


def test_no_loss_means_less_than_a_point(judged):
    for robust, verdict in {0.355: "supported", 0.35: "undecided", 0.34: "contradicted"}.items():
        row = judged((0.76, robust), "robust", bar=-1)
        assert row["verdict"] == verdict and (row["p"] < 0.05) == (verdict != "undecided")


@pytest.mark.parametrize(("gain", "verdict"), [(0.003, "supported†:"), (0.01, "supported:")])
def test_a_verdict_that_holms_correction_undoes_is_marked(study, gain, verdict):
    """Robust accuracy, gap and height each have p = 0.035 with the smaller gain."""
    found = study["verdicts"]("sgd", made_up(study, {"at+sd": (0.70, 0.36 + gain)}))
    assert found["at+sd", "at", "robust", 0].startswith(verdict)
    assert found["trades+sd", "trades", "robust", 0] == "not run"


@pytest.mark.parametrize(
    ("condition", "peak", "chosen", "trials"),
    [("sgd", 0.2, 0.2, 3), ("sgd", 0.8, 0.8, 5), ("sgd", 99, 3.2, 6), ("subset", 0.8, 0.2, 4)],
)
def test_a_winner_at_the_edge_widens_the_grid(
    study, monkeypatch, tmp_path, condition, peak, chosen, trials
):
    def tried(condition, scale, lr):
        fitted = 0.95 if lr < 0.3 else 0.5
        return [{"last_val_margin": min(lr / peak, peak / lr), "last_train_robust": fitted}]

    monkeypatch.setattr("measurements.RESULTS", tmp_path)
    study["tried"] = tried
    study["CONFIGS"]["sgd"]["lr"] = 0.2  # the middle of the first grid
    assert study["tuned"](condition) == chosen
    assert len(pd.read_csv(tmp_path / "study-tuning.csv")) == trials


@pytest.mark.parametrize("lines", [r"^(\w+: {.*)", r"^# (\w+: {.*)"], ids=["ours", "the papers'"])
def test_every_planned_row_has_valid_parameters_at_each_scale(study, lines):
    text = (study["PLAN"] / "scale.yaml").read_text()
    scales = yaml.safe_load("\n".join(re.findall(lines, text, re.MULTILINE)))
    assert scales.keys() == study["CONFIGS"].keys()
    for name, scale in scales.items():
        common = study["CONFIGS"][name] | scale
        del common["methods"], common["seeds"]
        for row in configurations(study["ROWS"][name], None, common):
            read_request(row.parameters)
