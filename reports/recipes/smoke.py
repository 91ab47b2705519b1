"""Take two real training steps with each `paper` recipe, on its own network and data.

Only the batch (two images) and the autoencoder's training are cut down.
Usage: python reports/recipes/smoke.py
"""

import functools
import tempfile
from itertools import islice
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from robustnb.data.load import load_dataset
from robustnb.methods.sd import TABLE_1
from robustnb.plots.pages import write_csv
from robustnb.runs.build import build_run
from robustnb.runtime.files import write_tensors

read_once = functools.cache(load_dataset)
TART_BASES = ("at", "trades", "mart", "gairat")
COMPARATORS = ["mart", "gairat", "fat", "sat", "lbgat", "bilateral", "lat", "fs+scr"]
COMPARATORS += [
    f"{base}+{addon}" for addon in ("scr", "rat", "las") for base in ("at", "trades", "at+awp")
]
ROWS = [(base + addon, dataset, "auto") for base, dataset in TABLE_1 for addon in ("+sd", "")]
ROWS += [
    (method, "cifar10", "tart")
    for method in ("clean", *TART_BASES, *(f"{b}+tart" for b in TART_BASES))
]
ROWS += [(method, "cifar10", "auto") for method in COMPARATORS]

found = []
with tempfile.TemporaryDirectory() as scratch:
    for method, dataset, recipe in ROWS:
        own = (
            {"tart_fit_steps": 20}
            if "tart" in method
            else {"weights": f"{scratch}/at.safetensors"}
            if method == "lat"
            else {}
        )
        given = {"method": method, "dataset": dataset, "preset": "paper", "recipe": recipe}
        given |= {"batch_size": 2, "train_size": 4, "cache_dir": scratch}
        training = build_run(given | own, read=read_once).training
        training.prepare()
        settings, before = training.config, next(training.model.parameters()).clone()
        # Late in the run, where warm-ups are over. LAS updates its strategy in the first step.
        first = 0 if "las" in method else training.total_steps - 2
        training.load_state_dict(training.state_dict() | {"steps_taken": first})
        loss = fmean(float(training.step(b)["base_loss"]) for b in islice(training.batches(), 2))
        assert not torch.equal(before, next(training.model.parameters()))
        if (method, dataset) == ("at", "cifar10"):
            write_tensors(Path(scratch, "at.safetensors"), training.model.state_dict())
        found.append(
            {
                "method": method,
                "dataset": dataset,
                "recipe": settings.recipe,
                "model": settings.model,
                "loss": round(loss, 3),
            }
        )
        print(found[-1], flush=True)
        write_csv(Path(__file__).with_name("smoke.csv"), pd.DataFrame(found))
