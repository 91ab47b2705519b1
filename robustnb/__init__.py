"""Adversarial training with Subspace Diverging, TART and their baselines.

The names in `__all__` are the supported interface. This is the one file of the package that is
written by hand; the rest is exported from nbs/.

The papers' layer is `attacks`, `geometry`, `methods`, `training` and `theory`. The workbench around
it begins at `runs/train.py`.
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
from .models.build import build_model
from .models.load import load_model
from .runs.run import Run, list_runs, load_run
from .runs.train import train
from .runtime.code_hashes import remember_library
from .runtime.errors import InputError
from .runtime.options import option
from .studies.compare import compare
from .studies.study import load_study
from .training.trainer import Trainer

Trainer.build_model = staticmethod(build_model)  # so that a teacher can be any model
remember_library()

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
    "Trainer",
    "compare",
    "effective_rank",
    "evaluate",
    "gram_difference",
    "list_runs",
    "load_dataset",
    "load_model",
    "load_run",
    "load_study",
    "option",
    "register",
    "sd_loss",
    "train",
]
