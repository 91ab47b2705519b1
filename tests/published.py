"""Five published robust networks, as a stranger's classes. reports/evaluation.ipynb cites them."""

from collections import OrderedDict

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


def wong():
    first, second = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
    head = [nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)]
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)


def salman():
    hidden = [nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))


def trades():
    features, head = nn.Sequential(), nn.Sequential(nn.Flatten())
    for number, widths in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], 1):
        features.add_module(f"conv{number}", nn.Conv2d(*widths, 3))
        features.extend([nn.ReLU(), *[nn.MaxPool2d(2)] * (number % 2 == 0)])
    for number, widths in enumerate([(1024, 200), (200, 200), (200, 10)], 1):
        head.add_module(f"fc{number}", nn.Linear(*widths))
        head.extend([nn.ReLU()] * (number < 3))
    return nn.Sequential(OrderedDict(feature_extractor=features, classifier=head))


CIFAR10 = {"dataset": "cifar10", "eps": "2/255", "mean": MEAN, "std": STD}
MNIST = {"dataset": "mnist", "eps": 0.3}
CHECKPOINTS = {  # each function's file, and the rest of what `evaluate` needs
    "resnet2b": ("cifar10_resnet2b.pth", CIFAR10),
    "resnet4b": ("cifar10_resnet4b.pth", CIFAR10),
    "trades": ("mnist_trades_smallcnn.pt", MNIST),
    "wong": ("mnist_wong2020_fgsm.pth", MNIST),
    "salman": ("mnist_salman2019_lpd_mlp_b_0.3.pth", MNIST),
}
