"""What the test files share."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import robustnb as rn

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


class Killed(BaseException):
    """Stands for the end of the process."""


def interrupted(monkeypatch, after, **parameters):
    """Start a tiny run, and stop it once it has saved `after` epochs."""
    from robustnb.training.folder import RunFolder

    save = RunFolder.save

    def save_and_stop(folder, state):
        save(folder, state)
        if len(state["history"]) == after:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_and_stop)
        try:
            tiny(**parameters)
        except Killed:
            return
    raise AssertionError("The run was not interrupted.")
