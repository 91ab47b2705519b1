"""The network and the add-on of the recorded runs. Their source is fingerprinted: never edit it."""

from dataclasses import dataclass

import torch
from torch import nn

import robustnb as rn


class Tiny(nn.Sequential):
    def __repr__(self):  # PyTorch's own changes from version to version
        return "Tiny"


def net(num_classes=10):
    """A convolution, a BatchNorm and a linear layer, with the same first weights everywhere."""
    layers = [nn.Conv2d(1, 3, 3, 2), nn.BatchNorm2d(3), nn.SiLU(), nn.Flatten()]
    model = Tiny(*layers, nn.Linear(27, 6), nn.SiLU(), nn.Linear(6, num_classes))
    for weight in (w for n in (0, 4, 6) for w in model[n].parameters()):
        weight.data = (torch.arange(1, weight.numel() + 1) ** 3 % 101 - 50).view(weight.shape) / 128
    return model


@dataclass
class Pairing(rn.AddOn):
    name = "pairing"
    weight: float = rn.option(0.5, "Weight of the penalty.", ge=0)

    def penalty(self, step):
        return self.weight * (step.output.logits - step.clean_output.logits).square().mean()
