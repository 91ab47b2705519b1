"""The benchmark."""

from pathlib import Path

import pandas as pd

from robustnb.__main__ import main


def test_the_benchmark_command():
    line = "benchmark --model mlp --methods trades --rounds 3 --round-seconds 0 --data-sizes 100"
    assert main([*line.split(), "--report-dir", "report"]) == 0
    rates, page = pd.read_csv("report/rounds.csv"), Path("report/README.md").read_text()
    assert len(rates) == 3 and {"plain loop", "at", "trades"} <= set(rates)
    assert f"| trades | {rates.trades.median():,.0f}"[:-2] in page
    assert not Path("runs").exists()
