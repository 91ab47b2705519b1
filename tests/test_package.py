"""The shape of the package: its floors, its imports, and its installed form."""

import ast
import shutil
from pathlib import Path

from helpers import ROOT, TINY, flags, python

FLOORS = {"runtime": 0, "data": 1, "models": 1, "attacks": 2, "geometry": 2}
FLOORS |= {"methods": 3, "evaluation": 3, "analysis": 3, "training": 4, "study": 5}


def test_packages_import_only_from_lower_floors():
    for path in ROOT.glob("robustnb/*/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 2 and node.module:
                assert FLOORS[node.module.split(".")[0]] < FLOORS[path.parent.name], (
                    path,
                    node.module,
                )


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
