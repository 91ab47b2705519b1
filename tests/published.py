"""Two PGD-trained CIFAR-10 networks from Wang et al., "Beta-CROWN", as a stranger's classes."""

from torch import nn

MEAN, STD = "0.4914,0.4822,0.4465", "0.2471,0.2435,0.2616"


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1)
        self.shortcut = nn.Sequential(*[nn.Conv2d(before, after, 1, stride)] * (stride > 1))

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


class Published(nn.Module):
    def __init__(self, stem, widths):
        super().__init__()
        self.conv1 = nn.Conv2d(3, stem, 3, 2, 1)
        for number, (before, after) in enumerate(zip((stem, *widths), widths, strict=False), 1):
            self.add_module(
                f"layer{number}",
                nn.Sequential(Residual(before, after, 2), Residual(after, after, 1)),
            )
        self.linear1 = nn.Linear(widths[-1] * (16 >> len(widths)) ** 2, 100)
        self.linear2 = nn.Linear(100, 10)

    def forward(self, x):
        first, *stages, hidden, last = self.children()
        x = first(x).relu()
        for stage in stages:
            x = stage(x)
        return last(hidden(x.view(len(x), -1)).relu())


def resnet2b():
    return Published(8, [16])


def resnet4b():
    return Published(16, [32, 32])
