"""What test_processes.py has torchrun start: the jobs in its JSON argument, one after another."""

import atexit
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch
from helpers import convolutional
from torch import nn

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs.training import Training
from robustnb.runtime.group import join_group


@dataclass
class Spread(rn.AddOn):
    """A user's batch-wide term, which knows nothing of processes."""

    name = "spread"

    def penalty(self, step):
        step.notes["rows"] = len(step.labels)
        return -0.1 * step.output.features.std(0).mean()


def train(die_at=None, **parameters):
    def step_or_die(training, batch, step=Training.step):
        if (training.trainer.steps_taken, os.environ["RANK"]) == (die_at, "1"):
            os.kill(os.getpid(), signal.SIGKILL)
        return step(training, batch)

    if parameters.get("model") == "unseeded":  # differs from process to process
        parameters["model"] = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    with mock.patch.object(Training, "step", step_or_die):
        return rn.train(**parameters).path.name


def own_loop(method, side=8, steps=2):
    """The first layer after four steps on a wrapped model, and the bytes sent in the last."""
    torch.manual_seed(0)
    model, group = (
        nn.Sequential(nn.AdaptiveAvgPool2d(8), convolutional()),
        join_group(torch.device("cpu")),
    )
    wrapped = nn.parallel.DistributedDataParallel(model) if group.size > 1 else model
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    trainer = rn.Trainer(wrapped, method, optimiser, eps=0.1, steps=steps, precision="fp32")
    for images in torch.rand(4, 32, 1, side, side):
        group.collect(None)  # so that no earlier message is still on its way
        before = psutil.Process().io_counters().write_chars
        trainer.step(group.own(images), group.own(torch.arange(32) % 10))
    sent = psutil.Process().io_counters().write_chars - before
    gradients = sum(weight.nbytes for weight in model.parameters())
    return {"weights": model[1][0].weight.flatten().tolist(), "sent": sent, "gradients": gradients}


def command(line):
    return main(line)


def note_threads():
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    Path(f"threads-{os.environ['RANK']}.txt").write_text("".join(names))


if __name__ == "__main__":
    atexit.register(note_threads)  # the last to run
    sys.modules["robustnb.runs.fit"].SAVE_EVERY, found = 0, {}
    for name, (job, parameters) in json.loads(sys.argv[1]).items():
        found[name] = globals()[job](**parameters)
        Path(f"found-{os.environ['RANK']}.json").write_text(json.dumps(found))
