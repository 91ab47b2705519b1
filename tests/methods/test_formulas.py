"""The methods that have no oracle, against their formulas written out."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny, weights, with_batchnorm

import robustnb as rn
from robustnb.methods import las as las_module
from robustnb.methods.bilateral import Bilateral
from robustnb.methods.interface import AT
from robustnb.methods.las import LAS
from robustnb.methods.lat import LAT
from robustnb.methods.method import Method, example_step
from robustnb.methods.nfgsm import NFGSM
from robustnb.methods.nuat import NuAT
from robustnb.methods.pgi import PGI
from robustnb.methods.rat import RAT
from robustnb.methods.scr import SCR


def attacked(*parts):
    step = example_step(method := Method(parts[0], parts[1:]))
    method.perturb(step)
    return step, method.loss(step)


def one_step_of(base, **more):
    """A step of one attack step of epsilon, 0.1, with its model and a copy of its generator."""
    step = replace(example_step(method := Method(base)), **more)
    step.setup = replace(step.setup, steps=1, step_size=0.1)
    return method, step, step.setup.network.model, step.generator.clone_state()


def slope_of(loss, images):
    return torch.autograd.grad(loss(images := images.detach().requires_grad_()), images)[0]


def test_nfgsm():
    method, step, model, dice = one_step_of(NFGSM())
    start = (step.clean + 0.2 * torch.empty(16, 1, 4, 4).uniform_(-1, 1, generator=dice)).clamp(
        0, 1
    )
    slope = slope_of(lambda x: F.cross_entropy(model(x), step.labels), start)
    expected = (start + 0.1 * slope.sign()).clamp(0, 1)
    method.perturb(step)
    torch.testing.assert_close(step.adversarial, expected)
    torch.testing.assert_close(method.loss(step), F.cross_entropy(model(expected), step.labels))


@pytest.mark.parametrize("number", [4, 5])
def test_nuat(number):
    method, step, model, dice = one_step_of(NuAT(), number=number, progress=0.3)
    x, y = step.clean, step.labels

    def term(moved):
        change = model(x) - model(moved)
        return 4.5 * 30 / 90 * torch.linalg.eigvalsh(change.T @ change).sqrt().sum() / 16

    start = (x + 0.05 * torch.randn(x.shape, generator=dice).sign()).clamp(0, 1)
    slope = slope_of(lambda v: F.cross_entropy(model(v), y) + number % 2 * term(v), start)
    expected = (start + 0.1 * slope.sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1)
    method.perturb(step)
    torch.testing.assert_close(step.adversarial, expected)
    losses = method.loss(step), F.cross_entropy(model(x), y) + term(expected)
    torch.testing.assert_close(*((v, torch.autograd.grad(v, model[-1].weight)) for v in losses))


def test_pgi_over_a_period_and_into_the_next():
    method, step, model, dice = one_step_of(PGI(period=3))
    x, targets = step.clean, 0.2 + 0.4 * F.one_hot(step.labels)

    def project(delta):
        return (x + delta.clamp(-0.1, 0.1)).clamp(0, 1) - x

    for epoch in range(5):
        noise = 0.1 * torch.randn(x.shape, generator=dice).sign()
        if epoch % 3 == 0:
            prior, momentum = noise, 0
        g = slope_of(lambda v: F.cross_entropy(model(v), targets), x + prior)
        moved = x + project(prior + 0.1 * g.sign())
        steady = (model(moved) - model(x + prior)).square().mean()
        loss = F.cross_entropy(model(moved), targets) + 10 * steady
        method.perturb(replace(step, trial=True, generator=torch.Generator(), marks={}))
        method.perturb(step := step.fresh())
        torch.testing.assert_close(step.adversarial, moved)
        gradients = (torch.autograd.grad(v, model[-1].weight) for v in (method.loss(step), loss))
        torch.testing.assert_close(*gradients)
        momentum = 0.3 * momentum + g / g.abs().sum()
        prior = project(prior + 0.1 * momentum.sign()).bfloat16().float()
        momentum = momentum.bfloat16().float()


def test_scr():
    step, loss = attacked(AT(), SCR(0.7))
    shift = step.output.features - step.clean_output.features
    spread = sum(
        (rows - rows.mean(0)).square().sum() for rows in (shift[step.labels == c] for c in range(3))
    )
    torch.testing.assert_close(
        loss, F.cross_entropy(step.output.logits, step.labels) + 0.7 * spread / 16
    )
    assert not torch.equal(step.adversarial, attacked(AT(), SCR(50.0, attack=True))[0].adversarial)


def test_rat_on_at():
    step, loss = attacked(AT(), RAT(0.2))
    z, z_adv, head = step.clean_output.logits, step.output.logits, step.setup.network.head.weight
    g, g_adv = (
        torch.autograd.grad(F.cross_entropy(v, step.labels), head)[0].sum(1) for v in (z, z_adv)
    )

    def divergence(d, logits):
        total = 0
        for y, row in zip(step.labels, logits.log_softmax(1), strict=True):
            w = (d - d.min()).index_fill(0, y, 0)
            t = (w / w.sum() / 3).index_fill(0, y, 2 / 3)  # rho = 1 - 2/3
            total += (torch.xlogy(t, t) - t * row).sum() / 16
        return total

    first = (divergence(g.abs() - g_adv.abs(), z_adv) + divergence(g_adv.abs() - g.abs(), z)) / 2
    second = (divergence(g_adv**2 - g**2, z_adv) + divergence(g_adv**2 - g**2, z)) / 2
    torch.testing.assert_close(
        loss, 0.8 * F.cross_entropy(z_adv, step.labels) + 0.2 * first + 0.1 * second
    )


def test_bilateral_steps_towards_the_likeliest_wrong_class():
    step, _ = attacked(Bilateral())
    model = step.setup.network.model
    rivals = [
        max((c for c in range(3) if c != y), key=z.__getitem__)
        for z, y in zip(model(step.clean), step.labels, strict=True)
    ]
    before, after = (
        F.cross_entropy(model(x), torch.tensor(rivals), reduction="none")
        for x in (step.clean, step.adversarial)
    )
    assert (after < before).all()


def test_lats_latent_step():
    step = example_step(Method(lat := LAT(layer=2, steps=20, eps=0.1)))
    model = deepcopy(torch.nn.Sequential(*step.setup.network.model))
    hidden, top = model[:2](step.clean).detach(), model[2:]
    low, high = hidden.amin(0), hidden.amax(0)
    radius = 0.1 * (high - low)
    noise = torch.empty_like(hidden).uniform_(-1, 1, generator=step.generator.clone_state())
    moved = (hidden + radius * noise).clamp(low, high)
    for _ in range(20):
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(top(moved.requires_grad_()), step.labels), moved
        )
        moved = (
            (moved.detach() + radius / 8 * gradient.sign())
            .clamp(hidden - radius, hidden + radius)
            .clamp(low, high)
        )
    F.cross_entropy(top(moved), step.labels).backward()
    torch.optim.SGD(top.parameters(), lr=step.lr / 4).step()

    lat.before_step(step)
    torch.testing.assert_close(step.setup.network.model.state_dict(), model.state_dict())


def test_lat_attacks_a_convolutional_layer():
    first = tiny(model="narrow", epochs=1)
    assert tiny(model="narrow", epochs=1, method="lat", weights=first.path).history.lat_loss[0] > 0


def test_lat_asks_for_a_trained_model():
    with pytest.raises(rn.InputError, match="Set weights to the folder of an `at` run"):
        tiny(method="lat")


def test_las_strategy_update(monkeypatch):
    """The attacks' results are read off as they pass; all that follows from them is recomputed."""
    step, seen = example_step(Method(AT(), [las := LAS(lr=0.5, network="mlp")])), {"tests": []}
    model, strategy = deepcopy(step.setup.network.model), deepcopy(las.strategy.model)
    eps_for_each, pgd, pgd_examples = (
        las_module.eps_for_each,
        las_module.pgd,
        las_module.pgd_examples,
    )
    object.__setattr__(step.setup, "steps", 10)  # the authors' own, so that the menus are unscaled
    monkeypatch.setattr(
        las_module, "eps_for_each", lambda *a: eps_for_each(*seen.setdefault("choice", a))
    )
    monkeypatch.setattr(las_module, "pgd", lambda *a: seen.setdefault("examples", pgd(*a)))
    monkeypatch.setattr(
        las_module,
        "pgd_examples",
        lambda *a: seen["tests"].append(pgd_examples(*a)) or seen["tests"][-1],
    )
    las.before_step(step)

    logits, y = model(seen["examples"]), step.labels
    hardness = F.cross_entropy(logits, y).item()
    F.cross_entropy(logits, 0.15 + 0.55 * F.one_hot(y)).backward()
    torch.optim.SGD(model.parameters(), step.lr, 0.9, weight_decay=5e-4).step()
    clean, first, second = (model(x).argmax(1) == y for x in (step.clean, *seen["tests"]))
    reward = hardness + 4 * (first & second).float().mean() + 2 * clean.float().mean()
    torch.testing.assert_close(step.notes["las_reward"], reward)

    _, eps, size, steps, _ = seen["choice"]
    picks = [
        (value - least).round().long()
        for value, least in ((80 * eps, 3), (80 * size, 1), (steps, 3))
    ]
    heads = strategy(step.clean).split([13, 5, 12], 1)
    (
        -reward
        * sum(h.softmax(1)[range(16), p].log().mean() for h, p in zip(heads, picks, strict=True))
    ).backward()
    torch.nn.utils.clip_grad_norm_(strategy.parameters(), 1)
    torch.optim.SGD(strategy.parameters(), 0.5).step()
    torch.testing.assert_close(las.strategy.model.state_dict(), strategy.state_dict())


