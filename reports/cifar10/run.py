"""The runs of plan.md. What tuning.csv and runs.csv have is not run again, and workers can share.

Usage: python reports/cifar10/run.py [SETTING [LABEL ...]]
"""

import sys
from pathlib import Path

import measures
from ledger import Row, recorded

import robustnb as rn

HERE, SEEDS, TUNING_SEED = Path(__file__).parent, (0, 1, 2), 9
COMMON = {"dataset": "cifar10", "preset": "quick", "precision": "fp32", "attacks": "none"}
SUBSET = {"train_size": 10_000, "epochs": 30, "steps": 2, "batch_size": 128}
RECIPES: dict[str, Row] = {
    "whole": {},
    "subset": SUBSET | {"shift": 0, "muon_lr": 0, "ema": 0},
}
TUNED_AT = {"whole": "last", "subset": "best"}  # the checkpoint that tuning judges
RATES = {"whole": (0.2, 0.1, 0.4), "subset": (0.1, 0.05, 0.2)}
LAMBDAS = (0.5, 0.15, 0.05)
CALIBRATED = {"sd_d": "auto", "sd_k": "auto", "sd_form": "identity", "sd_omega": 0.05}
CURVE = {f"at, {n}/255": {"eps": n / 255, "eval_eps": 8 / 255} for n in (4, 6, 10)}
ROWS: dict[str, dict[str, Row]] = {
    "whole": {
        "at": {},
        **CURVE,
        "at+sd": {"method": "at+sd"},
        "SD's loss alone": {"method": "at+sd", "sd_attack": False},
        "SD's attack alone": {"method": "at+sd", "sd_lambda": 0},
        "at+tart": {"method": "at+tart", "tart_tangent": "autoencoder"},
        "a random half": {"method": "at+tart", "tart_rule": "random"},
    },
    "subset": {
        **{method: {"method": method} for method in ("at", "at+awp", "at+sd", "at+awp+sd")},
        "at+awp, SD's loss alone": {"method": "at+awp+sd", "sd_attack": False},
        "at+awp, SD's attack alone": {"method": "at+awp+sd", "sd_lambda": 0},
    },
}
MAIN = {"at", "at+sd", "at+tart", "a random half", "at+awp", "at+awp+sd"}


def tuned(setting: str, name: str, values: tuple[float, ...], **parameters: object) -> Row:
    """The value of `name` that is most robust on validation images. The first wins a tie."""

    def trial(setting: str, name: str, value: float) -> Row:
        given = COMMON | RECIPES[setting] | parameters | {name: value}
        return measures.on_validation(rn.train(**given, seed=TUNING_SEED), TUNED_AT[setting])

    keys = [{"setting": setting, "name": name, "value": value} for value in values]
    trials = recorded(HERE / "tuning.csv", keys, trial)
    return {name: float(trials.value[trials.cw.idxmax()])}


def parameters_of(setting: str, label: str) -> Row:
    """A row's parameters, after any tuning that it needs."""
    own, found = ROWS[setting][label], tuned(setting, "lr", RATES[setting])
    if "sd" in own.get("method", ""):
        found |= CALIBRATED
        if "sd_lambda" not in own:
            found |= tuned(setting, "sd_lambda", LAMBDAS, method="at+sd", **found)
    return COMMON | RECIPES[setting] | found | own


def measured(setting: str, label: str, seed: int) -> Row:
    """Train one run, and measure it."""
    run = rn.train(**parameters_of(setting, label), seed=seed)
    row = measures.on_test(run, "last") | measures.on_training(run) | measures.attack_strength(run)
    if setting == "subset":
        row |= {f"best_{name}": value for name, value in measures.on_test(run, "best").items()}
    if seed == SEEDS[0] and label in MAIN:
        row |= measures.confirmed(run)
    return row | measures.provenance(run)


if __name__ == "__main__":
    for setting in sys.argv[1:2] or ROWS:
        labels = sys.argv[2:] or [*ROWS[setting]]
        keys = [{"setting": setting, "label": name, "seed": s} for s in SEEDS for name in labels]
        recorded(HERE / "runs.csv", keys, measured)
