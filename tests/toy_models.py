"""Models whose robustness is known, and a wrapper that changes how one answers."""

import torch
from torch import nn


def linear_problem(classes, count=24):
    torch.manual_seed(classes)
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(25, classes)),
        0.3 + 0.4 * torch.rand(count, 1, 5, 5),
    )
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model, images, model(images).argmax(1)


def exact_reach(model, images, labels, norm):
    """The distance from each image to a linear model's nearest boundary."""
    weight, logits = model[1].weight.detach(), model(images).detach()
    slopes = (weight[labels][:, None] - weight).norm(
        {"linf": 1, "l2": 2, "l1": torch.inf}[norm], dim=2
    )
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(torch.inf).amin(1)


class Masked(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


class Homely(nn.Module):
    """Declares its head first, uses `.view` and dropout, and has a layer that it never calls."""

    def __init__(self, num_classes=10):
        super().__init__()
        self.head, self.unused = nn.Linear(20, num_classes), nn.Linear(3, 3)
        self.conv, self.hidden, self.drop = nn.Conv2d(1, 4, 3), nn.Linear(144, 20), nn.Dropout(0.2)

    def forward(self, x):
        return self.head(self.drop(self.hidden(self.conv(x).relu().view(len(x), -1)).relu()))
