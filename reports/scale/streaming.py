"""Memory and speed with images that stay on disk. On Linux: python reports/scale/streaming.py"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from measure import apart
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

import robustnb as rn
from robustnb.data.batches import BatchLoader
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table

TRIVIAL = {"method": "at", "steps": 1, "epochs": 1, "batch_size": 64, "val_size": 64}
TRIVIAL |= {"attacks": "none", "augment": False}


def photographs(folder: Path, count: int) -> Path:
    """JPEGs of 500x375 that all differ, in ten classes."""
    dice = np.random.default_rng(0)
    mosaic = Image.fromarray(dice.integers(256, size=(300, 400, 3), dtype=np.uint8))
    mosaic = mosaic.resize((2000, 1500))
    for n in range(count):
        (file := folder / f"{n % 10}/{n}.jpg").parent.mkdir(parents=True, exist_ok=True)
        top, left = 5 * (n // 200), 5 * (n % 200)
        mosaic.crop((left, top, left + 500, top + 375)).save(file, quality=90)
    return folder


def loading(parameters: dict[str, object]) -> dict[str, float]:
    """The seconds of two calls of `load_dataset`, of which the first finds nothing in the cache."""
    seconds = {}
    for call in ("first call (s)", "second call (s)"):
        began = time.perf_counter()
        rn.load_dataset(**parameters)
        seconds[call] = time.perf_counter() - began
    return seconds


def peaks(parameters: dict[str, object]) -> dict[str, float]:
    """The most memory that a run and its workers hold at the end of any step."""
    seen, step = [], rn.Trainer.train_on

    def watched(trainer: rn.Trainer, batch: object) -> object:
        held = [p.memory_info() for p in (psutil.Process(), *psutil.Process().children())]
        seen.append([sum(m.rss for m in held), sum(m.rss - m.shared for m in held)])
        return step(trainer, batch)

    rn.Trainer.train_on = watched
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
    with tempfile.TemporaryDirectory() as folder:
        rn.train(**TRIVIAL | parameters, model=model, run_dir=folder)
    resident, private = np.max(seen, 0) / 1e9
    return {"resident (GB)": resident, "private (GB)": private}


def speeds(folder: Path, workers: int) -> dict[str, float]:
    """Median images a second, as floats in batches of 64, over five interleaved passes."""
    steps = [transforms.RandomResizedCrop(224), transforms.ToTensor()]
    theirs = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(theirs, 64, shuffle=True, num_workers=workers)
    data = rn.load_dataset(folder, image_size=224, crop="random", workers=workers)
    rates = []
    for number in range(5):
        row = {}
        for name, batches in (
            ("ImageFolder", loader),
            ("ours", BatchLoader(data.whole, 64).epoch(number)),
        ):
            began = time.perf_counter()
            row[name] = sum(len(batch[1]) for batch in batches) / (time.perf_counter() - began)
        rates.append(row | {"ratio": row["ours"] / row["ImageFolder"]})
    return pd.DataFrame(rates).median().to_dict()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_CACHE_HOME"] = home
        crops, memory, seconds = {"image_size": 224, "crop": "random", "workers": 1}, {}, {}
        for count in (2000, 20_000):
            folder = photographs(Path(home, str(count)), count)
            seconds[f"{count:,} photographs"] = apart(loading, crops | {"dataset": folder})
            memory[f"{count:,} photographs"] = apart(peaks, crops | {"dataset": folder})
        resized = {"dataset": Path(home, "2000"), "image_size": 64}
        seconds["2,000 photographs, indexed, into memory"] = apart(loading, resized)
        seconds["CIFAR-10, from parquet"] = apart(loading, {"dataset": "cifar10"})
        images = np.ones((1_000_000, 32, 32, 3), np.uint8)
        np.savez(f"{home}/extra.npz", image=images, label=np.arange(len(images)) % 10)
        del images
        memory["CIFAR-10"] = apart(peaks, {"dataset": "cifar10"})
        more = {"dataset": "cifar10", "extra_data": f"{home}/extra.npz"}
        memory["CIFAR-10 and 3.1 GB of extra data"] = apart(peaks, more)
        few = photographs(Path(home, "few"), 640)
        rates = {workers: speeds(few, workers) for workers in (0, 1, 2)}
    tables = {
        "loading": markdown_table(pd.DataFrame(seconds).T.rename_axis("data"), ".2f"),
        "memory": markdown_table(pd.DataFrame(memory).T.rename_axis("an epoch of"), ".2f"),
        "speed": markdown_table(pd.DataFrame(rates).T.rename_axis("workers"), ".2f"),
    }
    fill_in(Path(__file__).with_name("README.md"), tables)
