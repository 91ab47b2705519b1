"""The comparisons of plan.md, and their verdicts, from a table like runs.csv."""

import math
from typing import NamedTuple

import pandas as pd
from run import CURVE, SEEDS

from robustnb.studies.statistics import holm, on_curve, paired


class Comparison(NamedTuple):
    """`label` less `base` in one measure, in points."""

    setting: str
    label: str
    base: str
    measure: str
    paper: float = math.nan  # the same difference in SD's Table 2 or TART's Table III
    bar: float = 0  # what the claim says that it exceeds


def _of_sd(measure: str, on_at: float = math.nan, on_awp: float = math.nan) -> list[Comparison]:
    return [
        Comparison("whole", "at+sd", "at", measure, on_at),
        Comparison("subset", "at+sd", "at", measure, on_at),
        Comparison("subset", "at+awp+sd", "at+awp", measure, on_awp),
    ]


SD_ROBUST = (53.91 - 51.69, 57.91 - 53.90)  # the papers' robust figures are AutoAttack's
TART = ("whole", "at+tart", "at")
CLAIMS = {
    "SD raises robust accuracy": _of_sd("robust", *SD_ROBUST)
    + _of_sd("best robust", *SD_ROBUST)[1:],
    "SD raises clean accuracy": _of_sd("clean", 86.43 - 85.17, 87.79 - 85.57),
    "SD narrows the gap": _of_sd("gap"),
    "SD does more than a change of epsilon": _of_sd("height")[:1],
    "TART raises clean accuracy": [Comparison(*TART, "clean", 83.73 - 81.76)],
    "TART loses no robust accuracy": [Comparison(*TART, "robust", 36.58 - 35.89, bar=-1)],
    "TART does more than a change of epsilon": [Comparison(*TART, "height")],
    "The tangent direction is what does it": [
        Comparison("whole", "at+tart", "a random half", name) for name in ("clean", "height")
    ],
}
CONTROL = Comparison("subset", "at+awp", "at", "robust")


def with_measures(runs: pd.DataFrame) -> pd.DataFrame:
    """`runs` under the plan's names, with the gap and the height above the base's curve."""
    whole = runs[runs.setting == "whole"]
    curve = whole[whole.label.isin(["at", *CURVE])]
    curve = curve[curve.groupby("seed").label.transform("size") == 1 + len(CURVE)]
    judged = whole[whole.seed.isin(curve.seed)]
    runs = runs.assign(
        gap=runs.train_worst - runs.worst, height=judged.worst - on_curve(curve, judged)
    )
    names = {"worst": "robust", "best_worst": "best robust", "best_clean": "best clean"}
    return runs.rename(columns=names)


def tested(runs: pd.DataFrame, comparison: Comparison) -> dict[str, object]:
    """The difference, its interval and its verdict. `p` tests the difference against the bar."""
    setting, label, base, measure, _, bar = comparison
    points = runs[runs.setting == setting].pivot(index="seed", columns="label", values=measure)
    points = 100 * points.reindex(index=SEEDS, columns=[label, base])
    if points.isna().any(axis=None):
        unknown = dict.fromkeys(("difference", "low", "high", "p"), math.nan)
        return comparison._asdict() | unknown | {"verdict": "not run"}
    found = paired(points[label], points[base])
    found["p"] = paired(points[label] - bar, points[base])["p"]
    above, below = found["low"] > bar, found["high"] < bar
    holds, fails = (below, above) if measure == "gap" else (above, below)
    verdict = "supported" if holds else "contradicted" if fails else "undecided"
    return comparison._asdict() | found | {"verdict": verdict}


def verdicts(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each comparison. One that has not run still counts in Holm's correction."""
    table = pd.DataFrame(
        {"claim": claim} | tested(runs, comparison)
        for claim, comparisons in CLAIMS.items()
        for comparison in comparisons
    )
    return table.assign(p_holm=holm(table.p.fillna(1)))
