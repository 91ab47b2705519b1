"""One command writes a paper's evaluation section, whose tables and figures agree."""

import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import save_corruptions, tiny

from robustnb.__main__ import main
from robustnb.plots.runs import _shown
from robustnb.runs.evaluate_models import evaluate_models


def test_the_section_of_two_runs(digits):
    names = ["50% a_b & $", "plain"]
    rates = zip(names, (0.1, 0.05), strict=True)
    runs = [tiny(model="mlp", train_size=600, lr=rate, run_dir=name) for name, rate in rates]
    save_corruptions("C", digits.test_labels, fog=digits.test_images.expand(5, -1, -1, -1, -1))
    line = ["evaluate", f"--run-dir={','.join(names)}", "--report-dir=report", "--corruptions=C"]
    assert main([*line, "--attacks=pgd20", "--eval-size=40", "--budgets=0.05"]) == 0

    table = pd.read_csv("report/table.csv", index_col=["Model", "Attack"])["Accuracy (%)"]
    curve = pd.read_csv("report/budgets.csv", index_col=["model", "eps"]).worst
    classes = pd.read_csv("report/classes.csv").groupby("model")
    corrupted = pd.read_csv("report/corruptions.csv", index_col="model")
    for name, run in zip(names, runs, strict=True):
        direct = run.evaluate("pgd20,fast", eval_size=40).accuracy
        by_class = classes.get_group(name)
        worst = [
            table[name, "Worst case"] / 100,
            curve[name, 0.1],
            by_class.worst @ by_class.images / 40,
        ]
        assert worst == pytest.approx([direct["worst"]] * 3) and direct["worst"] < direct["clean"]
        assert corrupted["5"][name] == direct["clean"]

    page = Path("report/README.md").read_text()
    assert "| model | mlp | mlp |" in page and "| lr | 0.1 | 0.05 |" in page

    figures = {"accuracy", "budgets", "classes", "corruptions", "examples-1", "examples-2"}
    for suffix in ("png", "pdf"):
        assert {file.stem for file in Path("report").glob(f"*.{suffix}")} == figures
    assert r"Attack & Images & 50\% a\_b \& \$ & plain" in Path("report/table.tex").read_text()
    if shutil.which("pdflatex"):
        command = ["pdflatex", "-interaction=nonstopmode", "section.tex"]
        done = subprocess.run(command, cwd="report", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_the_page_has_an_option_that_only_one_method_takes():
    tiny(model="mlp", run_dir="a")
    tiny(model="mlp", run_dir="b", method="trades", trades_beta=3)
    evaluate_models(run_dir="a,b", report_dir="report", attacks="fgsm", budgets="none")
    assert r"| trades\_beta |  | 3 |" in Path("report/README.md").read_text()


def test_the_examples_have_failures_though_the_first_images_are_all_robust():
    place = torch.arange(32)
    assert _shown(place < 30, place < 20).tolist() == [20, 21, 22, 23, 0, 1, 2, 30]
