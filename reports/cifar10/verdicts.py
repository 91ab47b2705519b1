"""Fill in the study's tables and plots from tuning.csv and runs.csv. It trains nothing.

Usage: python reports/cifar10/verdicts.py
"""

import pandas as pd
from claims import CONTROL, tested, verdicts, with_measures
from matplotlib.figure import Figure
from run import CURVE, HERE, ROWS

from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table, write_figures
from robustnb.plots.style import BLUE, GREY, RED, legend_above, panels
from robustnb.studies.report import plot_tradeoff
from robustnb.studies.statistics import spread

MEASURES = {
    "whole": ["clean", "robust", "gap"],
    "subset": ["best clean", "best robust", "clean", "robust", "gap"],
}


def interval(row: pd.Series) -> str:
    """A difference, and its 95% interval."""
    return "{difference:+z.1f} ({low:+z.1f} to {high:+z.1f})".format(**row)


def by_label(runs: pd.DataFrame, setting: str) -> pd.api.typing.DataFrameGroupBy:
    """A setting's runs, in the plan's order."""
    own = runs[runs.setting == setting]
    return own.groupby(pd.Categorical(own.label, [*ROWS[setting]]), observed=True)


def means_table(runs: pd.DataFrame, setting: str) -> str:
    """Means and standard deviations over the seeds."""
    groups = by_label(runs, setting)
    table = groups[MEASURES[setting]].agg(spread)
    table.insert(0, "seeds", groups.size())
    return markdown_table(table.assign(minutes=groups.minutes.mean()).rename_axis("row"), ".0f")


def control_table(runs: pd.DataFrame) -> str:
    """The three conditions on which the subset counts."""
    base = 100 * by_label(runs, "subset").get_group("at")[["gap", "best robust"]].mean()
    gain = pd.Series(tested(runs, CONTROL))
    rows = {
        "The gap of at is 20 points or more": (f"{base.gap:.1f}", base.gap >= 20),
        "Its best checkpoint is 25% robust or more": (
            f"{base['best robust']:.1f}",
            base["best robust"] >= 25,
        ),
        "AWP raises the last checkpoint's robust accuracy": (interval(gain), gain.low > 0),
    }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["measured", "met"])
    return markdown_table(table.replace({True: "yes", False: "no"}).rename_axis("condition"))


def verdicts_table(table: pd.DataFrame) -> str:
    """A line for each comparison, with the marks that README.md explains."""
    lines = []
    for _, row in table.iterrows():
        line = {"claim": row.claim, "setting": row.setting, "measure": row.measure}
        line["comparison"] = f"{row.label} less {row.base}"
        if pd.notna(row.paper):
            excluded = row.paper < row.low or row.paper > row.high
            line["the paper's"] = f"{row.paper:+.1f}{'‡' * excluded}"
        if pd.notna(row.difference):
            line["ours"] = interval(row)
        lines.append(line | {"verdict": row.verdict + "†" * (row.p < 0.05 <= row.p_holm)})
    columns = ["claim", "setting", "comparison", "measure", "the paper's", "ours", "verdict"]
    return markdown_table(pd.DataFrame(lines, columns=columns).set_index("claim"))


def strength_table(runs: pd.DataFrame) -> str:
    """For each row with SD's attack term, the rise in loss with the term against that without."""
    own = runs.dropna(subset="rise_with_term")
    share = (own.rise_with_term / own.rise_plain).groupby([own.setting, own.label], sort=False)
    return markdown_table(share.agg(spread).to_frame("rise with the term, in % of that without"))


def check_table(runs: pd.DataFrame) -> str:
    """`fast` beside standard AutoAttack."""
    own = 100 * runs.set_index(["setting", "label"])[["fast_250", "autoattack_250"]].dropna()
    return markdown_table(own.sort_index().set_axis(["fast", "AutoAttack"], axis=1), ".1f")


def tuning_table(trials: pd.DataFrame) -> str:
    """Every trial."""
    table = trials.astype({"value": str}).set_index(["setting", "name", "value"]).sort_index()
    return markdown_table(100 * table, ".1f")


def plot_claims(table: pd.DataFrame) -> Figure:
    """Our intervals, beside the papers' figures."""
    rows = table.dropna(subset="difference").reset_index()
    names = rows.measure + ": " + rows.label + " less " + rows.base + ", " + rows.setting
    with panels(1, size=(7, 1 + 0.24 * len(rows))) as (figure, (axes,)):
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.hlines(rows.index, rows.low, rows.high, color=BLUE)
        axes.plot(rows.difference, rows.index, "o", color=BLUE, label="mean and 95% interval")
        axes.plot(rows.paper, rows.index, "x", color=RED, label="the paper's, at its own scale")
        axes.set_yticks(rows.index, names)
        axes.set(xlabel="difference (points)", ylim=(len(rows) - 0.5, -0.5))
        legend_above(figure, axes)
    return figure


def plot_curve(runs: pd.DataFrame) -> Figure:
    """The rows of the whole setting, and the curve that joins those of `at`."""
    own = runs[runs.setting == "whole"].rename(columns={"robust": "worst"})
    own = own.sort_values("label", key=lambda labels: labels.map([*ROWS["whole"]].index))
    curve = own[own.label.isin(["at", *CURVE])].groupby("label").clean.mean().sort_values()
    figure = plot_tradeoff(own, {}, [[*curve.index]])
    figure.axes[0].title.set_text("Mean and std over the seeds")
    return figure


if __name__ == "__main__":
    runs = with_measures(pd.read_csv(HERE / "runs.csv"))
    table = verdicts(runs)
    parts = {
        "verdicts": verdicts_table(table),
        "control": control_table(runs),
        **{setting: means_table(runs, setting) for setting in ROWS},
        "claims": write_figures(HERE, {"claims": plot_claims(table)}),
        "curve": write_figures(HERE, {"curve": plot_curve(runs)}),
        "strength": strength_table(runs),
        "check": check_table(runs),
        "tuning": tuning_table(pd.read_csv(HERE / "tuning.csv")),
    }
    fill_in(HERE / "README.md", parts)
