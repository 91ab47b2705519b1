"""`fast` copes with a model that misleads it."""

import os
from pathlib import Path

import pytest
import torch
from helpers import evaluate_one, expects_warnings
from published import CHECKPOINTS
from toy_models import Masked, exact_reach, linear_problem

import robustnb as rn
from robustnb.runtime.progress import Pulse


@pytest.mark.parametrize("norm", ["linf", "l2"])
@expects_warnings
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
    assert sum(seen) < 120 * len(labels)  # Square alone asks 5,000 times for each that stands


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_scout_in_bf16_leaves_the_figure_exact(norm, monkeypatch):
    """Some images fall by less than bf16 can tell, and some stand by as little."""
    monkeypatch.setattr("robustnb.evaluation.scout.pick_precision", lambda *_: "bf16")
    (model, images, labels), kinds = linear_problem(10, count=200), set()
    reach = exact_reach(model, images, labels, norm)
    model.register_forward_hook(lambda _, __, logits: kinds.add(logits.dtype))
    for eps in reach.median().item() * torch.tensor([0.9995, 1.0005]):
        found = rn.evaluate(model, images, labels, float(eps), "fast", norm=norm)
        assert torch.equal(found.survived["fast"], reach > eps)
    assert torch.bfloat16 in kinds


def test_a_model_that_cannot_take_bf16_scouts_for_itself(monkeypatch):
    monkeypatch.setattr("robustnb.evaluation.scout.pick_precision", lambda *_: "bf16")
    model, images, labels = linear_problem(4)
    reach = exact_reach(model, images, labels, "linf")

    def logged(x):
        logits = model(x)
        logits.detach().numpy()  # which has no bf16
        return logits

    eps = reach.quantile(0.6).item()
    assert torch.equal(
        rn.evaluate(logged, images, labels, eps, "fast").survived["fast"], reach > eps
    )


@expects_warnings
def test_a_noisy_model_gets_a_clearly_lower_figure_than_pgd_gives_it(trained, digits):
    noisy = Masked(trained.model, lambda x: x + 0.3 * torch.randn_like(x))
    found = rn.evaluate(noisy, *digits.test.take(slice(60)), 0.15, "pgd20")
    assert found.draws == 20 and any("fast was added" in text for text in found.warnings)
    assert found.accuracy["worst"] <= found.accuracy["fast"] < found.accuracy["pgd20"] - 0.05


def test_a_long_search_says_how_it_stands(monkeypatch, capsys):
    model, images, labels = linear_problem(4)
    eps = exact_reach(model, images, labels, "linf").quantile(0.6).item()
    rn.evaluate(model, images, labels, eps, "fast")
    assert "stand" not in capsys.readouterr().out

    monkeypatch.setattr(Pulse.__init__, "__defaults__", (0,))
    standing = int(rn.evaluate(model, images, labels, eps, "fast").survived["fast"].sum())
    *during, last = capsys.readouterr().out.splitlines()
    assert f"fast goes on: {standing} images of this batch still stand." in during
    assert last == f"fast: {standing} of {len(labels)} images still stand."


def coin(images):
    """Right about class 0 with a chance of 0.7, whatever the image."""
    return torch.stack([torch.rand(len(images)) - 0.3, 0 * images.sum((1, 2, 3))], 1)


@pytest.mark.parametrize(
    "attack", ["fast", pytest.param("autoattack-rand", marks=pytest.mark.slow)]
)
@expects_warnings
def test_an_attack_gets_no_credit_for_a_random_models_unlucky_draws(attack):
    found = rn.evaluate(coin, torch.rand(200, 1, 2, 2), [0] * 200, 0.1, attack).accuracy
    assert [found["clean"], found[attack]] == pytest.approx([0.7, 0.7], abs=0.025)


@pytest.mark.real_data
@expects_warnings
@pytest.mark.slow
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
