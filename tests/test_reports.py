"""Each report shows what its CSV files hold."""

import ast
import importlib
import sys

import nbformat
import pandas as pd
import pytest
from helpers import ROOT


def value_of(source, names):
    """Run a cell, and return what Jupyter would show."""
    *statements, last = ast.parse(source).body
    is_shown = isinstance(last, ast.Expr)
    module = ast.Module(statements if is_shown else [*statements, last], [])
    exec(compile(module, "cell", "exec"), names)
    return eval(ast.unparse(last), names) if is_shown else None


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
def judged(in_the_checkout):
    """The study's test of a made-up row against `at`. It is off by -0.1, 0 and 0.1 points."""
    names = {}
    for cell in nbformat.read(ROOT / "reports/cifar10.ipynb", 4).cells:
        if cell.cell_type == "code" and "tested" not in names:
            value_of(cell.source, names)

    def judge(row, measure, bar=0):
        runs = pd.DataFrame(
            {"setting": "whole", "label": label, "seed": seed, "clean": clean, "train_worst": 0.5}
            | {"worst": robust + (label == "new") * (seed - 1) / 1000}
            for label, (clean, robust) in (CURVE | {"at": AT, "new": row}).items()
            for seed in range(3)
        )
        comparison = names["Comparison"]("whole", "new", "at", measure, bar=bar)
        return names["tested"](names["with_measures"](runs), comparison)

    return judge


def test_a_gain_is_supported_and_narrows_the_gap(judged):
    robust = judged((0.73, 0.38), "robust")
    half = 4.303 * 0.1 / 3**0.5  # Student's t with two degrees of freedom
    assert [robust["low"], robust["high"]] == pytest.approx([2 - half, 2 + half], abs=1e-3)
    assert robust["verdict"] == judged((0.73, 0.38), "gap")["verdict"] == "supported"
    assert judged((0.73, 0.38), "height")["difference"] == pytest.approx(3)


def test_no_loss_means_less_than_a_point(judged):
    for robust, verdict in {0.355: "supported", 0.35: "undecided", 0.34: "contradicted"}.items():
        row = judged((0.76, robust), "robust", bar=-1)
        assert row["verdict"] == verdict and (row["p"] < 0.05) == (verdict != "undecided")
