"""Several processes under torchrun, with gloo on loopback, against one."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODERN, ROOT, TINY, flags, python, same_weights, tiny, weights
from two_processes import own_loop

import robustnb as rn
from robustnb.__main__ import main
from robustnb.methods.catalogue import BUILT_IN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")

METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
METHODS += ["fat+sd+tart", "trades+las+scr", "trades+awp+sd+tart", "at+two_processes:Spread"]
PLAIN = TINY | {
    "model": "helpers:convolutional",
    "train_size": 64,
    "augment": True,
    "eval_size": 99,
}
NORMED = TINY | {"method": "lbgat+sd", "model": "helpers:with_dropout", "train_size": 256}
NORMED |= {"lbgat_teacher": "helpers:with_batchnorm", "epochs": 3}
TRAFFIC = {
    "small": ("own_loop", {"method": "at"}),
    "large": ("own_loop", {"method": "at", "side": 64, "steps": 8}),
}


def torchrun(jobs, processes=2):
    """The finished command, and what each process's jobs returned."""
    launch = f"--nproc-per-node={processes} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    script = ["--local-addr=127.0.0.1", ROOT / "tests/two_processes.py", json.dumps(jobs)]
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}  # so that a failure stands out
    done = python("-m", "torch.distributed.run", *launch.split(), *script, **quiet)
    return done, [json.loads(file.read_text()) for file in sorted(Path().glob("found-*.json"))]


def assert_only_gradients_are_sent(everyone):
    ring = 2 * (len(everyone) - 1) / len(everyone)  # what an all-reduce sends, for each byte
    for found in (own[name] for own in everyone for name in TRAFFIC):
        print(
            len(everyone), "processes:", found["sent"], "bytes for gradients of", found["gradients"]
        )
        assert found["sent"] == pytest.approx(ring * found["gradients"], abs=1500 * len(everyone))


def test_two_processes_work_as_one_does(digits):
    """Many checks, since a launch costs more than all of its jobs."""
    own = {"lat": {"weights": str(tiny(**PLAIN).path)}, "lbgat": {"lbgat_teacher": PLAIN["model"]}}
    own |= {
        name: {"las_network": PLAIN["model"], "las_every": 2} for name in METHODS if "las" in name
    }
    own |= {"trades+awp+sd+tart": {"tart_decide_after": 1}, "at": {"attacks": "pgd10"}}
    np.savez("more.npz", image=digits.train_images[:50], label=digits.train_labels[:50])
    runs = {str(given): PLAIN | given for given in MODERN}
    runs |= {m: PLAIN | {"method": m} | own.get(m, {}) for m in METHODS}
    study = ["compare", "--methods=at,at+sd", "--seeds=0,1", "--study-dir=study"]
    study += flags(PLAIN | {"attacks": "fgsm"})
    loops = ("trades+awp+sd+tart", "at+two_processes:Spread")

    jobs = {m: ("train", run | {"run_dir": f"two/{n}"}) for n, (m, run) in enumerate(runs.items())}
    jobs |= {f"loop {method}": ("own_loop", {"method": method}) for method in loops}
    jobs |= {
        "study": ("command", {"line": study}),
        "unseeded": ("train", TINY | {"model": "unseeded"}),
    }
    done, (first, second) = torchrun(jobs | TRAFFIC)
    assert done.returncode == 0, done.stderr
    assert "gloo" not in Path("threads-1.txt").read_text(), "these can abort Python's shutdown"

    Path("one").mkdir()
    for number, (method, run) in enumerate(runs.items()):
        one, two = rn.train(**run, run_dir=f"one/{number}"), rn.load_run(f"two/{number}")
        assert two.config["hardware"]["processes"] == 2
        torch.testing.assert_close(
            weights(two.path), weights(one.path), atol=2e-5, rtol=0, msg=method
        )
        assert two.history.loss.tolist() == pytest.approx(one.history.loss.tolist(), abs=1e-4), (
            method
        )
        assert two.results["accuracy"]["last"] == pytest.approx(one.results["accuracy"]["last"])
    assert two.history.rows.tolist() == [32, 32]
    for method in loops:
        assert first[f"loop {method}"]["weights"] == pytest.approx(
            own_loop(method)["weights"], abs=1e-5
        )
    with chdir("one"):
        assert main(study) == first["study"] == 0
    tables = (
        pd.read_csv(f"{home}/study/runs.csv").drop(columns="train_seconds") for home in (".", "one")
    )
    pd.testing.assert_frame_equal(*tables)
    assert first["unseeded"] == second["unseeded"]
    assert_only_gradients_are_sent([first, second])


@pytest.mark.slow
def test_with_batchnorm_they_learn_as_well_and_resume_exactly():
    killed, _ = torchrun({"broken": ("train", NORMED | {"run_dir": "broken", "die_at": 12})})
    assert killed.returncode != 0 and Path("broken/progress.pt").exists(), killed.stderr
    longer = TINY | {"train_size": None, "epochs": 3, "batch_size": 64, "attacks": "pgd10"}
    jobs = {name: ("train", NORMED | {"run_dir": name}) for name in ("broken", "whole")}
    done, _ = torchrun(jobs | {"longer": ("train", longer | {"run_dir": "two"})})
    assert done.returncode == 0, done.stderr
    assert same_weights("whole", "broken") and "Resuming after epoch 1 and 2 steps" in done.stdout
    one, two = (run.results["accuracy"]["last"] for run in (rn.train(**longer), rn.load_run("two")))
    print("one process:", one, "two:", two)
    assert two == pytest.approx(one, abs=0.04) and two["pgd10"] > 0.75


@pytest.mark.slow
def test_four_processes_send_only_their_gradients():
    done, everyone = torchrun(TRAFFIC, processes=4)
    assert done.returncode == 0 and len(everyone) == 4, done.stderr
    assert_only_gradients_are_sent(everyone)
