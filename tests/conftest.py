import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY

import robustnb as rn
from robustnb.evaluation import runner
from robustnb.evaluation.search import FAST
from robustnb.methods.catalogue import PARTS

os.environ["ROBUSTNB_OFFLINE"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    shards = Path(os.environ.get("ROBUSTNB_DATA", "data"), "cifar10")
    if item.get_closest_marker("real_data") and not shards.is_dir():
        pytest.skip("needs the data sets under $ROBUSTNB_DATA")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, so runs/ never lands in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_parts():
    """A part that one test registers is unknown to the next."""
    with mock.patch.dict(PARTS):
        yield


@pytest.fixture(scope="session")
def digits():
    return rn.load_dataset("digits")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """An honest robust model of the digits."""
    folder = tmp_path_factory.mktemp("trained")
    return rn.train(**TINY | {"epochs": 4, "train_size": None, "run_dir": folder})


@pytest.fixture
def attacked(monkeypatch):
    """The attack and the first row of each batch, other than in the sanity checks or validation."""
    attack, seen = runner.AttackRunner.attack, []

    def counted(self, name, clean, labels, batch=None):
        is_validation = self.classifier.head is not None
        if batch is not None and not name.startswith("clean") and not is_validation:
            seen.append((name, batch))
        return attack(self, name, clean, labels, batch or 0)

    monkeypatch.setattr(runner.AttackRunner, "attack", counted)
    return seen


@pytest.fixture
def short_search(monkeypatch):
    """For a test that runs `fast`, and is not about its strength."""
    monkeypatch.setitem(FAST, "restarts", [[1, 5]])
    monkeypatch.setitem(FAST, "queries", [200])
