"""Adversarial training with Subspace Diverging, TART and their baselines.

The names in `__all__` are the supported interface. This is the one file of the package that is
written by hand; the rest is exported from nbs/lib.
"""

__version__ = "0.1.0"

from .attacks.pgd import Attack
from .data.dataset import Dataset
from .data.load import load_dataset
from .evaluation.evaluate import evaluate
from .evaluation.sanity import RobustnessWarning
from .geometry.gram import effective_rank, gram_difference
from .geometry.tangent import TangentSpaces
from .methods.catalogue import register
from .methods.interface import AddOn, Base, Setup, Step
from .methods.sd import sd_loss
from .runtime.errors import InputError
from .runtime.options import option
from .study.compare import compare
from .training.run import Run, load_run
from .training.train import train

__all__ = [
    "AddOn",
    "Attack",
    "Base",
    "Dataset",
    "InputError",
    "RobustnessWarning",
    "Run",
    "Setup",
    "Step",
    "TangentSpaces",
    "compare",
    "effective_rank",
    "evaluate",
    "gram_difference",
    "load_dataset",
    "load_run",
    "option",
    "register",
    "sd_loss",
    "train",
]
