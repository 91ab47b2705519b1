"""Attacks that cope with a model that misleads them, and the user's own."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import evaluate_one
from published import CHECKPOINTS
from test_evaluation import Masked, exact_reach, linear_problem
from torch import nn

import robustnb as rn
from robustnb.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore::robustnb.RobustnessWarning")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_queries_come_near_the_exact_answer_without_any_gradient(norm):
    model, images, labels = linear_problem(4, count=60)
    eps = (reach := exact_reach(model, images, labels, norm)).quantile(0.6).item()
    found = rn.evaluate(Masked(model, torch.detach), images, labels, eps, "fast", norm=norm)
    assert found.survived["fast"][reach > eps].all()
    assert not found.survived["fast"][reach < 0.9 * eps].any()
    assert any("queries break" in text for text in found.warnings)


def test_fast_spends_little_where_nothing_is_to_be_gained():
    (model, images, labels), seen = linear_problem(10, count=100), []
    eps = exact_reach(model, images, labels, "linf").median().item()
    model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    assert not rn.evaluate(model, images, labels, eps, "fast").warnings
    assert sum(seen) < 300 * len(labels)  # Square alone asks 5,000 times for each that stands


def test_a_noisy_model_gets_a_clearly_lower_figure_than_pgd_gives_it(trained, digits):
    noisy = Masked(trained.model, lambda x: x + 0.3 * torch.randn_like(x))
    found = rn.evaluate(noisy, *digits.test.take(slice(60)), 0.15, "pgd20")
    assert found.draws == 20 and any("fast was added" in text for text in found.warnings)
    assert found.accuracy["worst"] <= found.accuracy["fast"] < found.accuracy["pgd20"] - 0.05


def coin(images):
    """Right about class 0 with a chance of 0.7, whatever the image."""
    return torch.stack([torch.rand(len(images)) - 0.3, 0 * images.sum((1, 2, 3))], 1)


@pytest.mark.parametrize(
    "attack", ["fast", pytest.param("autoattack-rand", marks=pytest.mark.slow)]
)
def test_an_attack_gets_no_credit_for_a_random_models_unlucky_draws(attack):
    found = rn.evaluate(coin, torch.rand(200, 1, 2, 2), [0] * 200, 0.1, attack).accuracy
    assert [found["clean"], found[attack]] == pytest.approx([0.7, 0.7], abs=0.025)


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


def test_an_own_attack_is_named_held_to_the_ball_and_its_examples_kept():
    model, images, labels = linear_problem(2)
    eps = (reach := exact_reach(model, images, labels, "linf")).quantile(0.5).item()

    def too_far(model, images, labels):
        loss = nn.functional.cross_entropy(model(images.requires_grad_()), labels)
        return images + 0.25 * torch.autograd.grad(loss, images)[0].sign()

    found = rn.evaluate(model, images, labels, eps, [too_far], keep_examples=True)
    stands = found.survived["too_far"]
    assert torch.equal(stands, reach > eps) and "too_far left the budget" in found.warnings[0]
    assert torch.equal(model(found.examples).argmax(1) == labels, stands)
    assert torch.equal(found.examples[stands], images[stands])
    assert (found.examples - images).abs().max() <= eps + 1e-6
    with pytest.raises(rn.InputError, match="must return the images"):
        rn.evaluate(model, images, labels, eps, lambda *_: None)


def test_the_command_line_saves_examples_that_break_what_worst_says(trained, digits):
    line = ["evaluate", f"--run-dir={trained.path}", "--attacks=fgsm,cw", "--examples=x.npz"]
    assert main([*line, "--eps=0.15"]) == 0 and main(line) == 2
    saved = torch.tensor(np.load("x.npz")["images"])
    worst = rn.evaluate(trained.model, *digits.test, 0.15, "fgsm,cw").survived["worst"]
    assert torch.equal(trained.model(saved).argmax(1) == digits.test_labels, worst)
    assert (saved - digits.test_images / 255).abs().max() <= 0.15 + 1e-6


def test_worst_is_on_the_images_that_all_attacks_saw_and_clean_on_all():
    model, images, labels = linear_problem(2)
    found = rn.evaluate(model, images, labels, 0.1, "cw,fab", eval_size=12, autoattack_size=5)
    expected = {"clean": 12, "clean_all": 24, "cw": 12, "fab": 5, "worst": 5}
    assert found.summary()["samples"] == expected


def test_every_way_in_has_the_same_default_in_l2(digits):
    np.savez("own.npz", x_test=digits.test_images, y_test=digits.test_labels)
    given = {"norm": "l2", "attacks": "none"}
    command = evaluate_one(model="helpers:convolutional", dataset="own.npz", **given)
    python = rn.evaluate(command.model, *digits.test, **given)
    assert command.result.settings["eps"] == python.settings["eps"] == 128 / 255


@pytest.mark.real_data
def test_wongs_model_is_seen_through():
    weights = Path(os.environ["ROBUSTNB_DATA"], "checkpoints", CHECKPOINTS["wong"][0])
    found = evaluate_one(
        model="published:wong",
        weights=weights,
        dataset="mnist",
        attacks="pgd20,fast",
        eval_size=100,
    ).result
    assert found.settings["eps"] == 0.3 and found.accuracy["fast"] < found.accuracy["pgd20"] - 0.05
    assert any("queries break" in text for text in found.warnings)
