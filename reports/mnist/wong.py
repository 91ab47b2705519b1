"""Wong et al.'s FGSM training on MNIST, judged beside their checkpoint. It fills README.md.

Usage: python reports/mnist/wong.py CHECKPOINT, the FGSM weights that they released.
What runs.csv has is not run again.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustnb as rn
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table, write_csv
from robustnb.studies.statistics import spread

HERE, DATA, EPS = Path(__file__).parent, rn.load_dataset("mnist"), 0.3
RECIPE = {"eps": EPS, "steps": 1, "step_size": 0.375, "clip_start": False, "augment": False}
RECIPE |= {"optimiser": "adamw", "weight_decay": 0, "lr": 5e-3, "warmup": 0.4}
RECIPE |= {"epochs": 10, "batch_size": 100, "val_size": 100, "preset": "quick", "device": "cpu"}
ROWS = {"ours": RECIPE, "ours, clipped start": RECIPE | {"clip_start": True}}
PLAIN = "a plain loop"


def network() -> nn.Module:
    """Their network, in the order of their checkpoint's keys."""
    first, second = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
    head = [nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)]
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)


def their_pgd(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """50 steps of 0.01 from each of 10 uniform starts. An image stops at its first mistake."""
    found, left = images.clone(), torch.arange(len(images))
    for _ in range(10):
        found[left] = (images[left] + torch.empty_like(images[left]).uniform_(-EPS, EPS)).clamp(
            0, 1
        )
        for _ in range(50):
            logits = model(now := found[left].requires_grad_())
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels[left]), now)
            moved = (now.detach() + 0.01 * gradient.sign()).clamp(0, 1)
            right = logits.argmax(1) == labels[left]
            left = left[right]
            found[left] = moved[right].clamp(images[left] - EPS, images[left] + EPS)
        left = left[model(found[left]).argmax(1) == labels[left]]
    return found


def scores(model: nn.Module) -> dict[str, float]:
    """Accuracy on all test images, under their attack on every fourth, `fast` on every tenth."""
    found = {}
    for name, attack, gap in (
        ("clean", "none", 1),
        ("their PGD", their_pgd, 4),
        ("fast", "fast", 10),
    ):
        images, labels = (part[::gap].contiguous() for part in DATA.test)
        accuracy = rn.evaluate(model, images, labels, eps=EPS, attacks=attack).accuracy
        found[name] = min(accuracy.values())
    return found


def plain_loop(seed: int) -> nn.Module:
    """Their recipe with nothing of robustnb in it, to tell our faults from the recipe's."""
    torch.manual_seed(seed)
    model, images, labels = network(), DATA.train_images / 255, DATA.train_labels
    optimiser = torch.optim.Adam(model.parameters())
    batches = torch.cat([torch.randperm(len(labels)) for _ in range(10)]).split(100)
    for done, rows in enumerate(batches, 1):
        progress = done / len(batches)
        optimiser.param_groups[0]["lr"] = 5e-3 * min(progress / 0.4, (1 - progress) / 0.6)
        clean, truth = images[rows], labels[rows]
        start = (clean + torch.empty_like(clean).uniform_(-EPS, EPS)).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), truth), start)
        attacked = (start.detach() + 0.375 * gradient.sign()).clamp(clean - EPS, clean + EPS)
        optimiser.zero_grad()
        F.cross_entropy(model(attacked.clamp(0, 1)), truth).backward()
        optimiser.step()
    return model.eval()


def model_of(label: str, seed: int) -> nn.Module:
    """The last checkpoint of one of our runs, or the authors' own."""
    if label == PLAIN:
        return plain_loop(seed)
    if label in ROWS:
        run = rn.train(dataset=DATA, model="wong:network", seed=seed, attacks="none", **ROWS[label])
        return run.checkpoint("last")
    model = network()
    model.load_state_dict(torch.load(sys.argv[1], map_location="cpu"))
    return model.eval()


if __name__ == "__main__":
    file = HERE / "runs.csv"
    table = pd.read_csv(file) if file.exists() else pd.DataFrame(columns=["label", "seed"])
    for label, seed in [
        ("their checkpoint", 0),
        *((name, s) for name in (*ROWS, PLAIN) for s in range(3)),
    ]:
        if not ((table.label == label) & (table.seed == seed)).any():
            row = {"label": label, "seed": seed, **scores(model_of(label, seed))}
            write_csv(file, table := pd.DataFrame([*table.to_dict("records"), row]).round(4))
    groups = table.groupby("label", sort=False)
    shown = groups[["clean", "their PGD", "fast"]].agg(spread)
    shown["their PGD, each run"] = groups["their PGD"].agg(
        lambda s: ", ".join(map("{:.1f}".format, 100 * s))
    )
    fill_in(HERE / "README.md", {"results": markdown_table(shown)})
