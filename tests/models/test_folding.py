"""Folding must change the cost of an attack, and nothing else."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustnb as rn
from robustnb.attacks.pgd import Threat, pgd_examples
from robustnb.models.adapter import frozen
from robustnb.models.build import build_model
from robustnb.models.classifier import Classifier


def unfoldable():
    """A convolution that is called twice, one with a hook, and a BatchNorm with no statistics."""
    twice, hooked = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    hooked.register_forward_hook(lambda _, __, output: output + 1)
    layers = [twice, nn.BatchNorm2d(3), twice, hooked, nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)]
    layers += [nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten(), nn.Linear(3072, 10)]
    return nn.Sequential(*layers)


class Listed(nn.Module):
    """Reaches one convolution, and another's BatchNorm, by way of a list that no copy would see."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            m for _ in "abc" for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        )
        self.hidden, self.head = [self.layers[0], self.layers[3]], nn.Linear(3072, 10)

    def forward(self, x):
        for layer in (self.hidden[0], *self.layers[1:3], self.hidden[1], *self.layers[4:]):
            x = layer(x)
        return self.head(x.flatten(1))


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("small", 4),
        ("wrn-10-1", 3),
        ("torchvision.models:resnet18", 20),
        ("test_folding:unfoldable", 0),
        ("test_folding:Listed", 1),
    ],
)
def test_folding_keeps_logits_and_gradients(name, pairs):
    torch.manual_seed(0)
    pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    model, images = build_model(name, pixels, 10).double(), (pixels / 255).double()
    network = Classifier(model, images)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        for tensor in norm.state_dict().values():  # as training would, after the folds were found
            tensor.copy_(0.5 + torch.rand(tensor.shape))

    def answer():
        logits, features = network(images.requires_grad_())
        return logits, features, torch.autograd.grad(logits.square().sum(), images)[0]

    with frozen(model):
        assert sum(map(bool, network._folds.values())) == pairs
        expected = answer()
        with network.folded():
            torch.testing.assert_close(answer(), expected)
            assert not any("forward" in vars(layer) for layer in model.modules())


def test_the_folded_bf16_attack_is_as_strong_as_fp32(trained, digits):
    model = deepcopy(trained.model).requires_grad_(False)
    pixels, labels = digits.test
    clean, threat = pixels / 255, Threat(0.1)

    def gain(network):
        moved = pgd_examples(network, clean, labels, threat, 7, None, stop_early=False)
        return F.cross_entropy(model(moved), labels) - F.cross_entropy(model(clean), labels)

    quick = Classifier(deepcopy(model), clean[:2], "bf16")
    with quick.folded():
        assert gain(quick) > 0.98 * gain(Classifier(model, clean[:2])) > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_first_step_of_trades_is_not_lost_to_rounding(trained, digits, precision):
    def attacked(precision):
        model = deepcopy(trained.model)
        optimiser = torch.optim.SGD(model.parameters())
        trainer = rn.Trainer(model, "trades", optimiser, eps=0.1, steps=1, precision=precision)
        images, labels = samples = digits.train.take(slice(32))
        trainer.set_up(samples, 32)
        clean = images / 255
        step = rn.Step(trainer.setup, clean, labels, clean, torch.arange(32), trainer.generator)
        trainer.method.perturb(step)
        return step.adversarial

    assert (attacked(precision) == attacked("fp32")).float().mean() > 0.995


def test_trades_keeps_half_precision_on_mixed_images(trained, digits):
    model = deepcopy(trained.model)
    trainer = rn.Trainer(model, "trades", torch.optim.SGD(model.parameters()), precision="bf16")
    images, labels = samples = digits.train.take(slice(8))
    trainer.set_up(samples, 8)
    clean = images / 255
    step = rn.Step(trainer.setup, clean, labels, clean, torch.arange(8), trainer.generator)
    step.mixed = torch.full((8, 10), 0.1)
    assert trainer.setup.base.attack(step).first_forward is trainer.setup.network
