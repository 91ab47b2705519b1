"""An evaluation leaves the model as it was."""

import random
import sys
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import expects_warnings, with_batchnorm
from torch import nn
from toy_models import Masked, linear_problem

import robustnb as rn


def test_the_model_and_the_global_state_come_back_as_they_were(trained, digits):
    model = deepcopy(trained.model).train()
    model[1].eval().requires_grad_(False)
    model[-1].weight.grad = torch.ones_like(model[-1].weight)

    def everything():
        return {
            "weights": {key: value.tolist() for key, value in model.state_dict().items()},
            "modes": [
                (m.training, len(m._forward_pre_hooks), len(m._forward_hooks))
                for m in model.modules()
            ],
            "gradients": [
                (p.requires_grad, p.stride(), p.grad is not None and p.grad.tolist())
                for p in model.parameters()
            ],
            "random": (
                torch.get_rng_state().tolist(),
                np.random.get_state()[1].tolist(),
                random.getstate(),
            ),
            "trace": sys.gettrace(),
        }

    sample, earlier = digits.test.take(slice(10)), sys.gettrace()
    expected = rn.evaluate(trained.model, *sample, 0.15, "pgd10,fast").accuracy
    sys.settrace(lambda *_: None)
    try:
        before = everything()
        with torch.inference_mode(), torch.autocast("cpu"):
            found = rn.evaluate(
                model, sample.images / 255, sample.labels, 0.15, "pgd10,fast"
            ).accuracy
        assert everything() == before and found == expected
    finally:
        sys.settrace(earlier)


def test_a_half_precision_model_is_judged_in_fp32_on_a_copy():
    model, images, labels = linear_problem(3)
    result = rn.evaluate(model.bfloat16(), images.double().numpy(), labels.tolist(), 0.01, "pgd10")
    assert model[1].weight.dtype == torch.bfloat16 and result.accuracy["clean"] > 0.9


@expects_warnings
def test_a_network_behind_a_function_keeps_its_statistics(digits):
    model = with_batchnorm()
    for function in (model.forward, lambda x: model(x)):
        found = rn.evaluate(function, *digits.test.take(slice(16)), attacks="fgsm")
        assert "train mode" in found.warnings[0] and model[1].num_batches_tracked == 0


def test_a_network_behind_an_attribute_or_in_a_list_keeps_its_statistics(digits):
    holder = SimpleNamespace(networks=[with_batchnorm()])
    before = deepcopy(holder.networks[0].state_dict())
    hidden = Masked(nn.Identity(), after=lambda x: holder.networks[0](x))
    for model in (hidden.after, hidden):
        with pytest.warns(rn.RobustnessWarning):
            rn.evaluate(model, *digits.test.take(slice(16)), attacks="fgsm")
        torch.testing.assert_close(holder.networks[0].state_dict(), before, atol=0, rtol=0)
