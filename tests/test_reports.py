"""Each report shows what its CSV files hold."""

import ast
import importlib
import sys

import nbformat
import pytest
from helpers import ROOT


def value_of(source, names):
    """Run a cell, and return what Jupyter would show."""
    *statements, last = ast.parse(source).body
    is_shown = isinstance(last, ast.Expr)
    module = ast.Module(statements if is_shown else [*statements, last], [])
    exec(compile(module, "cell", "exec"), names)
    return eval(ast.unparse(last), names) if is_shown else None


@pytest.mark.parametrize("path", sorted(ROOT.glob("reports/*.ipynb")), ids=lambda path: path.stem)
def test_the_stored_tables_are_those_of_the_csv_files(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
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
