"""The run notebooks under papermill, in a real kernel."""

import ast
import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, python
from papermill import inspect_notebook

import robustnb as rn

NOTEBOOKS = sorted((ROOT / "nbs").glob("*.ipynb"))


def papermill(name, **parameters):
    arguments = [word for key, value in parameters.items() for word in ("-p", key, value)]
    return python(
        "-m", "papermill", ROOT / f"nbs/{name}.ipynb", "out.ipynb", *arguments, IN_TEST="1"
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_with_its_pictures_and_nothing_of_the_machine(path):
    cells = json.loads(path.read_bytes())["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(line for output in outputs for line in output.get("text", []))
    assert (
        not re.search(r"\s/\w+/|\d+ of \d+, .* left|it/s", text)
        and path.stat().st_size < 500 * 1024
    )


@pytest.mark.parametrize("path", [p for p in NOTEBOOKS if p.name >= "10"], ids=lambda p: p.stem)
def test_papermill_can_find_the_parameters(path):
    notebook = json.loads(path.read_bytes())
    (cell,) = [c for c in notebook["cells"] if "parameters" in c["metadata"].get("tags", [])]
    names = [line.targets[0].id for line in ast.parse("".join(cell["source"])).body]
    assert list(inspect_notebook(str(path))) == names  # an = in a comment hides its line
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"


def test_the_main_notebook():
    given = {
        "base": "trades+awp",
        "eps": "16/255",
        "augment": "false",
        "awp_gamma": 0.002,
        "epochs": 3,
    }
    done = papermill("10_train_sd", **given, run_dir="run", report_dir="report")
    assert done.returncode == 0, done.stderr
    settings = rn.load_run("run").config["settings"]
    assert (settings["method"], settings["eps"]) == ("trades+awp+sd", 16 / 255)
    assert (settings["augment"], settings["awp_gamma"]) == (False, 0.002)

    assert done.stderr.index("Expected time") < done.stderr.index(
        "epoch 1/3"
    )  # live in the terminal
    assert done.stderr.count(" left\n") == 3
    outputs = [
        out
        for cell in json.loads(Path("out.ipynb").read_bytes())["cells"]
        for out in cell.get("outputs", [])
    ]
    assert (
        sum("image/png" in output.get("data", {}) for output in outputs) == 3 and len(outputs) < 25
    )
    assert str(Path.cwd()) not in Path("report/README.md").read_text()


@pytest.mark.slow
def test_a_misspelt_parameter_stops_the_notebook():
    done = papermill("11_train_tart", datset="cifar10")
    assert (
        done.returncode == 1
        and "Did you mean 'dataset'" in done.stderr
        and not Path("runs").exists()
    )
