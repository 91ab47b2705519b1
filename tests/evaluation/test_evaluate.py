"""Evaluation must never report robustness that is not there."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Killed, expects_warnings, save_corruptions
from torch import nn
from toy_models import Masked, exact_reach, linear_problem

import robustnb as rn
from robustnb.evaluation import runner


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


def test_any_numpy_view_is_its_values():
    model, images, labels = linear_problem(3)
    expected = rn.evaluate(model, images, labels, 0.02, "fgsm").survived["fgsm"]
    arrays = images.numpy().astype(">f4")[::-1], labels.numpy().astype(np.uint16)[::-1]
    assert torch.equal(rn.evaluate(model, *arrays, 0.02, "fgsm").survived["fgsm"].flip(0), expected)


@expects_warnings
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


def test_worst_is_on_the_whole_sample_though_a_slow_attack_saw_a_few():
    model, images, labels = linear_problem(4, count=60)
    reach = exact_reach(model, images, labels, "linf")
    easy_first = reach.argsort(descending=True)
    images, labels, reach = images[easy_first], labels[easy_first], reach[easy_first]
    eps = reach.quantile(0.5).item()

    options = {"eval_size": 40, "autoattack_size": 10, "keep_examples": True}
    found = rn.evaluate(model, images, labels, eps, "fgsm,apgd-t", **options)
    sizes = {"clean": 40, "clean_all": 60, "fgsm": 40, "apgd-t": 10, "fast": 40, "worst": 40}
    assert found.summary()["samples"] == sizes
    for name in ("apgd-t", "worst"):
        assert torch.equal(found.survived[name], reach[found.rows(name)] > eps)
    still_correct = model(found.examples).argmax(1) == labels[found.rows()]
    assert torch.equal(still_correct, found.survived["worst"])
    assert list(found.by_class()) == ["clean", "fgsm", "fast", "worst"]

    in_l1 = rn.evaluate(model, images, labels, 0.1, "apgd-ce", norm="l1", autoattack_size=10)
    assert in_l1.summary()["samples"] == {"clean": 10, "clean_all": 60, "apgd-ce": 10, "worst": 10}


def test_a_subset_keeps_the_classes_proportions_unless_it_is_the_first():
    images, labels = torch.rand(200, 3, 1, 1), torch.tensor([0] * 100 + [1] * 60 + [2] * 40)
    one, other = (
        rn.evaluate(nn.Flatten(), images, labels, attacks="none", eval_size=50, seed=seed).rows()
        for seed in (0, 1)
    )
    assert labels[one].bincount().tolist() == [25, 15, 10] and torch.equal(one, other)
    with pytest.warns(rn.RobustnessWarning, match="first 50 test images lack whole classes"):
        rn.evaluate(nn.Flatten(), images, labels, attacks="none", eval_size=50, subset="first")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_linear_models_curve_is_the_closed_form(norm):
    model, images, labels = linear_problem(4, count=80)
    reach = exact_reach(model, images, labels, norm)
    labels[:8], reach[:8] = (labels[:8] + 1) % 4, -1
    gaps = reach.sort().values.unfold(0, 2, 1).mean(1)  # each halfway between two images
    budgets = gaps[[15, 30, 45, 60, 70]].tolist()

    found = rn.evaluate(model, images, labels, budgets[2], "fgsm", norm=norm, budgets=budgets)
    assert found.curve.to_dict() == {eps: int((reach > eps).sum()) / 80 for eps in (0, *budgets)}
    assert found.curve[budgets[2]] == found.accuracy["worst"]


def test_the_curve_never_rises_though_the_attack_is_luckier_at_small_budgets(monkeypatch):
    model, images, labels = linear_problem(2)
    search = runner.Search.with_gradients
    monkeypatch.setattr(runner.Search, "with_queries", lambda self, **_: self.best)
    monkeypatch.setattr(
        runner.Search,
        "with_gradients",
        lambda self, **more: search(self, **more) if self.threat.eps in (0.02, 0.08) else self.best,
    )
    curve = rn.evaluate(model, images, labels, 0.04, "fgsm", budgets="0.01,0.02,0.08,0.16").curve
    assert curve.is_monotonic_decreasing and curve[0.16] == curve[0.08] < curve[0.04] < curve[0.02]


def test_corruptions_are_scored_on_the_attacks_sample_by_severity():
    model, images, labels = linear_problem(3, count=30)
    noise = torch.randn(5, *images.shape) * torch.linspace(0, 0.4, 5).view(5, 1, 1, 1, 1)
    noisy = (255 * (images + noise).clamp(0, 1)).byte()
    save_corruptions("C", labels, gaussian_noise=noisy, saturate=noisy.flip(0))

    found = rn.evaluate(model, images, labels, attacks="none", eval_size=20, corruptions="C")
    rows = found.rows()
    expected = [(model(x[rows] / 255).argmax(1) == labels[rows]).sum().item() / 20 for x in noisy]
    assert (
        found.corruptions.loc["gaussian_noise"].tolist() == expected and expected[0] > expected[4]
    )
    assert found.corruptions.loc["saturate", 5] == expected[0]
    for wrong, message in (
        ((images, labels.roll(1)), "same test set"),
        ((images[..., :4], labels), "must hold uint8"),
    ):
        with pytest.raises(rn.InputError, match=message):
            rn.evaluate(nn.Flatten(), *wrong, attacks="none", corruptions="C")


def test_many_rare_classes_get_their_share_of_a_sample():
    labels = torch.cat([torch.zeros(500), 1 + torch.arange(500) // 5]).long()
    images = torch.zeros(1000, 101, 1, 1).index_fill_(
        1, torch.tensor(0), 1
    )  # all taken for class 0
    found, renumbered = (
        rn.evaluate(nn.Flatten(), images, given, attacks="none", eval_size=100)
        for given in (labels, 100 - labels)
    )
    assert found.accuracy["clean"] == pytest.approx(0.5, abs=0.08)
    assert torch.equal(found.rows(), renumbered.rows())
