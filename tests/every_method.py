"""Every registered method, and a trainer for it."""

import pytest
import torch
from helpers import with_batchnorm

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN

BASES = [part.name for part in BUILT_IN if issubclass(part, rn.Base)]
ADD_ONS = [f"at+{part.name}" for part in BUILT_IN if issubclass(part, rn.AddOn)]
MIXTURES = ["trades+awp+sd+tart", "mart+tart", "gairat+tart", "fs+sd+tart", "clean+sd"]
MIXTURES += ["trades+las", "at+awp+las+rat+scr", "trades+rat", "trades+hat", "pgi+awp+sd+tart"]

every_method = pytest.mark.parametrize("method", BASES + ADD_ONS + MIXTURES)

ONE_STEP = ("fs", "bilateral", "nfgsm", "nuat", "pgi")
HELPERS = {"lbgat": "lbgat_teacher", "las": "las_network", "hat": "hat_teacher"}


def trainer_of(method, model=None, device="cpu", **settings):
    torch.manual_seed(0)
    model = (model or with_batchnorm()).to(device)
    own = {HELPERS[name]: "helpers:convolutional" for name in method.split("+") if name in HELPERS}
    settings = {"eps": 0.15, "steps": 3, "precision": "fp32"} | own | settings
    if method.startswith(ONE_STEP):
        settings["steps"] = 1
    if method.startswith("pgi"):
        settings["size"] = 1500
    if "hat" in method:
        settings = {"sample": rn.load_dataset("digits").train} | settings
    trainer = rn.Trainer(model, method, torch.optim.Adam(model.parameters(), 0.01), **settings)
    step = trainer.step
    trainer.step = lambda x, y, rows=None: step(x, y, range(len(y)) if rows is None else rows)
    return trainer
