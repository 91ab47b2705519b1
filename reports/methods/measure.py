"""Each method's cost against `at`, and its loss over a short run on CIFAR-10.

The methods take their epochs in turn, so that a change in the machine's speed touches them alike.
Usage: python reports/methods/measure.py RUN, a CIFAR-10 run of `small` for LAT to start from.
"""

import sys
import time
from itertools import islice
from pathlib import Path
from statistics import fmean

import pandas as pd

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN
from robustnb.plots.pages import write_csv
from robustnb.runs.build import build_run

METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
METHODS += [
    f"{base}+{addon}" for addon in ("las", "rat", "scr") for base in ("trades", "at+awp")
] + ["fs+scr"]
COMMON = {
    "dataset": rn.load_dataset("cifar10"),
    "preset": "quick",
    "train_size": 640,
    "batch_size": 64,
    "epochs": 4,
    "lr": 0.05,
}

variants = {method: {"method": method} for method in METHODS}
variants["at+tart, deciding after 1"] = {"method": "at+tart", "tart_decide_after": 1}
variants["lat"] |= {"weights": sys.argv[1], "lr": 0.01, "lat_steps": 20}
trainings, rows = {}, []
for name, own in variants.items():
    steps = 1 if name.startswith(("fs", "bilateral", "nfgsm", "nuat", "pgi")) else 7
    trainings[name] = build_run(COMMON | own | {"steps": steps}).training
    trainings[name].prepare()
for epoch in range(COMMON["epochs"]):
    for name, training in trainings.items():
        began = time.perf_counter()
        batches = islice(training.batches(), len(training.loader))
        loss = fmean(float(training.step(batch)["loss"]) for batch in batches)
        seconds = time.perf_counter() - began
        rows.append({"method": name, "epoch": epoch, "train_seconds": seconds, "loss": loss})

epochs = pd.DataFrame(rows).set_index(["method", "epoch"])
cost = epochs.train_seconds.div(epochs.train_seconds["at"], level="epoch").groupby(
    "method", sort=False
)
losses = epochs.loss.groupby("method", sort=False)
table = cost.agg(cost="median", least="min", most="max").assign(
    first_loss=losses.first(), last_loss=losses.last()
)
write_csv(Path(__file__).with_name("cifar10.csv"), table.round(2).reset_index())
print(table.round(2).to_string())
