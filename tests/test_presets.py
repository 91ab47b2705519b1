"""Which runs take the searched recipe, and which keep SGD with two steps."""

import pytest
import torch

from robustnb.data.dataset import Dataset
from robustnb.models.networks import Residual, small
from robustnb.runs.presets import resolve
from robustnb.runs.settings import read_parameters


def resolved(channels=3, **given):
    images = torch.zeros(1, channels, 32, 32, dtype=torch.uint8).expand(50_000, -1, -1, -1)
    labels = torch.arange(50_000) % 2
    data = Dataset("photos", images, labels, images[:9], labels[:9], ["a", "b"])
    common = {"dataset": "cifar10", "method": "at", "preset": "quick", "device": "cpu"}
    return resolve(read_parameters(common | given), data)


@pytest.mark.parametrize("given", [{}, {"method": "at+sd"}, {"eps": "12/255", "eval_eps": "8/255"}])
def test_quick_takes_one_long_step_and_muon(given):
    found = resolved(**given)
    assert (found["steps"], found["step_size"]) == (1, pytest.approx(1.25 * found["eps"]))
    assert (found["muon_lr"], found["ema"], found["shift"]) == (0.04, 0.995, 0)


@pytest.mark.parametrize(
    "given",
    [
        {"channels": 1},
        {"dataset": "svhn"},
        {"train_size": 4999},
        {"eps": "9/255"},
        {"norm": "l2"},
        {"model": "preactresnet18"},
        {"weights": "mine.pt"},
    ],
)
def test_quick_keeps_sgd_outside_the_searchs_range(given):
    found = resolved(**given)
    assert (found["steps"], found["muon_lr"], found["ema"]) == (2, 0, None)


def test_auto_gives_sd_a_small_copy_of_its_recipe():
    found = resolved(method="at+sd", preset="auto")
    assert (found["preset"], found["steps"], found["muon_lr"]) == ("mini", 2, 0)
    assert found["augment"] and found["shift"] and found["flip"]
    assert resolved(preset="auto")["preset"] == "quick"


def test_a_long_run_is_regularised():
    for found in (resolved(epochs=11), resolved(preset="fast")):
        assert (found["shift"], found["muon_decay"], found["muon_lr"]) == (2, 0.1, 0.02)


@pytest.mark.parametrize("preset", ["quick", "fast"])
@pytest.mark.parametrize(("method", "steps"), [("trades", 2), ("nfgsm", 1), ("fat", 5)])
def test_other_bases_keep_their_own_attack(preset, method, steps):
    found = resolved(preset=preset, method=method)
    assert (found["method"], found["steps"]) == (method, steps) and found["muon_lr"]
    assert found["step_size"] <= found["eps"]


def test_a_residual_layer_with_no_output_passes_its_input_on():
    blocks = [layer for layer in small((3, 32, 32), 10, 96, 2) if isinstance(layer, Residual)]
    features = torch.randn(4, 96, 8, 8)
    assert len(blocks) == 2 and not torch.equal(blocks[0](features), features)
    torch.nn.init.zeros_(blocks[0][1].weight)
    assert torch.equal(blocks[0](features), features)
