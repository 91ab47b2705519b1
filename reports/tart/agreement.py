"""How often TART's shortcuts attack the same half of a batch as its exact rule.

Usage: python reports/tart/agreement.py RUN, for a run with tart_tangent=autoencoder.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

import robustnb as rn
from robustnb.attacks.objectives import cross_entropy
from robustnb.attacks.pgd import Attack, pgd
from robustnb.data.splits import split
from robustnb.geometry.estimators import cached_autoencoder
from robustnb.geometry.tangent import Bases, jacobian_basis, principal_basis
from robustnb.methods.tart import upper_half
from robustnb.models.classifier import Classifier
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table, write_figures
from robustnb.plots.runs import plot_tangents
from robustnb.runtime.randomness import make_generator
from robustnb.samples import CropFlip

torch.manual_seed(0)
run = rn.load_run(sys.argv[1])
settings, threat, every = run.settings, run.threat, torch.arange(128)
train = split(run.data(), settings.train_size, settings.val_size, settings.split_seed).train
fit_steps, cache = run.config["settings"]["tart_fit_steps"], Path(settings.cache_dir)
autoencoder, _ = cached_autoencoder(train.images, 128, fit_steps, cache)
network = Classifier(run.model.requires_grad_(False), train.images[:2] / 255)
pca, agreement = principal_basis(train.images, 128), defaultdict(list)


def attack(clean: Tensor, labels: Tensor, steps: int = 7, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The perturbation, and the way travelled from the random start."""
    start = threat.clip(clean + threat.noise(clean, make_generator(seed)))
    end = pgd(network, clean, Attack(threat, start, [cross_entropy(labels)], steps, threat.eps / 4))
    return end - clean, end - start


def record(name: str, components: Tensor, exact: Tensor) -> None:
    agreement[name].append((upper_half(components) == upper_half(exact)).float().mean().item())


for number, rows in enumerate(torch.randperm(len(train.labels)).split(128)[:4]):
    clean, labels = train.images[rows] / 255, train.labels[rows]
    jacobians = jacobian_basis(autoencoder.decoder, autoencoder.encoder(clean))
    spaces, (delta, _) = Bases.spanning(jacobians), attack(clean, labels)
    exact, (again, _) = spaces.component(every, delta), attack(clean, labels, seed=1)
    record("the exact rule, from another random start", spaces.component(every, again), exact)
    record("global PCA", pca.component(every, delta), exact)
    for steps in (1, 2, 3):
        _, way = attack(clean, labels, steps)
        record(f"decided after {steps} of 7 steps", spaces.component(every, way), exact)
    for name, reach in (("flips", 0), ("flips and 4-pixel crops", 4)):
        moves = CropFlip.draw(128, reach, True, make_generator(number))
        delta, _ = attack(moves.apply(clean), labels)
        directions = moves.apply(jacobians.mT.reshape(128, -1, 32, 32)).reshape(128, 128, -1)
        moved = Bases.spanning(directions.mT).component(every, delta)
        record(f"{name}, undone", undone := spaces.component(every, moves.undo(delta)), moved)
        record(f"{name}, not undone", spaces.component(every, delta), moved)
        record(f"{name}, undone, against no augmentation", undone, exact)

table = (100 * pd.DataFrame(agreement)).agg(["mean", "min", "max"]).T
text = markdown_table(table.rename_axis("same half (%), by batch"), ".0f")
fill_in(Path(__file__).with_name("README.md"), {"agreement": text})
write_figures(Path(__file__).parent, {"autoencoder": plot_tangents(run)})
