"""Every method still takes the steps that it took when it was released.

stored/steps.json holds the weights after four steps: at abb93b0, or at c849dad for the methods
that came later.
"""

import json

import pytest
import torch
from helpers import ROOT
from record import flat
from tiny import net

import robustnb as rn
from robustnb.data.batches import BatchLoader
from robustnb.data.splits import split

EXPECTED = json.loads((ROOT / "tests/stored/steps.json").read_text())
OPTIONS = {
    "lbgat": {"lbgat_teacher": "tiny:net"},
    "las": {"las_network": "tiny:net", "las_every": 2},
    "lat": {"lat_layer": 4},
    "sd": {"sd_d": "auto", "sd_k": "auto", "sd_gamma": 0.5, "sd_lambda": 0.5, "sd_omega": 0.05}
    | {"sd_form": "identity"},
    **{name: {"steps": 1} for name in ("nfgsm", "nuat", "pgi")},
}


@pytest.mark.parametrize("method", EXPECTED)
def test_four_steps(method, digits):
    model, train = net(), split(digits, 64, 40, seed=0).train
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    settings = {"eps": 0.1, "steps": 3, "precision": "fp32"}
    for part in method.split("+"):
        settings |= OPTIONS.get(part, {})
    trainer = rn.Trainer(model, method, optimiser, sample=train, total_steps=4, size=64, **settings)
    trainer.set_up(train, 16)
    trainer.prepare()
    for batch in BatchLoader(train, 16, shift=1).epoch(0):
        trainer.train_on(batch)
    torch.testing.assert_close(flat(model), EXPECTED[method], atol=1e-4, rtol=0)
