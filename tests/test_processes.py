"""Two processes under torchrun, with gloo on loopback, against one."""

import json
from pathlib import Path

import pytest
import torch
from helpers import TINY, flags, python, same_weights, tiny, weights

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN

METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
MLP = TINY | {
    "model": "mlp",
    "train_size": 64,
    "augment": True,
    "attacks": "pgd10",
    "eval_size": 150,
}

EVERY_RUN = """
import json, sys, torch, robustnb as rn
for parameters in json.loads(sys.argv[1]):
    if parameters.get("model") == "unseeded":  # differs from process to process
        parameters["model"] = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    print("Made", rn.train(**parameters).path)
"""
KILLED_IN_EPOCH_2 = """
import os, signal, sys
from robustnb.__main__ import main
from robustnb.training.loop import Trainer
step = Trainer._train_step
def step_or_die(trainer, batch):
    if batch.number == 5 and trainer.group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    step(trainer, batch)
Trainer._train_step = step_or_die
main(sys.argv[1:])
"""


def torchrun(*arguments):
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    return python("-m", "torch.distributed.run", *launch, *arguments, GLOO_SOCKET_IFNAME="lo")


def script(text):
    Path("script.py").write_text(text)
    return "script.py"


def test_two_processes_train_every_method_as_one_does():
    own = {"lat": {"weights": str(tiny(model="mlp").path)}, "lbgat": {"lbgat_teacher": "mlp"}}
    own |= {"at+las": {"las_network": "mlp"}, "trades+awp+sd+tart": {"tart_decide_after": 1}}
    runs = [MLP | {"method": m} | own.get(m, {}) for m in [*METHODS, "trades+awp+sd+tart"]]
    shared = [run | {"run_dir": f"two/{run['method']}"} for run in runs]
    done = torchrun(script(EVERY_RUN), json.dumps(shared))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 1/2") == len(runs)
    for run in runs:
        one, two = rn.train(**run), rn.load_run(f"two/{run['method']}")
        assert two.config["hardware"]["processes"] == 2
        torch.testing.assert_close(
            weights(two.path), weights(one.path), atol=2e-5, rtol=0, msg=run["method"]
        )
        assert two.results["accuracy"]["last"] == pytest.approx(
            one.results["accuracy"]["last"], abs=0.01
        )


def test_a_killed_job_resumes_exactly():
    command = ["train", *flags(TINY | {"method": "lbgat+sd", "epochs": 3})]
    assert torchrun(script(KILLED_IN_EPOCH_2), *command, "--run-dir=broken").returncode != 0
    assert len(rn.load_run("broken").history) == 1
    both = [
        TINY | {"method": "lbgat+sd", "epochs": 3, "run_dir": name} for name in ("broken", "whole")
    ]
    done = torchrun(script(EVERY_RUN), json.dumps([*both, TINY | {"model": "unseeded"}]))
    assert done.returncode == 0, done.stderr
    assert same_weights("whole", "broken")
    assert done.stdout.count(f"Made {next(Path('runs').iterdir()).absolute()}") == 2
