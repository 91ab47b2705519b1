"""Every run of the study in plan.md. Several workers can share them; verdicts.py goes on from here.

Usage: python reports/cifar10/run.py [paper]
"""

import sys
import time
from pathlib import Path
from typing import Any

import robustnb as rn
from robustnb.studies.study import Study

SD_READINGS = "at+sd,at+sd (rate)=at+sd[sd_form=rate]"
METHODS = (
    f"at,{SD_READINGS},at+sd (gram)=at+sd[sd_form=gram],at+gmd,at+awp,at+awp+sd,"
    "at+tart,at+tart (random)=at+tart[tart_rule=random],"
    "at+tart (reverse)=at+tart[tart_rule=reverse],at (half budget)=at[eps=4/255;eval_eps=8/255],"
    "trades,trades+sd,trades+tart"
)
SMALL = {"preset": "quick", "model": "narrow", "epochs": 2, "val_size": 500, "device": "cpu"}
SMALL |= {"attacks": "fast", "eval_size": 1000}
SMALL |= {"steps": 2, "batch_size": 128, "shift": 1, "muon_lr": 0, "ema": 0}
SMALL_OVERFIT = {"train_size": 2000, "epochs": 30, "val_size": 200, "batch_size": 64}
PAPER = {"preset": "paper", "recipe": "sd", "attacks": "pgd20,autoattack"}


def finished(folder: Path, methods: str, seeds: str, **parameters: Any) -> Study:
    """A study, once no other worker is still busy with one of its runs."""
    while True:
        study = rn.compare(methods, seeds, study_dir=folder, **parameters)
        if "not finished" not in study.missing.values():
            return study
        time.sleep(15)


def winner(*studies: Study) -> dict[str, Any]:
    """The parameters of the configuration that is most robust on validation images."""
    scores = [
        (study.runs.set_index("label").val_robust[c.label], c.parameters)
        for study in studies
        for c in study.configurations
    ]
    return max(scores, key=lambda pair: pair[0])[1]


def run_all(paper: bool) -> tuple[Study, Study]:
    """The main study and the one that overfits."""
    home = Path("runs/paper-study") if paper else Path(__file__).parent
    common = {"dataset": rn.load_dataset("cifar10"), **(PAPER if paper else SMALL)}
    tuning = common | {"attacks": "none", "val_size": 1000}
    base = finished(home / "tuning-lr", "at", "9", sweep="lr=0.025,0.05,0.1,0.2,0.4,0.8", **tuning)
    lr = winner(base)["lr"]
    best = winner(
        finished(
            home / "tuning-lambda", "at+sd", "9", sweep="sd_lambda=0.1,0.5,2.5", lr=lr, **tuning
        ),
        finished(
            home / "tuning-gamma",
            "at+sd (rate)=at+sd[sd_form=rate]",
            "9",
            sweep="sd_gamma=0.2,0.5,0.8",
            lr=lr,
            **tuning,
        ),
    )
    tuned = ";".join(f"{name}={value}" for name, value in best.items() if name.startswith("sd_"))
    main = finished(home, f"{METHODS},at+sd (tuned)=at+sd[{tuned}]", "0,1,2", lr=lr, **common)
    overfit = common | {"augment": False} | ({} if paper else SMALL_OVERFIT)
    return main, finished(home / "overfit", "at,at+sd", "0,1,2", **overfit)


if __name__ == "__main__":
    run_all(paper=sys.argv[1:] == ["paper"])
