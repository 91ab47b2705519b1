"""AutoAttack and its parts, against known optima and a direct call."""

from unittest.mock import patch

import pytest
import torch
from helpers import tiny
from pyautoattack import AutoAttack
from torch import nn
from toy_models import exact_reach, linear_problem

import robustnb as rn
from robustnb.attacks.pgd import Threat
from robustnb.evaluation.ensemble import run_ensemble, square_fits
from robustnb.models.classifier import Classifier


@pytest.mark.parametrize(
    ("classes", "norm"),
    [
        (2, "linf"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in ((3, "l2"), (5, "linf"))),
    ],
)
def test_autoattack_finds_a_linear_models_exact_robustness(classes, norm):
    model, images, labels = linear_problem(classes)
    reach = exact_reach(model, images, labels, norm)
    result = rn.evaluate(
        model, images, labels, reach.quantile(0.5).item(), "autoattack,fast", norm=norm
    )
    for name in ("autoattack", "fast", "worst"):
        assert torch.equal(result.survived[name], reach > reach.quantile(0.5))


@pytest.mark.slow
def test_autoattack_equals_a_direct_call(digits):
    model = tiny(model="mlp", train_size=None).model
    images, labels = digits.test_images[:16] / 255, digits.test_labels[:16]
    direct = AutoAttack(model, eps=0.12, seed=3).run_standard_evaluation(
        images, labels, batch_size=40
    )
    ours = rn.evaluate(model, images, labels, 0.12, "autoattack", seed=3, device="cpu")
    assert torch.equal(ours.survived["autoattack"], direct[1] == labels)
    assert 0 < ours.accuracy["autoattack"] < ours.accuracy["clean"]


def test_we_know_the_sizes_that_square_cannot_take_in_l2():
    for shape in [(1, side, side) for side in range(4, 34)] + [
        (1, 24, 32),
        (1, 32, 48),
        (1, 20, 31),
    ]:
        model, images = (
            nn.Sequential(nn.Flatten(), nn.Linear(shape[1] * shape[2], 2)),
            torch.rand(1, *shape),
        )
        try:
            run_ensemble(
                Classifier(model),
                images,
                model(images).argmax(1),
                Threat(1e-4, "l2"),
                0,
                ["square"],
                queries=2,
            )
        except (RuntimeError, ZeroDivisionError):
            assert not square_fits("l2", shape), shape
        else:
            assert square_fits("l2", shape), shape
    with pytest.raises(rn.InputError, match="cannot tile an image of 24x24"):
        tiny(norm="l2", image_size=24, attacks="autoattack")


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        ("autoattack-rand", "linf"),
        ("fab", "l1"),
        pytest.param("autoattack", "l1", marks=pytest.mark.slow),
        pytest.param("autoattack-plus", "linf", marks=pytest.mark.slow),
    ],
)
def test_autoattacks_other_forms_find_a_linear_models_exact_robustness(attack, norm):
    model, images, labels = linear_problem(2)
    reach = exact_reach(model, images, labels, norm)
    eps = reach.quantile(0.25).item()
    assert eps < 0.3  # so that no pixel can meet its bounds
    found = rn.evaluate(model, images, labels, eps, attack, norm=norm)
    assert torch.equal(found.survived[attack], reach > eps)


def test_apgd_by_name_is_what_autoattack_reports_of_its_parts():
    model, images, labels = linear_problem(5)
    reach = exact_reach(model, images, labels, "linf")
    eps = reach.quantile(0.9).item()
    with patch("pyautoattack.square.SquareAttack.perturb", lambda _, images, labels: images):
        found = rn.evaluate(model, images, labels, eps, "apgd-ce,apgd-t,autoattack")
    assert torch.equal(found.survived["apgd-t"], reach > eps)
    parts = found.parts["autoattack"]
    assert list(parts) == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert torch.equal(parts["apgd-ce"], found.correct["apgd-ce"])
    assert parts["apgd-ce"].sum() > parts["apgd-t"].sum() == found.correct["autoattack"].sum()
    with pytest.raises(rn.InputError, match="four classes"):
        rn.evaluate(*linear_problem(3), 0.01, "apgd-t")
