"""Do the runs that are still to do, then test each claim of plan.md and fill in the study's page.

Usage: python reports/cifar10/verdicts.py [paper]
"""

import sys
from typing import Any

import pandas as pd
import torch
from run import run_all

import robustnb as rn
from robustnb.plots.pages import fill_in, markdown_table, write_csv, write_figures
from robustnb.plots.style import RED
from robustnb.runs.plan import plan
from robustnb.runtime.randomness import stream
from robustnb.studies.report import differences_table, plot_differences
from robustnb.studies.study import Study, holm, paired, spread, verdict

# Method, base, measure, and the paper's difference: SD's Table 2 and TART's Table III, where
# "robust" is AutoAttack's column.
SD = [
    ("at+sd", "at", "robust", 53.91 - 51.69),
    ("trades+sd", "trades", "robust", 55.03 - 53.40),
    ("at+awp+sd", "at+awp", "robust", 57.91 - 53.90),
    *((f"at+sd ({name})", "at", "robust", 53.91 - 51.69) for name in ("gram", "rate", "tuned")),
    ("at+sd", "at", "clean", 86.43 - 85.17),
    ("trades+sd", "trades", "clean", 85.99 - 85.72),
    ("at+awp+sd", "at+awp", "clean", 87.79 - 85.57),
    ("at+sd (overfit)", "at (overfit)", "gap", None),
]
TART = [
    ("at+tart", "at", "clean", 83.73 - 81.76),
    ("trades+tart", "trades", "clean", 81.95 - 79.85),
    ("at+tart", "at", "robust", 36.58 - 35.89),
    ("trades+tart", "trades", "robust", 38.26 - 37.80),
    *(
        ("at+tart", f"at+tart ({rule})", measure, None)
        for rule in ("random", "reverse")
        for measure in ("clean", "robust")
    ),
]


def main_measures(study: Study) -> list[dict[str, Any]]:
    """Each run's robust accuracy, and its clean accuracy on the whole test set."""
    test = study.configurations[0].parameters["dataset"].test
    return [
        {
            "label": label,
            "seed": seed,
            "clean": rn.evaluate(run.model, *test, attacks="none").accuracy["clean"],
            "robust": run.results["accuracy"]["best"]["worst"],
        }
        for (label, seed), run in study.finished.items()
    ]


def overfit_measures(study: Study) -> list[dict[str, Any]]:
    """The robust gap of each run's last checkpoint."""
    train = plan(**study.configurations[0].parameters).loop.source.samples
    sample = train.take(torch.randperm(len(train.labels), generator=stream("gap"))[:250])
    rows = []
    for (label, seed), run in study.finished.items():
        seen = rn.evaluate(run.checkpoint("last"), *sample, attacks=run.settings.attacks)
        train_robust, test = seen.accuracy["worst"], run.results["accuracy"]["last"]["worst"]
        row = {"label": f"{label} (overfit)", "seed": seed, "train_robust": train_robust}
        rows.append(row | {"robust": test, "gap": train_robust - test})
    return rows


def tested(measures: pd.DataFrame) -> pd.DataFrame:
    """A row for each planned comparison."""
    points, rows = 100 * measures.set_index(["label", "seed"]).sort_index(), []
    for label, base, name, claimed in SD + TART:
        ours, theirs = points[name][label], points[name][base]
        row = {"label": label, "base": base, "accuracy": name, "seeds": len(ours)}
        rows.append(row | {"paper": claimed} | paired(ours, theirs[ours.index]))
    table = pd.DataFrame(rows).set_index("label")
    table["p_holm"] = holm(table.p.reset_index(drop=True)).to_numpy()
    return table.assign(verdict=table.apply(verdict, axis=1))


def write_page(main: Study, measures: pd.DataFrame) -> None:
    """The tables and the plot of the verdicts."""
    table, groups = tested(measures), measures.groupby("label", sort=False)
    plotted = table[table.accuracy != "gap"]
    figure = plot_differences(plotted)
    pairs = list(dict.fromkeys(zip(plotted.index, plotted.base, strict=True)))
    for panel, (_, rows) in zip(figure.axes, plotted.groupby("accuracy", sort=False), strict=True):
        heights = [pairs.index(pair) for pair in zip(rows.index, rows.base, strict=True)]
        panel.plot(rows.paper, heights, "x", color=RED, label="the paper's, at its own scale")
    figure.legends.clear()
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper right", ncols=2, frameon=False, fontsize=8)

    shown = table.drop(columns="seeds").assign(paper=table.paper.map("{:+.1f}".format, "ignore"))
    means = groups[["clean", "robust", "train_robust", "gap"]].agg(spread)
    overfit = groups.gap.count() > 0
    write_csv(main.path / "measures.csv", measures)
    parts = {
        "plot": write_figures(main.path, {"claims": figure}),
        "sd": differences_table(shown[: len(SD)]),
        "tart": differences_table(shown[len(SD) :]),
        "means": markdown_table(means.loc[~overfit, ["clean", "robust"]]),
        "overfit": markdown_table(means.loc[overfit, ["train_robust", "robust", "gap"]]),
    }
    fill_in(main.path / "README.md", parts)


if __name__ == "__main__":
    main, overfit = run_all(paper=sys.argv[1:] == ["paper"])
    write_page(main, pd.DataFrame(main_measures(main) + overfit_measures(overfit)))
