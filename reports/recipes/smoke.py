"""Take two real training steps with each `paper` recipe, on its own network and data.

Only the batch (two images) and the autoencoder's training are cut down.
Usage: python reports/recipes/smoke.py
"""

import functools
import tempfile
from pathlib import Path

import pandas as pd
import torch

from robustnb.data.load import load_dataset
from robustnb.methods.sd import TABLE_1
from robustnb.plots.pages import write_csv
from robustnb.runs.plan import plan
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
        loop = plan(
            read_once,
            method=method,
            dataset=dataset,
            preset="paper",
            recipe=recipe,
            batch_size=2,
            train_size=4,
            cache_dir=scratch,
            **own,
        ).loop
        loop.trainer.prepare()
        settings, before = loop.settings, next(loop.model.parameters()).clone()
        # Late in the run, where warm-ups are over. LAS updates its strategy in the first step.
        loss = loop.train_epoch(0 if "las" in method else settings.epochs - 1)["base_loss"]
        assert not torch.equal(before, next(loop.model.parameters()))
        if (method, dataset) == ("at", "cifar10"):
            write_tensors(Path(scratch, "at.safetensors"), loop.model.state_dict())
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
