"""Attack each model with `fast` and with AutoAttack, and fill the tables of README.md.

    python reports/evaluation/measure.py FOLDER

FOLDER holds the five published checkpoints. Each figure is added to results.json as it comes, and
is measured again only if it is deleted there or its attack's definition changes.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from kinds import EPS, KINDS
from published import CHECKPOINTS
from torch import nn

import robustnb as rn
from robustnb.evaluation.attacks import definition
from robustnb.evaluation.result import as_digits, from_digits
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table
from robustnb.runtime.files import fingerprint, read_json, write_json

HERE = Path(__file__).parent
PUBLISHED = {  # clean and robust accuracy, the attack behind the latter, and AutoAttack's images
    "wong": (98.50, 82.93, "AutoAttack", 1000),
    "salman": (60.78, 40.15, "exact", 1000),
    "resnet2b": (69.25, 54.82, "PGD", 250),
    "resnet4b": (77.20, 61.41, "PGD", 200),
    "trades": (99.48, 92.81, "AutoAttack", 200),
}


def figures(name: str, model: nn.Module, task: dict[str, Any], attack: str, count: int) -> Any:
    """One attack on the first `count` test images."""
    file, key = HERE / "results.json", f"{name}, {attack}, {count}"
    stored = read_json(file) if file.exists() else {}
    stages = fingerprint(repr(definition(attack, 0.1, 10, 1)))
    if stored.get(key, {}).get("definition") != stages:
        test = rn.load_dataset(task["dataset"]).test
        with warnings.catch_warnings(action="ignore"):  # they are stored
            found = rn.evaluate(model, *test, task["eps"], attack, eval_size=count, subset="first")
        stored[key] = {
            "definition": stages,
            "clean": found.accuracy.get("clean_all", found.accuracy["clean"]),
            "survived": as_digits(found.correct[attack]),
            "warnings": found.warnings,
        }
        write_json(file, stored)
    return stored[key] | {"survived": 100 * from_digits(stored[key]["survived"]).double()}


def against_autoattack(name: str, model: nn.Module, task: dict[str, Any], count: int) -> Any:
    """The columns that both tables have."""
    fast, full = (figures(name, model, task, attack, count) for attack in ("fast", "autoattack"))
    return {
        "n": count,
        "fast": fast["survived"].mean().item(),
        "AutoAttack": full["survived"].mean().item(),
        "broken by AutoAttack alone": int((fast["survived"] > full["survived"]).sum()),
        "fast warns": "yes" if fast["warnings"] else "no",
    }


def published_row(name: str, folder: Path) -> dict[str, Any]:
    """A published model's figures, and ours."""
    (file, task), (clean, robust, attack, count) = CHECKPOINTS[name], PUBLISHED[name]
    statistics = {key: task.get(key) for key in ("mean", "std")}
    shape = (1, 28, 28) if task["dataset"] == "mnist" else (3, 32, 32)
    model = rn.load_model(f"published:{name}", folder / file, 10, shape=shape, **statistics)
    wide = figures(name, model, task, "fast", 10_000 if attack == "exact" else 1000)
    return (
        {
            "task": f"{task['dataset']}, {task['eps']}",
            "clean, published": f"{clean:.2f}",
            "clean, ours": f"{100 * wide['clean']:.2f}",
            "robust, published": f"{robust:.2f} ({attack})",
            "robust, fast": f"{wide['survived'].mean():.2f} (n = {len(wide['survived']):,})",
        }
        | against_autoattack(name, model, task, count)
        | {"fast warns": "yes" if wide["warnings"] else "no"}
    )


mnist = {"dataset": "mnist", "eps": EPS}
tables = {
    "published": {name: published_row(name, Path(sys.argv[1])) for name in PUBLISHED},
    "kinds": {name: against_autoattack(name, make(), mnist, 100) for name, make in KINDS.items()},
}
for name, rows in tables.items():
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
    fill_in(HERE / "README.md", {name: markdown_table(table, ".1f")})
