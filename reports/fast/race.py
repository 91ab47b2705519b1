"""Robust accuracy against training time, for the plain loop and for us. It fills README.md.

Usage: python reports/fast/race.py [LABEL ...] runs those rows; with none, it only draws.
"""

import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from plain import train_plainly

import robustnb as rn
from robustnb.data.splits import split
from robustnb.models.build import build_model
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table, write_csv, write_figures
from robustnb.plots.style import looks, panels

HERE, DATA = Path(__file__).parent, rn.load_dataset("cifar10")
PLAIN = {"plain loop, 5 minutes": 5, "plain loop, an hour": 60}
LONG = {"preset": "fast", "method": "nfgsm", "label_smoothing": 0.2}
OURS: dict[str, dict[str, Any]] = {
    "at, 3 epochs": {"preset": "quick", "epochs": 3},
    "at, quick": {"preset": "quick"},
    "nfgsm, quick": {"preset": "quick", "method": "nfgsm"},
    "nfgsm, 32 epochs": LONG | {"epochs": 32},
    "nfgsm, an hour": LONG | {"epochs": 44, "shift": 3, "attack_batchnorm": "batch"},
    "nuat, 2 epochs": {"preset": "quick", "method": "nuat", "epochs": 2},
    "pgi, 2 epochs": {"preset": "quick", "method": "pgi", "epochs": 2},
}
CORES = {"nfgsm, an hour": 2}  # the other rows have one
AUTOATTACK = {"nfgsm, quick": 128, "nfgsm, 32 epochs": 500, "nfgsm, an hour": 500}
AUTOATTACK |= {"nuat, 2 epochs": 128, "pgi, 2 epochs": 128}


def plain(minutes: int) -> tuple[torch.nn.Module, dict[str, float]]:
    """The plain loop's model, which is kept in runs/ as ours are."""
    if not (file := Path(f"runs/plain-{minutes}.pt")).exists():
        model, epochs = train_plainly(split(DATA, None, 1000, 0).train, 60 * minutes, seed=0)
        torch.save({"epochs": epochs, "weights": model.state_dict()}, file)
    stored, model = torch.load(file), build_model("small", DATA.train_images, 10)
    model.load_state_dict(stored["weights"])
    return model.eval(), {"epochs": stored["epochs"], "minutes": minutes}


def ours(parameters: dict[str, Any]) -> tuple[torch.nn.Module, dict[str, float]]:
    """The last checkpoint, as for the plain loop. Our minutes include validation and saving."""
    began, epochs = time.perf_counter(), []
    callbacks = [lambda row, _: epochs.append(row["epoch"])]
    run = rn.train(dataset=DATA, attacks="none", device="cpu", callbacks=callbacks, **parameters)
    if len(epochs) != run.settings.epochs:
        sys.exit(f"The time of a resumed run is not known. Remove {run.path}.")
    minutes = (time.perf_counter() - began) / 60
    return run.checkpoint("last"), {"epochs": len(epochs), "minutes": minutes}


def scores(model: torch.nn.Module, slow: int | None) -> dict[str, float]:
    """Test accuracies in percent, with AutoAttack on `slow` images."""
    attacks = "fast,autoattack" if slow else "fast"
    sizes = {"eval_size": 1000, "autoattack_size": slow, "subset": "first"}
    found = rn.evaluate(model, *DATA.test, attacks=attacks, **sizes)
    kept = {"clean": "clean_all", "fast": "fast"} | ({"autoattack": "autoattack"} if slow else {})
    return {name: 100 * found.accuracy[key] for name, key in kept.items()} | {"n": slow}


def report(table: pd.DataFrame) -> None:
    """The table and the plot."""
    table = table.set_index("label").reindex([*PLAIN, *OURS]).dropna(how="all")
    table["cores"] = [CORES.get(label, 1) for label in table.index]
    lines = table.groupby(table.index.str.split(",").str[0], sort=False)
    with panels(1, size=(6, 3.6)) as (figure, (axes,)):
        for name, look in looks(lines.groups).items():
            rows = lines.get_group(name)
            axes.plot(rows.minutes * rows.cores, rows.fast, **look)
        axes.set(xscale="log", xlabel="minutes of training, times cores")
        axes.set(ylabel="test accuracy under the fast attack (%)")
        axes.set_xticks(ticks := [2, 4, 8, 15, 30, 60, 120], map(str, ticks))
        axes.minorticks_off()
        axes.legend()
    counts = table.n.map(" (n = {:.0f})".format)
    table["autoattack"] = table.autoattack.map("{:.1f}".format, na_action="ignore") + counts
    shown = table[["epochs", "cores", "minutes", "clean", "fast", "autoattack"]]
    plot = write_figures(HERE, {"race": figure})
    text = markdown_table(shown, ".1f")
    fill_in(HERE / "README.md", {"race": f"{plot}\n\n{text}"})


if __name__ == "__main__":
    for label in sys.argv[1:]:
        torch.set_num_threads(CORES.get(label, 1))
        model, row = plain(PLAIN[label]) if label in PLAIN else ours(OURS[label])
        row |= scores(model, AUTOATTACK.get(label))
        table = pd.read_csv(file) if (file := HERE / "race.csv").exists() else None
        table = pd.concat([table, pd.DataFrame([{"label": label, **row}])])
        write_csv(file, table.drop_duplicates("label", keep="last").round(2))
    if not sys.argv[1:]:
        report(pd.read_csv(HERE / "race.csv"))
