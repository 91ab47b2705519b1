"""Train the rows of README.md. What the CSV files have is not run again, and workers can share.

Usage: python reports/sd/measure.py validation [LABEL ...], and after the choice: test LABEL ...
"""

import sys
from pathlib import Path

import torch

import robustnb as rn
from robustnb.data.dataset import split
from robustnb.geometry.gram import unit_rows
from robustnb.plots.pages import machine_text

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "cifar10"))
from ledger import Row, recorded  # noqa: E402

RECIPE = {"dataset": "cifar10", "preset": "mini", "attacks": "none"}
ROWS: dict[str, Row] = {
    "at": {},
    "identity": {"method": "at+sd", "sd_form": "identity"},
    "mcr2": {"method": "at+sd", "sd_form": "mcr2"},
    "at, no augmentation": {"augment": False, "epochs": 10},
    "at+tart, no augmentation": {"method": "at+tart", "augment": False, "epochs": 10},
}
SEEDS = {label: (0,) if "augmentation" in label else (0, 1, 2) for label in ROWS}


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


def on_validation(label: str, seed: int) -> Row:
    """The last checkpoint under the margin attack, and its features on that attack's examples."""
    run = rn.train(**RECIPE | ROWS[label], seed=seed)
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


def on_test(label: str, seed: int) -> Row:
    """Clean accuracy on every test image, and `fast` on the first 2,000."""
    run = rn.train(**RECIPE | ROWS[label], seed=seed)
    accuracy = run.evaluate("fast", "last", eval_size=2000, seed=0).accuracy
    return {"clean": accuracy["clean_all"], "fast": accuracy["fast"]}


if __name__ == "__main__":
    images, *labels = sys.argv[1:]
    keys = [{"label": label, "seed": seed} for label in labels or ROWS for seed in SEEDS[label]]
    keys.sort(key=lambda key: ("augmentation" in key["label"], key["seed"]))
    recorded(HERE / f"{images}.csv", keys, {"validation": on_validation, "test": on_test}[images])
