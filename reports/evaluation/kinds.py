"""Models of our own that mislead an attack in different ways: Wong et al.'s network on MNIST."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import robustnb as rn
from robustnb.runtime.files import project_root

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from published import wong

EPS, EPOCHS, BATCH = 0.3, 3, 100


class Smoothed(rn.Base):
    """PGD training with half of each label spread over all the classes."""

    name = "smoothed"

    def loss(self, step: rn.Step) -> Tensor:
        logits = step.output.logits
        return nn.functional.cross_entropy(logits, step.labels, label_smoothing=0.5)


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def trained(method: str, steps: int, step_size: float) -> nn.Module:
    """A model from runs/kinds, which is trained if it is not there."""
    torch.manual_seed(0)
    model = wong()
    if not (file := project_root() / f"runs/kinds/{method}-{steps}.pt").exists():
        data, optimiser = rn.load_dataset("mnist").train, torch.optim.Adam(model.parameters(), 2e-3)
        batches = torch.cat([torch.randperm(60_000) for _ in range(EPOCHS)]).split(BATCH)
        # From a cold start at the full epsilon, this network can settle on one answer.
        for part, rows in ((0.4, batches[:300]), (0.7, batches[300:600]), (1, batches[600:])):
            attack = {"eps": part * EPS, "steps": steps, "step_size": part * step_size}
            trainer = rn.Trainer(model, method, optimiser, precision="fp32", **attack)
            for batch in rows:
                trainer.step(*data.take(batch))
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval().requires_grad_(False)


rn.register(Smoothed)
KINDS: dict[str, Callable[[], nn.Module]] = {
    "one step": lambda: trained("at", 1, 1.25 * EPS),
    "PGD-7": lambda: trained("at", 7, EPS / 3),
    "label smoothing": lambda: trained("smoothed", 3, EPS / 2),
    "fs": lambda: trained("fs", 1, EPS),
    "gairat": lambda: trained("gairat", 7, EPS / 3),
    "quantised input": lambda: nn.Sequential(
        Apply(lambda x: (4 * x).round() / 4), KINDS["PGD-7"]()
    ),
    "scaled logits": lambda: nn.Sequential(KINDS["PGD-7"](), Apply(lambda z: 1000 * z)),
}
