"""What a difference between two rows of a study says of a claim."""

import pandas as pd
from measurements import Row

from robustnb.studies.statistics import paired


def judged(ours: pd.Series, theirs: pd.Series, bar: float = 0, is_fall: bool = False) -> Row:
    """The paired difference, its interval, and a verdict on the claim that it is above `bar`.

    With `is_fall`, the claim is that it is below. `p` tests the difference against the bar.
    """
    found = paired(ours, theirs) | {"p": paired(ours - bar, theirs)["p"]}
    is_above, is_below = found["low"] > bar, found["high"] < bar
    holds, fails = (is_below, is_above) if is_fall else (is_above, is_below)
    return found | {"verdict": "supported" if holds else "contradicted" if fails else "undecided"}


def interval(found: Row) -> str:
    """A difference with its interval, as text."""
    return "{difference:+z.1f} ({low:+z.1f} to {high:+z.1f})".format(**found)
