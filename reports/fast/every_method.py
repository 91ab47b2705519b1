"""Is `quick`'s searched recipe as good for every method as SGD with two steps, in the same time?

Usage: OMP_NUM_THREADS=1 python reports/fast/every_method.py. It goes on from every_method.csv.
"""

import pandas as pd
from search import CALIBRATED, DATA, HERE, scores, train_for

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN
from robustnb.plots.pages import write_csv
from robustnb.runs.build import build_run

SECONDS, FILE = 20, HERE / "every_method.csv"
METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
METHODS.remove("lat")  # which starts from weights, and so keeps SGD

rows = pd.read_csv(FILE).to_dict("records") if FILE.exists() else []
for method in (m for m in METHODS if m not in [row["method"] for row in rows]):
    common = {"dataset": DATA, "method": method, "preset": "quick", "seed": 9}
    common |= CALIBRATED if method == "at+sd" else {}
    sgd = {"batch_size": 128, "shift": 1, "muon_lr": 0, "ema": 0}
    if method.startswith("at") and "las" not in method:
        sgd["steps"] = 2
    row = {"method": method}
    for name, changes in (("sgd", sgd), ("quick", {})):
        training = build_run(common | changes).training
        train_for(training, SECONDS, {})
        row |= {f"{name} {measure}": value for measure, value in scores(training).items()}
    write_csv(FILE, pd.DataFrame(rows := [*rows, row]).round(2))
