"""Train with the defaults on each kind of data, and fill the table of README.md.

    python reports/defaults/measure.py [ROW ...]

Each row is added to results.csv as it comes, and is run again only if it is deleted there. The
standard data sets must be under $ROBUSTNB_DATA.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import robustnb as rn
from robustnb.outputs import fill_in
from robustnb.plots.pages import machine_text, markdown_table, write_csv
from robustnb.runtime.files import locked

HERE = Path(__file__).parent


def photographs() -> Path:
    """Class folders of five Tiny-ImageNet classes, on none of which a recipe was tuned."""
    source, folder = Path(os.environ["ROBUSTNB_DATA"], "tiny-imagenet-200"), Path("runs/photos")
    words = pd.read_csv(source / "words.txt", sep="\t", header=None, index_col=0)[1]
    held_out = pd.read_csv(source / "val/val_annotations.txt", sep="\t", header=None)
    for code in sorted(path.name for path in (source / "train").iterdir())[2:20:4]:
        files = {"train": (source / "train" / code / "images").iterdir()}
        files["test"] = (source / "val/images" / name for name in held_out[0][held_out[1] == code])
        for split, pictures in files.items():
            place = folder / split / words[code].split(",")[0]
            place.mkdir(parents=True, exist_ok=True)
            for picture in pictures:
                shutil.copyfile(picture, place / picture.name)
    return folder


def uneven_pair() -> rn.Dataset:
    """MNIST's threes and eights, as 96% and 4% of 2,500 training and 1,000 test images."""
    mnist, parts = rn.load_dataset("mnist"), []
    for (images, labels), count in ((mnist.train, 2500), (mnist.test, 1000)):
        common, rare = ((labels == digit).nonzero()[:, 0] for digit in (3, 8))
        rows = torch.cat([common[: count * 96 // 100], rare[: count * 4 // 100]])
        parts += [images[rows], (labels[rows] == 8).long()]
    return rn.Dataset("threes and eights", *parts, ["3", "8"])


def tuned(model: str, size: int, **more: Any) -> Callable[[], dict[str, Any]]:
    """The parameters that fine-tune `model` on the photographs."""
    recipe = {"preset": "finetune", "model": model, "image_size": size, "eps": "2/255"}
    return lambda: recipe | {"dataset": photographs()} | more


HEAD_ALONE = {"method": "clean", "epochs": 1, "lr": 1e-12}
ROWS: dict[str, Callable[[], dict[str, Any]]] = {
    "digits": lambda: {"dataset": "digits"},
    **{f"mnist, seed {n}": lambda n=n: {"dataset": "mnist", "seed": n} for n in range(3)},
    **{name: lambda name=name: {"dataset": name} for name in ("cifar10", "cifar100", "svhn")},
    "tiny-imagenet": lambda: {"dataset": "tiny-imagenet"},
    "96 to 4": lambda: {"dataset": uneven_pair()},
    "100 images": lambda: {"dataset": "digits", "train_size": 100},
    "from scratch": lambda: {"dataset": photographs(), "eps": "2/255"},
    "ResNet-18": tuned("timm/resnet18.a1_in1k", 64),
    "DINOv2, head alone": tuned("hf/facebook/dinov2-small", 56, **HEAD_ALONE),
    "DINOv2": tuned("hf/facebook/dinov2-small", 56),
    "ViT, head alone": tuned("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224, **HEAD_ALONE),
    "ViT": tuned("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224),
}


def measured(name: str) -> dict[str, Any]:
    """One row, in percent. Only the final evaluation is not the default one."""
    run = rn.train(**ROWS[name](), attacks="fast", eval_size=1000)
    found = run.results["evaluation"]["best"]
    accuracy, balanced = found["accuracy"], found.get("balanced", {})
    return {
        "row": name,
        "training images": run.record["data"]["train"],
        "eps": run.settings.eps,
        "clean": 100 * accuracy.get("clean_all", accuracy["clean"]),
        "robust": 100 * accuracy["worst"],
        "images attacked": found["samples"]["worst"],
        "balanced clean": 100 * balanced["clean"] if balanced else None,
        "balanced robust": 100 * balanced["worst"] if balanced else None,
        "minutes of training": run.results["train_seconds"] / 60,
        "precision": run.settings.precision,
        "machine": machine_text(run.record),
        "warnings": " ".join(run.results["warnings"]),
    }


def stored() -> pd.DataFrame:
    """The rows so far."""
    file = HERE / "results.csv"
    return pd.read_csv(file) if file.exists() else pd.DataFrame(columns=["row"])


for name in sys.argv[1:] or ROWS:
    if name not in stored().row.tolist():
        row = measured(name)
        with locked(HERE):
            rows = pd.DataFrame([*stored().to_dict("records"), row])
            write_csv(HERE / "results.csv", rows.round(4))

table = stored().set_index("row")
table = table.loc[[name for name in ROWS if name in table.index]]
table["eps"] = table.eps.map(lambda eps: f"{255 * eps:.0f}/255" if eps < 0.05 else f"{eps:g}")
for name in ("training images", "images attacked"):
    table[name] = table[name].map("{:,.0f}".format)
shown = table.drop(columns=["precision", "machine", "warnings"])
fill_in(HERE / "README.md", {"results": markdown_table(shown, ".1f")})
