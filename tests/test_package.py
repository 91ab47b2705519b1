"""The shape of the package: its floors, its imports, and its installed form."""

import ast
import shutil
from pathlib import Path

from helpers import ROOT, TINY, flags, python

FLOORS = {"runtime": 0, "data": 1, "models": 2, "attacks": 3, "geometry": 3}
FLOORS |= {"methods": 4, "evaluation": 4, "analysis": 4, "training": 5, "runs": 6}
FLOORS |= {"plots": 7, "studies": 8, "experiments": 9}


def test_packages_import_only_from_lower_floors():
    for path in ROOT.glob("robustnb/*/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level != 1 and node.module:
                used = node.module.removeprefix("robustnb.").split(".")[0]
                if used in FLOORS and used != path.parent.name:
                    assert FLOORS[used] < FLOORS[path.parent.name], (path, node.module)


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
