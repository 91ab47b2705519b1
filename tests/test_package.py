"""The shape of the package: its floors, its imports, and its installed form."""

import ast
import re
import shutil
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import ROOT, TINY, flags, python

from robustnb.__main__ import main

PAPERS_LAYER = re.compile(
    r"robustnb(\.(runtime|samples|attacks|geometry|methods|training|theory)(\..*)?"
    r"|\.models\.(adapter|classifier|networks|folding|fused|int8|autoencoder))?"
)
FLOORS = {"runtime": 0, "samples": 1, "models": 2, "attacks": 3, "geometry": 4, "methods": 5}
FLOORS |= {"training": 6, "theory": 6, "data": 7, "migrations": 8, "outputs": 8, "evaluation": 8}
FLOORS |= {"runs": 9, "plots": 10, "studies": 11, "benchmark": 12}

DRAW_ON_DEMAND = {
    ("robustnb.runs.run", "robustnb.plots.runs"),
    ("robustnb.runs.evaluate_models", "robustnb.plots.section"),
}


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
        is_lower = ours == theirs or FLOORS[theirs] < FLOORS[ours]
        assert is_lower or (module, used) in DRAW_ON_DEMAND, (module, used)


@pytest.mark.slow
def test_the_installed_package_trains_without_the_notebook_tools():
    for name in (
        "setup.py",
        "settings.ini",
        "pyproject.toml",
        "MANIFEST.in",
        "README.md",
        "robustnb",
        "nbs",
    ):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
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
    assert python("site/bin/robustnb", "notebooks", "book", PYTHONPATH="site").returncode == 0
    assert notebooks_in(Path("book")) == notebooks_in(ROOT / "nbs")


def notebooks_in(folder):
    paths = [
        *folder.glob("*.ipynb"),
        *folder.glob("lib/*.ipynb"),
        *folder.glob("lib/[!.]*/*.ipynb"),
    ]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_copying_the_notebooks_loses_no_change(capsys):
    assert main(["notebooks", "book"]) == 0 == main(["notebooks", "book"])
    edited, deleted = Path("book/04_tart.ipynb"), Path("book/00_quickstart.ipynb")
    edited.write_text("mine")
    deleted.unlink()
    assert main(["notebooks", "book"]) == 2 and str(edited) in capsys.readouterr().err
    assert edited.read_text() == "mine" and not deleted.exists()
    assert main(["notebooks", "book", "--overwrite"]) == 0
    assert edited.read_bytes() == (ROOT / "nbs/04_tart.ipynb").read_bytes()
