"""Our attacks on two published models, and `fast` against AutoAttack on those and one of ours.

Usage: python reports/evaluation/measure.py FOLDER RUN, where FOLDER holds the published checkpoints
and RUN is a CIFAR-10 run.
"""

import sys
from pathlib import Path

import pandas as pd

import robustnb as rn
from robustnb.plots.pages import fill_in, markdown_table
from robustnb.runs.checkpoints import evaluate_checkpoint

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from published import MEAN, STD

PAGE = Path(__file__).with_name("README.md")
PUBLISHED = {"resnet2b": (69.25, 54.82), "resnet4b": (77.20, 61.41)}
models = {
    name: {"model": f"published:{name}", "weights": f"{sys.argv[1]}/cifar10_{name}.pth"}
    | {"mean": MEAN, "std": STD, "dataset": "cifar10", "eps": "2/255"}
    for name in PUBLISHED
}

rows = {}
for name, (clean, robust) in PUBLISHED.items():
    found = evaluate_checkpoint(**models[name], attacks="pgd20,cw")
    standing = found.samples.take(found.result.survived["worst"])
    close = standing.take(~rn.evaluate(found.model, *standing, "2.25/255", "cw").survived["cw"])
    broken = ~rn.evaluate(found.model, *close, "2/255", "fast").survived["fast"]
    rows[name] = {key: 100 * found.result.accuracy[key] for key in ("clean", "pgd20", "cw")} | {
        "both": 100 * found.result.accuracy["worst"],
        "close calls": f"{len(broken)} images",
        "worst": 100 * (len(standing.labels) - broken.sum().item()) / len(found.samples.labels),
        "published clean": clean,
        "published PGD": robust,
    }
table = pd.DataFrame(rows).T.rename_axis("accuracy (%)")
fill_in(PAGE, {"published": markdown_table(table, ".2f")})

rows = {}
for name, model in (models | {"small, fast preset": {"run_dir": sys.argv[2]}}).items():
    result = evaluate_checkpoint(**model, attacks="fast,autoattack", eval_size=200).result
    rows[name] = {f"{a} (%)": 100 * result.accuracy[a] for a in ("fast", "autoattack")}
    rows[name] |= {f"{a} (s)": result.seconds[a] for a in ("fast", "autoattack")}
fill_in(PAGE, {"fast": markdown_table(pd.DataFrame(rows).T.rename_axis("model"), ".1f")})
