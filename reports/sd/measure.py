"""Train the rows of README.md. What validation.csv has is not run again, and workers can share.

Usage: python reports/sd/measure.py [EPOCHS ...], which trains only the rows of those lengths.
"""

import sys
from pathlib import Path

import pandas as pd
import torch

import robustnb as rn
from robustnb.data.splits import split
from robustnb.geometry.gram import unit_rows
from robustnb.outputs import fill_in
from robustnb.plots.pages import machine_text, markdown_table

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "cifar10"))
from ledger import Row, recorded  # noqa: E402

RECIPE = {"dataset": "cifar10", "preset": "mini", "attacks": "none"}
MEMORISED = {"augment": False, "train_size": 3000}  # as TART's paper trains, on fewer images
ROWS: dict[str, Row] = {
    "at": {},
    "identity": {"method": "at+sd", "sd_form": "identity"},
    "mcr2": {"method": "at+sd", "sd_form": "mcr2"},
    "at, 3,000 images": MEMORISED,
    "at+tart, 3,000 images": MEMORISED | {"method": "at+tart"},
}
READINGS = ("at", "identity", "mcr2")
KEYS = [
    *({"label": label, "epochs": 20, "seed": seed} for seed in (0, 1, 2) for label in READINGS),
    *({"label": label, "epochs": 4, "seed": 0} for label in READINGS),
    *({"label": label, "epochs": 30, "seed": 0} for label in ROWS if label not in READINGS),
]


def class_geometry(features: torch.Tensor, labels: torch.Tensor) -> Row:
    """What the paper's Figures 2 and 6 show by eye."""
    z = unit_rows(features)
    cosines = z @ z.T
    same_class = labels[:, None] == labels
    two_images = ~torch.eye(len(z), dtype=torch.bool)
    centres = unit_rows(torch.stack([z[labels == label].mean(0) for label in labels.unique()]))
    two_classes = ~torch.eye(len(centres), dtype=torch.bool)
    return {
        "within": float(cosines[same_class & two_images].mean()),
        "between": float(cosines[~same_class].abs().mean()),
        "centres": float((centres @ centres.T)[two_classes].abs().mean()),
        "rank": rn.effective_rank(features),
    }


def on_validation(label: str, epochs: int, seed: int) -> Row:
    """The last checkpoint under the margin attack, and its features on that attack's examples."""
    run = rn.train(**RECIPE | ROWS[label], epochs=epochs, seed=seed)
    settings = run.settings
    images, labels = split(run.data(), None, settings.val_size, settings.split_seed).validation
    model = run.checkpoint("last")
    result = rn.evaluate(model, images, labels, "8/255", "cw", keep_examples=True)
    with torch.no_grad():
        features = model[:-1](result.examples)
    return {
        "clean": result.accuracy["clean"],
        "cw": result.accuracy["cw"],
        **class_geometry(features, labels),
        "train_robust": run.history.train_robust.iloc[-1],
        "machine": machine_text(run.config),
    }


def write_tables() -> None:
    """Put every row that has been measured into README.md."""
    rows = pd.read_csv(HERE / "validation.csv").sort_values(["seed", "label"])
    rows[["clean", "cw", "train_robust"]] *= 100
    full = rows[rows.epochs == 20]
    accuracy = full.pivot(index="label", columns="seed", values=["clean", "cw"])
    accuracy.columns = [f"{name}, seed {seed}" for name, seed in accuracy.columns]
    geometry = full.groupby("label")[["within", "between", "centres", "rank"]].mean()
    by_label = rows.set_index("label")[["epochs", "clean", "cw", "train_robust"]]
    tables = {
        "accuracy": markdown_table(accuracy, ".1f"),
        "geometry": markdown_table(geometry, ".2f"),
        "short": markdown_table(by_label[by_label.epochs == 4].drop(columns="epochs"), ".1f"),
        "tart": markdown_table(by_label[by_label.epochs == 30].drop(columns="epochs"), ".1f"),
    }
    fill_in(HERE / "README.md", tables)


if __name__ == "__main__":
    lengths = [int(text) for text in sys.argv[1:]]
    keys = [key for key in KEYS if not lengths or key["epochs"] in lengths]
    recorded(HERE / "validation.csv", keys, on_validation)
    write_tables()
