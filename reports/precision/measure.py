"""Is a training attack in int8 or bf16 as strong as one in fp32? Fills the tables of README.md.

python reports/precision/measure.py
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import robustnb as rn
from robustnb.models.adapter import frozen
from robustnb.models.int8 import has_int8
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table, write_csv
from robustnb.samples import Samples
from robustnb.studies.statistics import paired, spread

HERE = Path(__file__).parent
KINDS: dict[str, dict[str, Any]] = {
    "fp32": {"precision": "fp32", "attack_precision": "same"},
    "int8": {"precision": "fp32", "attack_precision": "int8"},
    "bf16": {"precision": "bf16", "attack_precision": "same"},
}
RECIPE: dict[str, Any] = {"dataset": "cifar10", "preset": "quick", "device": "cpu", "val_size": 256}
SMALL = RECIPE | {"steps": 7, "epochs": 2, "muon_lr": 0.02, "attacks": "cw"}
SMALL |= {"batch_size": 128, "shift": 1, "muon_decay": 0.1, "ema": 0}
RESNET = RECIPE | {"model": "preactresnet18", "steps": 1, "epochs": 1, "train_size": 12_000}
RESNET |= {"muon_lr": 0.01, "precision": "bf16", "val_size": 32, "attacks": "none"}


def rise(model: torch.nn.Module, method: str, kind: str, samples: Samples) -> float:
    """How far PGD-7 of that kind raises the base's objective, which is then measured in fp32."""
    model, total = deepcopy(model), 0.0
    optimiser = torch.optim.SGD(model.parameters())
    own = {"sd_d": "auto", "sd_k": "auto", "sd_form": "identity"} if "sd" in method else {}
    trainer = rn.Trainer(model, method, optimiser, steps=7, **KINDS[kind], **own)
    trainer.set_up(samples.take(slice(64)), 64)
    trainer.prepare()
    exact = rn.Trainer(model, method, optimiser, precision="fp32")
    exact.set_up(samples.take(slice(64)), 64)
    for rows in torch.arange(len(samples.labels)).split(64):
        clean, labels = samples.images[rows] / 255, samples.labels[rows]
        trainer.method.perturb(
            step := rn.Step(trainer.setup, clean, labels, clean, rows, trainer.generator)
        )
        step.setup, network = exact.setup, exact.setup.network
        with frozen(model), torch.no_grad():
            objective = trainer.method.base.objective(step)
            total += float(objective(network(step.adversarial)) - objective(network(clean)))
    return total


assert has_int8(), "This needs a processor with VNNI."
runs = {(k, s): rn.train(**SMALL | KINDS[k], seed=s) for s in range(3) for k in KINDS}
table = pd.DataFrame(
    {"attack": kind, "seed": seed, **run.results["accuracy"]["last"]}
    for (kind, seed), run in runs.items()
)
write_csv(HERE / "runs.csv", table)
groups = table.groupby("attack", sort=False)
trained = groups[["clean", "cw"]].agg(spread)
for kind in ("int8", "bf16"):
    found = paired(*(100 * groups.get_group(k).cw for k in (kind, "fp32")))
    trained.loc[kind, "cw minus fp32's"] = "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format(
        **found
    )
fill_in(HERE / "README.md", {"trained": markdown_table(trained)})

rows = {}
for run, count in ((runs["fp32", 0], 1024), (rn.train(**RESNET), 128)):
    for method in ("at", "at+sd", "trades"):
        rises = {k: rise(run.model, method, k, run.trained_on().take(slice(count))) for k in KINDS}
        row = {k: 100 * rises[k] / rises["fp32"] for k in ("int8", "bf16")}
        clean = f"{100 * run.results['accuracy']['best']['clean']:.1f}"
        rows[f"{run.settings.model}, {method}"] = {"clean": clean, "images": count} | row
rises = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model, attack")
fill_in(HERE / "README.md", {"rise": markdown_table(rises, ".1f")})
