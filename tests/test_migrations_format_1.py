"""A run that format 1 stored must open in every later version.

format-1.json holds such a run's text files, the shapes of its tensors, and the logits that its
network gave with the weights of `made_up`. Never regenerate it: a new format gets a new file.
"""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import contents
from safetensors.torch import save_file

import robustnb as rn

STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())


def made_up(name, shape):
    wave = torch.arange(math.prod(shape), dtype=torch.float64).square().cos().view(shape).float()
    return 0.1 * wave if len(shape) > 1 else 1 + wave / 2 if "bias" not in name else wave / 2


@pytest.fixture
def folder():
    (path := Path("stored")).mkdir()
    for name, text in STORED["files"].items():
        (path / name).write_text(text)
    tensors = {name: made_up(name, shape) for name, shape in STORED["shapes"].items()}
    for which in ("best", "last"):
        save_file(tensors, path / f"{which}.safetensors")
    return path


def test_it_opens(folder):
    run = rn.load_run(folder)
    assert run.settings.method == "at+sd" and list(run.history.epoch) == [1, 2]
    assert json.loads(STORED["files"]["results.json"]).items() <= run.results.items()
    logits = run.model(run.data().test_images[:2] / 255)
    torch.testing.assert_close(logits, torch.tensor(STORED["logits"]), rtol=1e-4, atol=1e-4)


def test_its_command_still_finds_it_finished(folder):
    before = contents(folder)
    assert rn.train(**STORED["parameters"], run_dir=folder).path == folder.absolute()
    assert contents(folder) == before
