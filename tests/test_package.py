"""The shape of the package: its floors, its imports, and its installed form."""

import ast
import re
import shutil
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import ROOT, TINY, flags, python

PAPERS_LAYER = re.compile(
    r"robustnb(\.(runtime|samples|attacks|geometry|methods|training|theory)(\..*)?"
    r"|\.models\.(adapter|classifier|networks|folding|int8|autoencoder))?"
)
FLOORS = {"runtime": 0, "samples": 1, "models": 2, "attacks": 3, "geometry": 4, "methods": 5}
FLOORS |= {"training": 6, "theory": 6, "data": 7, "migrations": 8, "outputs": 8, "evaluation": 8}
FLOORS |= {"runs": 9, "plots": 10, "studies": 11, "benchmark": 12}


def imports():
    """Each of our modules, with each of our modules that it imports."""
    for path in ROOT.glob("robustnb/**/[!_]*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                used = resolve_name(name, module.rpartition(".")[0])
                if used.startswith("robustnb."):
                    yield module, used


def test_the_papers_layer_imports_nothing_from_the_workbench():
    inside = [(module, used) for module, used in imports() if PAPERS_LAYER.fullmatch(module)]
    assert len(inside) > 100
    assert [pair for pair in inside if not PAPERS_LAYER.fullmatch(pair[1])] == []


def test_packages_import_only_from_lower_floors():
    for module, used in imports():
        ours, theirs = module.split(".")[1], used.split(".")[1]
        on_demand = (module, used) == ("robustnb.runs.run", "robustnb.plots.runs")  # for run.plot_*
        assert ours == theirs or FLOORS[theirs] < FLOORS[ours] or on_demand, (module, used)


@pytest.mark.slow
def test_the_installed_package_trains_without_the_notebook_tools():
    for name in ("setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "robustnb"):
        copy = shutil.copytree if name == "robustnb" else shutil.copy
        Path("source").mkdir(exist_ok=True)
        copy(ROOT / name, Path("source", name))
    built = python("-m", "pip", "install", "--quiet", "--no-deps", "--target=site", "./source")
    assert built.returncode == 0, built.stderr
    script = (
        "import sys, robustnb.__main__ as cli\n"
        "assert cli.main(sys.argv[1:]) == 0 and 'site' in cli.__file__.split('/')\n"
        "unwanted = {'nbdev', 'fastcore', 'papermill', 'ipykernel', 'matplotlib', 'pyautoattack'}\n"
        "assert not unwanted & set(sys.modules), unwanted & set(sys.modules)"
    )
    done = python("-c", script, "train", "--method=at+sd", *flags(TINY), PYTHONPATH="site")
    assert done.returncode == 0, done.stderr
    listed = python("site/bin/robustnb", "runs", PYTHONPATH="site")
    assert "runs/digits-at+sd-" in listed.stdout, listed.stderr
