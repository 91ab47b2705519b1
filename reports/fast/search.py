"""The search for the recipe that gets furthest in a fixed time. It sees no test image.

Usage: OMP_NUM_THREADS=1 python reports/fast/search.py [LABEL ...]. It runs the trials of
trials.txt that search.csv lacks, or only those that are named.
"""

import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import robustnb as rn
from robustnb.models.build import build_model
from robustnb.models.networks import Residual
from robustnb.plots.pages import write_csv
from robustnb.runs.build import build_run
from robustnb.runs.training import Training
from robustnb.runtime.randomness import seeded

HERE, DATA = Path(__file__).parent, rn.load_dataset("cifar10")
START: dict[str, Any] = {"method": "at", "model": "small", "steps": 1, "step_size": "10/255"}
START |= {"batch_size": 256, "lr": 0.2, "muon_lr": 0.02, "muon_decay": 0.1}
START |= {"shift": 2, "ema": 0.99, "seed": 9}
CALIBRATED = {"sd_d": "auto", "sd_k": "auto", "sd_form": "identity"}  # as SD was in these trials


def shaped(shape: str) -> nn.Module:
    """`32x0/64x2/128x0/pool`: each stage halves the image, and adds so many residual layers."""
    *stages, head = shape.split("/")
    layers, before = [build_model("small", DATA.train_images, 10)[0]], 3

    def layer(a: int, b: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(a, b, kernel, stride, 1, bias=False), nn.BatchNorm2d(b), nn.SiLU()]

    for width, depth in (map(int, stage.split("x")) for stage in stages):
        layers += layer(before, width, 4 if before == 3 else 3, 2)
        layers += [Residual(*layer(before := width, width)) for _ in range(depth)]
        before = width
    if head == "pool":
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 10)]
    else:
        hidden = nn.Linear(before * (32 >> len(stages)) ** 2, int(head), bias=False)
        layers += [nn.Flatten(), hidden, nn.BatchNorm1d(int(head)), nn.SiLU()]
        layers += [nn.Linear(int(head), 10)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train_for(training: Training, seconds: float, early: dict[str, str]) -> float:
    """Train until the time is up, and return the epochs. `early` holds for its first half."""
    training.prepare()
    began, trainer = time.perf_counter(), training.trainer
    late = first = trainer.setup
    if "steps" in early:
        first = replace(late, steps=int(early["steps"]), step_size=10 / 255)
    for batch in (batch for epoch in count() for batch in training.loader.epoch(epoch)):
        if (done := (time.perf_counter() - began) / seconds) >= 1:
            break
        if "side" in early and done < 0.5:
            batch = batch._replace(
                images=F.interpolate(batch.images, int(early["side"]), mode="bilinear")
            )
        trainer.setup = first if done < 0.5 else late
        trainer.total_steps = round((trainer.steps_taken + 1) / done)
        for group, peak in zip(training.optimiser.param_groups, training.peak_rates, strict=True):
            group["lr"] = peak * training.schedule(done)
        trainer.train_on(batch)
        training.ema.update(trainer.steps_taken)
    return trainer.steps_taken / len(training.loader)


def scores(training: Training) -> dict[str, float]:
    """Accuracy in percent on the validation images: clean, and under PGD-20 on the margin."""
    with training.ema.in_place():
        found = rn.evaluate(training.model.eval(), *training.validation, attacks="cw").accuracy
    return {"clean": 100 * found["clean"], "robust": 100 * found["cw"]}


def trial(seconds: float, changes: dict[str, str]) -> dict[str, float]:
    """What `START` reaches with some `changes`."""
    early = {k[6:]: changes.pop(k) for k in [*changes] if k.startswith("early_")}
    given = START | changes
    if given["steps"] != 1:
        del given["step_size"]
    if "/" in given["model"]:
        with seeded(given["seed"], "weights"):
            given["model"] = shaped(given["model"])
    given |= CALIBRATED if "sd" in given["method"] else {}
    training = build_run({"dataset": DATA, "preset": "fast", "val_size": 2500, **given}).training
    return {"epochs": train_for(training, seconds, early), **scores(training)}


if __name__ == "__main__":
    while True:
        table = pd.read_csv(file) if (file := HERE / "search.csv").exists() else pd.DataFrame()
        trials = (line.split("|") for line in (HERE / "trials.txt").read_text().splitlines())
        left = [t for t in trials if t[0].strip() not in {*table.get("label", ())}]
        if not (left := [t for t in left if t[0].strip() in sys.argv[1:] or not sys.argv[1:]]):
            break
        label, seconds, changes = map(str.strip, left[0])
        row = {"label": label, "seconds": int(seconds), "changes": changes}
        row |= trial(int(seconds), dict(pair.split("=") for pair in changes.split()))
        table = pd.read_csv(file) if file.exists() else None
        write_csv(file, pd.concat([table, pd.DataFrame([row])]).round(2))
