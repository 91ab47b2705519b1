"""The CSV files in results/, from which each report is drawn."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Markdown

from robustnb.plots.pages import markdown_table, write_csv
from robustnb.runtime.files import locked, project_root

Row = dict[str, Any]
RESULTS = Path(__file__).parent / "results"


def stored(name: str) -> pd.DataFrame:
    """The rows of results/NAME.csv."""
    file = RESULTS / f"{name}.csv"
    return pd.read_csv(file) if file.exists() else pd.DataFrame()


def _rows_of(name: str, key: Row, matching: bool = True) -> list[Row]:
    rows = stored(name).to_dict("records")
    return [row for row in rows if (key.items() <= row.items()) == matching]


def recorded(
    name: str, keys: Iterable[Row], measured: Callable[..., Row | list[Row]], measure: str
) -> pd.DataFrame:
    """The rows of results/NAME.csv that have one of the `keys`, in that order.

    Args:
        name: of the file.
        keys: the columns that tell one measurement from another.
        measured: takes a key's values, and returns its other columns, for one row or several.
        measure: which keys to measure first. `missing` is those that the file lacks. Anything
            else is a pattern, such as `*`, for the name or for one of a key's values.
    """
    rows = []
    for key in keys:
        is_missing = measure == "missing" and not _rows_of(name, key)
        if is_missing or any(fnmatchcase(str(value), measure) for value in (name, *key.values())):
            found = measured(*key.values())
            new = [key | row for row in ([found] if isinstance(found, dict) else found)]
            with locked(project_root() / "runs"):
                table = pd.DataFrame([*_rows_of(name, key, matching=False), *new])
                write_csv(RESULTS / f"{name}.csv", table.round(4))
        rows += _rows_of(name, key)
    return pd.DataFrame(rows)


def shown(table: pd.DataFrame, digits: str = ".1f") -> Markdown:
    """`table` as a cell's output."""
    return Markdown(markdown_table(table, digits))
