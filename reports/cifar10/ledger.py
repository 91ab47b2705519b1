"""CSV files of finished work, so that a study goes on with any workers, on any machine."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import Timeout

from robustnb.plots.pages import write_csv
from robustnb.runtime.files import fingerprint, locked, project_root

Row = dict[str, Any]
LOCKS = project_root() / "runs/locks"


def _rows(file: Path) -> list[Row]:
    return pd.read_csv(file).to_dict("records") if file.exists() else []


def _find(file: Path, key: Row) -> Row | None:
    return next((row for row in _rows(file) if key.items() <= row.items()), None)


def recorded(file: Path, keys: list[Row], measure: Callable[..., Row]) -> pd.DataFrame:
    """A row for each key. Those that `file` lacks are added to it, from `measure(**key)`."""
    for wait in (False, True):  # first what no other worker has, then wait for the rest
        for key in keys:
            with suppress(Timeout), locked(LOCKS / fingerprint(file.name, key), wait):
                if _find(file, key) is None:
                    row = key | measure(**key)
                    with locked(LOCKS):
                        write_csv(file, pd.DataFrame([*_rows(file), row]).round(4))
    return pd.DataFrame([_find(file, key) for key in keys])
