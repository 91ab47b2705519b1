"""Evaluation must never report robustness that is not there."""

import random
import sys
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Killed, tiny
from pyautoattack import AutoAttack
from torch import nn

import robustnb as rn
from robustnb.attacks.pgd import Threat
from robustnb.evaluation import runner
from robustnb.evaluation.ensemble import run_ensemble, square_fits
from robustnb.evaluation.sanity import disagreements


def linear_problem(classes, count=24):
    torch.manual_seed(classes)
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(25, classes)),
        0.3 + 0.4 * torch.rand(count, 1, 5, 5),
    )
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model, images, model(images).argmax(1)


def exact_reach(model, images, labels, norm):
    """The distance from each image to a linear model's nearest boundary."""
    weight, logits = model[1].weight.detach(), model(images).detach()
    slopes = (weight[labels][:, None] - weight).norm(
        {"linf": 1, "l2": 2, "l1": torch.inf}[norm], dim=2
    )
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize(
    ("classes", "norm"), [(2, "linf"), pytest.param(3, "l2", marks=pytest.mark.slow), (5, "linf")]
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
                model,
                images,
                model(images).argmax(1),
                Threat(1e-4, "l2"),
                2,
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


def test_an_exported_model_can_be_evaluated(trained, digits):
    models = (trained.model, torch.export.load(trained.export("model.pt2")).module())
    ours, exported = (rn.evaluate(m, *digits.test.take(slice(50)), 0.15, "pgd10") for m in models)
    assert ours.accuracy == exported.accuracy


class Masked(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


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
def test_each_kind_of_masking_is_caught(message, trained, digits):
    with pytest.warns(rn.RobustnessWarning) as caught:
        result = rn.evaluate(
            Masked(trained.model, **MASKS[message]), *digits.test.take(slice(100)), 0.15, "pgd10"
        )
    assert [str(warning.message) for warning in caught] == result.warnings
    with pytest.warns(rn.RobustnessWarning, match=message):
        warnings.warn(" ".join(result.warnings), rn.RobustnessWarning, stacklevel=1)


def test_the_worst_case_sees_through_a_cut_gradient(trained, digits):
    sample = digits.test.take(slice(60))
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
    assert not rn.evaluate(model, *digits.test, eps, "fgsm,pgd20,cw", norm=norm).warnings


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": lambda x: 255 * x}, "normalise inside the model"),
        ({"images": lambda x: (x - 0.5) / 0.25}, "normalise inside the model"),
        ({"images": lambda x: x * torch.nan}, "normalise inside the model"),
        ({"images": lambda x: x[..., :3]}, "cannot take a batch"),
        ({"labels": lambda y: y + 1}, "there is a label 3"),
        ({"labels": lambda y: y[1:]}, "one label each"),
        ({"model": lambda m: Masked(m, after=lambda z: z * torch.nan)}, "NaN"),
        ({"model": lambda m: Masked(m, after=lambda z: z.argmax(1))}, "as floats"),
        ({"eps": lambda _: 8}, "8/255"),
    ],
)
def test_bad_input(change, message):
    given = dict(zip(("model", "images", "labels"), linear_problem(3), strict=True)) | {"eps": 0.01}
    with pytest.raises(rn.InputError, match=message):
        rn.evaluate(**given | {key: f(given[key]) for key, f in change.items()}, attacks="pgd10")


def test_an_attack_that_leaves_the_ball_gains_nothing(monkeypatch):
    model, images, labels = linear_problem(2)
    reach = exact_reach(model, images, labels, "linf")
    monkeypatch.setattr(
        runner, "run_ensemble", lambda _, clean, *a, **k: 1 - clean
    )  # flips every label
    result = rn.evaluate(model, images, labels, reach.quantile(0.5).item(), "fab")
    assert result.survived["fab"][reach > reach.quantile(0.5)].all()


def test_restarts_and_subsets(trained, digits):
    one, five = (rn.evaluate(trained.model, *digits.test, 0.15, "pgd2", restarts=n) for n in (1, 5))
    assert (five.survived["pgd2"] <= one.survived["pgd2"]).all() and five.accuracy[
        "pgd2"
    ] < one.accuracy["pgd2"]
    by_class = one.by_class()
    assert by_class.pgd2[3] == pytest.approx(
        one.survived["pgd2"][digits.test_labels == 3].double().mean().item()
    )
    few = rn.evaluate(*linear_problem(2), 0.01, "pgd10,fab", autoattack_size=5)
    assert [few.summary()["samples"][name] for name in ("pgd10", "fab")] == [24, 5]


def test_a_killed_evaluation_resumes(trained, digits, monkeypatch):
    attack, attacked = runner.AttackRunner.attack, []

    def counted(self, name, clean, labels, batch=0):
        if name == "pgd10":
            attacked.append(batch)
            if len(attacked) == 3:
                raise Killed
        return attack(self, name, clean, labels, batch)

    def run():
        return rn.evaluate(
            trained.model, *digits.test, 0.15, "pgd10", batch_size=100, cache_dir="cache"
        )

    whole = run()
    monkeypatch.setattr(runner.AttackRunner, "attack", counted)
    with pytest.raises(Killed):
        run()
    assert torch.equal(run().survived["pgd10"], whole.survived["pgd10"])
    assert attacked == [0, 100, 200, 200, 300] and not list(Path("cache").iterdir())
