import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY

import robustnb as rn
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
