"""A figure that cannot be trusted comes with a warning."""

import warnings

import pytest
import torch
from helpers import expects_warnings, tiny
from torch import nn
from toy_models import Masked, linear_problem

import robustnb as rn
from robustnb.evaluation.sanity import disagreements


def with_gradient(change):
    def before(images):
        if images.requires_grad:
            (images := images.clone()).register_hook(change)
        return images

    return {"before": before}


MASKS = {
    "returns probabilities": {"after": lambda z: z.softmax(1)},
    "zero gradients.*rounds": {"before": lambda x: (x * 64).round() / 64},
    "zero gradients.*detaches": {"before": torch.detach},
    "zero gradients.*saturated": {"after": lambda z: 1000 * z},
    "is random": {"before": lambda x: x + 0.05 * torch.randn_like(x)},
    "has random gradients": with_gradient(torch.randn_like),
    "NaN or infinite": with_gradient(lambda g: g * torch.nan),
    "misleading gradients": {"before": lambda x: x + 1e-3 * torch.sin(1e5 * x + 2)},
    "no limit on epsilon": with_gradient(torch.neg),
}


@pytest.mark.parametrize("message", MASKS)
def test_each_kind_of_masking_is_caught(message, trained, digits, short_search):
    with pytest.warns(rn.RobustnessWarning) as caught:
        result = rn.evaluate(
            Masked(trained.model, **MASKS[message]), *digits.test.take(slice(64)), 0.15, "pgd10"
        )
    assert [str(warning.message) for warning in caught] == result.warnings
    with pytest.warns(rn.RobustnessWarning, match=message):
        warnings.warn(" ".join(result.warnings), rn.RobustnessWarning, stacklevel=1)


def test_the_worst_case_sees_through_a_cut_gradient(trained, digits, short_search):
    sample = digits.test.take(slice(30))
    honest = rn.evaluate(trained.model, *sample, 0.2, "pgd20").accuracy["pgd20"]
    with pytest.warns(rn.RobustnessWarning):
        masked = rn.evaluate(
            Masked(trained.model, torch.detach), *sample, 0.2, "pgd20,fast", source=trained.model
        )
    assert masked.accuracy["pgd20"] > 0.8 and masked.accuracy["worst"] <= honest + 0.05 < 0.5
    assert any(warning.startswith("transfer breaks") for warning in masked.warnings)


def test_pgd_far_above_autoattack_is_flagged():
    def robust(percent):
        return torch.arange(1000) < 10 * percent

    assert "gradient masking" in next(
        disagreements({"pgd20": robust(70), "autoattack": robust(37)})
    )
    assert not list(disagreements({"pgd20": robust(55), "autoattack": robust(50)}))


@pytest.mark.parametrize("method", ["clean", "at", "trades"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_an_honest_model_raises_no_warning(method, norm, eps, digits):
    model = tiny(method=method, train_size=600).model
    assert not rn.evaluate(
        model, *digits.test, eps, "fgsm,pgd20,cw", norm=norm, eval_size=150
    ).warnings


@expects_warnings
@pytest.mark.filterwarnings(
    "ignore:torch.ao.quantization is deprecated", "ignore:.*quantize_per_tensor"
)
def test_a_quantised_model_gets_queries_and_a_warning():
    model, images, labels = linear_problem(2)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    found = rn.evaluate(quantised, images, labels, 0.25, "pgd20")
    assert found.accuracy["worst"] == 0 < found.accuracy["pgd20"]
    assert "zero gradients" in found.warnings[0]


@expects_warnings
def test_an_answer_that_depends_on_the_batch_is_warned_of():
    model, images, labels = linear_problem(3, 64)
    model.append(nn.BatchNorm1d(3, track_running_stats=False))
    assert "depends on batch_size" in str(rn.evaluate(model, images, labels, 0.01, "fgsm").warnings)


def test_classes_in_another_order_are_warned_of(trained, digits):
    images, labels = digits.test
    assert "another order" in str(
        rn.evaluate(trained.model, images, 9 - labels, attacks="none").warnings
    )
    assert not rn.evaluate(trained.model, images, labels, attacks="none").warnings


@pytest.mark.parametrize("classes", [2, 5])
def test_a_model_that_returns_only_its_decision_is_refused(classes):
    model, images, labels = linear_problem(classes)
    decision = Masked(model, after=lambda z: 5.0 * nn.functional.one_hot(z.argmax(1), classes) - 1)
    with pytest.raises(rn.InputError, match="only its decision"):
        rn.evaluate(decision, images, labels, 0.01)
    assert rn.evaluate(decision, images, labels, attacks="none").accuracy["clean"] == 1
