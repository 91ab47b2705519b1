"""The plan's runs of PreActResNet-18, for a GPU. Workers can share them.

Usage: python reports/converged/resnet.py EPOCHS
"""

import sys
from functools import partial

import measures
from ledger import Row, recorded
from run import HERE, SEEDS, parameters_of

import robustnb as rn

RECIPE = {"dataset": "cifar10", "preset": "fast", "device": "cuda", "val_size": 200}
ROWS: dict[str, Row] = {
    "at": {},
    "at+sd": {"sd_lambda": parameters_of("whole", "at+sd")["sd_lambda"]},
    "at+tart": {},
}


def measured(epochs: int, label: str, seed: int, attack: str) -> Row:
    """Train one run if need be, and attack its last checkpoint."""
    run = rn.train(**RECIPE, **ROWS[label], method=label, epochs=epochs, seed=seed, attacks="none")
    found = run.evaluate(attack, "last", eval_size=1000, seed=0, device=run.settings.device)
    row = {"clean": found.accuracy["clean_all"], "worst": found.accuracy[attack]}
    return {"epochs": epochs} | row | measures.provenance(run)


if __name__ == "__main__":
    for attack in ("cw", "fast"):  # the cheap one first, in case time runs out
        keys = [{"label": label, "seed": s, "attack": attack} for s in SEEDS for label in ROWS]
        recorded(HERE / "resnet.csv", keys, partial(measured, int(sys.argv[1])))
