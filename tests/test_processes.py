"""Two processes under torchrun, with gloo on loopback, against one."""

import json
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, python, same_weights, tiny, weights

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN

METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
PLAIN = TINY | {
    "model": "helpers:convolutional",
    "train_size": 64,
    "augment": True,
    "eval_size": 99,
}

SCRIPT = """
import json, os, signal, sys, torch, robustnb as rn
from pathlib import Path
rank, step = os.environ["RANK"], rn.Trainer.train_on
def step_or_die(trainer, batch):
    if (trainer.steps_taken, rank) == (die_at, "1"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(trainer, batch)
rn.Trainer.train_on = step_or_die
sys.modules["robustnb.runs.train"].SAVE_EVERY = 0
for parameters in json.loads(sys.argv[1]):
    die_at = parameters.pop("die_at", None)
    if parameters.get("model") == "unseeded":  # differs from process to process
        parameters["model"] = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    Path(f"last-{rank}").write_text(rn.train(**parameters).path.name)
"""


def torchrun(*runs):
    Path("script.py").write_text(SCRIPT)
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    launch += " --local-addr=127.0.0.1"
    command = ["-m", "torch.distributed.run", *launch.split(), "script.py", json.dumps(runs)]
    return python(*command, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(ROOT / "tests"))


def test_two_processes_train_as_one_does_and_resume_exactly():
    """One test, since each launch costs more than all of its runs."""
    own = {"lat": {"weights": str(tiny(**PLAIN).path)}, "lbgat": {"lbgat_teacher": PLAIN["model"]}}
    own |= {"at+las": {"las_network": PLAIN["model"]}, "at": {"attacks": "pgd10"}}
    own |= {"trades+awp+sd+tart": {"tart_decide_after": 1}}
    runs = [PLAIN | {"method": m} | own.get(m, {}) for m in [*METHODS, "trades+awp+sd+tart"]]
    normed = TINY | {"method": "lbgat+sd", "model": "helpers:with_dropout", "train_size": 256}
    normed |= {"lbgat_teacher": "helpers:with_batchnorm", "epochs": 3}

    shared = [run | {"run_dir": f"two/{run['method']}"} for run in runs]
    killed = torchrun(*shared, normed | {"run_dir": "broken", "die_at": 12})
    assert killed.returncode != 0 and Path("broken/progress.pt").exists(), killed.stderr
    for run in runs:
        one, two = rn.train(**run), rn.load_run(f"two/{run['method']}")
        assert two.config["hardware"]["processes"] == 2
        torch.testing.assert_close(
            weights(two.path), weights(one.path), atol=2e-5, rtol=0, msg=run["method"]
        )
        assert two.results["accuracy"]["last"] == pytest.approx(
            one.results["accuracy"]["last"], abs=0.011
        )

    both = [normed | {"run_dir": name} for name in ("broken", "whole")]
    done = torchrun(*both, TINY | {"model": "unseeded"})
    assert done.returncode == 0, done.stderr
    assert same_weights("whole", "broken") and "Resuming after epoch 1 and 2 steps" in done.stdout
    assert Path("last-0").read_text() == Path("last-1").read_text()