@pytest.mark.parametrize("method", ["lbgat", "at+las"])
def test_helper_networks_stay_out_of_the_classifier(method):
    assert weights(tiny(method=method, epochs=1).path).keys() == weights(tiny(epochs=1).path).keys()


def test_hat(digits):
    model = with_batchnorm().eval()
    optimiser = torch.optim.SGD(model.parameters(), 0)
    given = {"eps": 0.3, "steps": 3, "precision": "fp32", "hat_teacher": "mlp"}
    with pytest.raises(rn.InputError, match="teacher on one batch"):
        rn.Trainer(model, "trades+hat", optimiser, **given).step(*digits.test)

    trainer = rn.Trainer(model, "trades+hat", optimiser, sample=digits.train, **given)
    hat, steps = trainer.method.parts[1], []
    hat.select = steps.append
    x, y = digits.test_images / 255, digits.test_labels
    loss = trainer.step(x, y)["loss"]

    teacher, adversarial = hat.network.model, steps[0].adversarial
    assert (teacher(x).argmax(1) == y).float().mean() > 0.9
    p, q = model.train()(x).softmax(1), model(adversarial).softmax(1)
    helper = F.cross_entropy(model(2 * adversarial - x), teacher(adversarial).argmax(1))
    literal = F.nll_loss(p.log(), y) + 2.5 * (p * (p / q).log()).sum(1).mean() + 0.5 * helper
    torch.testing.assert_close(loss, literal)
