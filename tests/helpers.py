"""What the test files share."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import robustnb as rn
from robustnb.methods.sd import SD
from robustnb.runs.build import build_run
from robustnb.runs.evaluate_models import evaluate_models

ROOT = Path(__file__).resolve().parents[1]
TINY = {
    "epochs": 2,
    "train_size": 128,
    "val_size": 40,
    "batch_size": 32,
    "attacks": "none",
    "device": "cpu",
    "precision": "fp32",
}
MODERN = [  # between them, every part of a recipe that touches tensors; more.npz is the test's
    {"preset": "modern", "method": "trades+sd", "steps": 2, "extra_data": "more.npz"},
    {"method": "at+sd+tart", "cutmix": True, "label_smoothing": 0.1, "clip_start": False},
    {"optimiser": "adamw", "clip_norm": 0.1, "fit_head": True, "crop": "random", "image_size": 8}
    | {"workers": 0, "lr": 1e-4},
]
# For a test of a misleading model, which reads the warnings from the result.
expects_warnings = pytest.mark.filterwarnings("ignore::robustnb.RobustnessWarning")
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "ROBUSTNB_OFFLINE": "1"}


def tiny(**parameters):
    return rn.train(**TINY | parameters)


def flags(parameters):
    return [f"--{name}={value}" for name, value in parameters.items()]


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=ENVIRONMENT | environment, capture_output=True, text=True, timeout=600
    )


def weights(folder, which="last"):
    return load_file(Path(folder, f"{which}.safetensors"))


def same_weights(one, other, which="last"):
    a, b = weights(one, which), weights(other, which)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def contents(folder):
    return {
        f: (f.read_bytes(), f.stat().st_mtime_ns) for f in Path(folder).rglob("*") if f.is_file()
    }


@dataclass
class Wider(SD):
    """A user's SD, with one default of its own."""

    name = "wider"
    lambda_: float = rn.option(2.0, "Weight of the penalty.")


class Killed(BaseException):
    """Stands for the end of the process."""


def interrupted(after, **parameters):
    """Start a tiny run, and stop it once it has saved `after` epochs."""

    def stop(row, _):
        if row["epoch"] == after:
            raise Killed

    with pytest.raises(Killed):
        tiny(**parameters, callbacks=[stop])


@contextmanager
def held_by_another(**parameters):
    """A block in which a tiny run's folder is in use."""
    with ExitStack() as held:
        build_run(TINY | parameters).folder.claim(held)
        yield


def blank_data(name, count=50_000):
    """A data set with the shape of a standard one, which takes no memory."""
    classes = {"cifar100": 100, "tiny-imagenet": 200}.get(name, 10)
    shape = {"mnist": (1, 28, 28), "tiny-imagenet": (3, 64, 64)}.get(name, (3, 32, 32))
    images = torch.zeros(1, *shape, dtype=torch.uint8).expand(count, -1, -1, -1)
    labels = torch.arange(count) % classes
    return rn.Dataset(name, images, labels, images[:9], labels[:9], [*map(str, range(classes))])


def in_a_process(function, *arguments):
    """The exit code of a process that calls `function`. Forking it saves the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["robustnb", "torch._dynamo", "sklearn.datasets"])
    process = context.Process(target=_call, args=(function, arguments))
    process.start()
    process.join(300)
    return process.exitcode


def _call(function, arguments):
    torch.set_num_threads(1)
    function(*arguments)


def convolutional(num_classes=10, norm=nn.Identity):
    """A network that trains on the digits in a second."""
    layers = [nn.Conv2d(1, 8, 3, 2, 1), norm(8), nn.SiLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(128, 32), nn.SiLU(), nn.Linear(32, num_classes))


def with_batchnorm(num_classes=10):
    return convolutional(num_classes, nn.BatchNorm2d)


def with_dropout(num_classes=10):
    return with_batchnorm(num_classes).insert(4, nn.Dropout(0.2))


def evaluate_one(**parameters):
    """What `robustnb evaluate` finds for one model."""
    (found,) = evaluate_models(**parameters).models
    return found


def adam(lr, kind=torch.optim.Adam, *more):
    return lambda model: kind(model.parameters(), lr, *more)


def save_corruptions(folder, labels, **corrupted):
    """Write (severity, N, C, H, W) tensors as CIFAR-10-C has its files."""
    Path(folder).mkdir()
    np.save(f"{folder}/labels.npy", labels.repeat(5).numpy().astype(np.uint8))
    for name, images in corrupted.items():
        np.save(f"{folder}/{name}.npy", images.flatten(0, 1).permute(0, 2, 3, 1).numpy())
