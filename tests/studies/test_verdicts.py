"""The CIFAR-10 study's verdicts, on made-up runs whose true differences are known."""

import importlib

import pandas as pd
import pytest
from helpers import ROOT

CURVE = {"at, 4/255": (0.80, 0.30), "at, 6/255": (0.76, 0.34), "at, 10/255": (0.60, 0.38)}
AT = (0.70, 0.36)  # clean and robust


@pytest.fixture
def claims(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "reports/cifar10")
    return importlib.import_module("claims")


def judged(claims, rows):
    """The whole setting's verdicts. Each row but the base's is off by -0.1, 0 and 0.1 points."""
    runs = pd.DataFrame(
        {"setting": "whole", "label": label, "seed": seed, "clean": clean, "train_worst": 0.5}
        | {"worst": robust + (label in rows) * (seed - 1) / 1000, "best_worst": 0}
        for label, (clean, robust) in (CURVE | {"at": AT} | rows).items()
        for seed in range(3)
    )
    table = claims.verdicts(claims.with_measures(runs))
    assert len(table) == 17
    return table[table.setting == "whole"].set_index(["claim", "measure"]).sort_index()


def test_a_gain_is_supported_and_narrows_the_gap(claims):
    table = judged(claims, {"at+sd": (0.73, 0.38)})
    robust = table.loc["SD raises robust accuracy", "robust"]
    half = 4.303 * 0.1 / 3**0.5  # Student's t with two degrees of freedom
    assert [robust.low, robust.high] == pytest.approx([2 - half, 2 + half], abs=1e-3)
    assert robust.verdict == table.verdict["SD narrows the gap", "gap"] == "supported"
    assert robust.p_holm == pytest.approx(16 * robust.p)  # only the height has a smaller p
    assert table.difference["SD does more than a change of epsilon", "height"] == pytest.approx(3)
    assert table.verdict["TART raises clean accuracy", "clean"] == "not run"


@pytest.mark.parametrize(
    ("robust", "verdict"), [(0.355, "supported"), (0.35, "undecided"), (0.34, "contradicted")]
)
def test_no_loss_means_less_than_a_point(claims, robust, verdict):
    row = judged(claims, {"at+tart": (0.76, robust)}).loc["TART loses no robust accuracy", "robust"]
    assert row.verdict == verdict and (row.p < 0.05) == (verdict != "undecided")
