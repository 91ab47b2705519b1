"""The baseline: a textbook PGD-7 loop in fp32, which trains `small` until its time is up."""

import time
from itertools import count
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from robustnb.attacks.pgd import Threat
from robustnb.benchmark.timing import plain_pgd
from robustnb.data.batches import BatchLoader
from robustnb.models.build import build_model
from robustnb.samples import Samples
from robustnb.training.optimisers import read_schedule


def train_plainly(train: Samples, seconds: float, seed: int) -> tuple[torch.nn.Module, float]:
    """The model, and its number of epochs. The clock drives a one-cycle schedule."""
    torch.manual_seed(seed)
    model = build_model("small", train.images, 10).to(memory_format=torch.contiguous_format)
    optimiser = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True)
    attack = plain_pgd(model, SimpleNamespace(threat=Threat(8 / 255), steps=7, step_size=2 / 255))
    source, rate = BatchLoader(train, 128, seed, shift=1, flip=True), read_schedule("onecycle")
    batches = (batch for epoch in count() for batch in source.epoch(epoch, 0))
    began, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - began) / seconds) < 1:
        batch, steps = next(batches), steps + 1
        model.eval()
        adversarial = attack(batch.images.contiguous(), batch.labels)
        optimiser.param_groups[0]["lr"] = 0.2 * rate(done)
        optimiser.zero_grad()
        F.cross_entropy(model.train()(adversarial), batch.labels).backward()
        optimiser.step()
    return model.eval(), steps / len(source)
