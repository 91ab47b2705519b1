"""Our methods against the outputs of their authors' code, in float64.

oracles.json holds small inputs and outputs; each case names the repository that computed them.
"""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch import nn

from robustnb.attacks.objectives import carlini_wagner, margins
from robustnb.attacks.pgd import Threat, pgd
from robustnb.methods.awp import AWP
from robustnb.methods.bilateral import bilateral_targets
from robustnb.methods.fat import FAT
from robustnb.methods.fs import FS, transport_distance
from robustnb.methods.gairat import GAIRAT, gairat_weights
from robustnb.methods.interface import AT, Setup, Step
from robustnb.methods.las import eps_for_each
from robustnb.methods.lbgat import lbgat_loss
from robustnb.methods.mart import mart_loss
from robustnb.methods.method import Method
from robustnb.methods.rat import RAT
from robustnb.methods.sat import SAT
from robustnb.methods.sd import shrink, span
from robustnb.methods.trades import TRADES, trades_loss
from robustnb.models.build import build_model
from robustnb.models.classifier import Classifier, Output
from robustnb.runtime.group import ALONE
from robustnb.samples import Samples

ORACLES = json.loads((ROOT / "tests/oracles.json").read_text())


def tensors(value):
    if isinstance(value, dict):
        return SimpleNamespace(
            **{k.replace("lambda", "lambda_"): tensors(v) for k, v in value.items()}
        )
    if not isinstance(value, list):
        return value
    if not torch.tensor(value).is_floating_point():
        return torch.tensor(value)
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def case(name):
    return tensors(ORACLES[name]["inputs"]), tensors(ORACLES[name]["outputs"])


def cases(prefix):
    return pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith(prefix)])


def close(found, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(found.double(), expected, rtol=1e-8, atol=1e-10)


def gradients_match(value, given, expected):
    names = [name for name in vars(expected) if name.startswith("grad_")]
    inputs = [getattr(given, name.removeprefix("grad_")) for name in names]
    found = torch.autograd.grad(value, inputs, materialize_grads=True)
    for name, gradient in zip(names, found, strict=True):
        close(gradient, getattr(expected, name))


def step_of(given, method):
    """A training step on the case's model, and that model's parameters under the case's names."""
    stored = vars(given.model)
    first, last = (nn.Linear(*stored[name].shape[::-1]) for name in ("W1", "W2"))
    norm = nn.BatchNorm1d(first.out_features)
    model = nn.Sequential(first, *[norm] * ("bn_scale" in stored), nn.Tanh(), last).double()
    named = {"W1": first.weight, "b1": first.bias, "W2": last.weight, "b2": last.bias}
    named |= {"bn_scale": norm.weight, "bn_shift": norm.bias}
    for name, value in stored.items():
        named[name].data = value.detach().clone()
    options = vars(given)
    clean = options.get("x", options.get("x_adv")).detach()
    labels = options.get("labels", torch.zeros(len(clean), dtype=torch.long))
    threat, attack = (
        Threat(options.get("eps", 8 / 255)),
        (options.get("steps"), options.get("step_size")),
    )
    network, train = Classifier(model, clean), Samples(clean, labels)
    setup = Setup(
        network, train, 3, threat, *attack, len(clean), 0, method.base, method.names, Path()
    )
    adversarial = options.get("x_adv", clean).detach()
    return Step(
        setup, clean, labels, adversarial, torch.arange(len(clean)), torch.Generator()
    ), named


@pytest.fixture
def start_at(monkeypatch):
    """Replace the random draw behind an attack's start, leaving the method's own use of it."""
    return lambda noise: monkeypatch.setattr(Threat, "noise", lambda *_: noise.detach())


@pytest.mark.parametrize("name", ["trades_loss", "mart_loss", "mart_loss_saturated"])
def test_losses_of_two_passes(name):
    given, expected = case(name)
    function = trades_loss if name == "trades_loss" else mart_loss
    loss = function(given.logits_clean, given.logits_adv, given.labels, given.beta)
    close(loss, expected.loss)
    gradients_match(loss, given, expected)


@cases("gairat")
def test_gairat(name):
    given, expected = case(name)
    options = (given.lambda_, given.weight_function)
    close(gairat_weights(given.kappa, given.steps, *options), expected.weights)
    step = SimpleNamespace(labels=given.labels, output=Output(given.logits_adv, None), notes={})
    step.marks, step.progress, step.setup = {"kappa": given.kappa.double()}, 1, given
    step.whole, given.shards, step.targets = ALONE.whole, ALONE, given.labels
    close(loss := GAIRAT(*options).loss(step), expected.loss)
    gradients_match(loss, given, expected)


@cases("cw")
def test_cw(name):
    given, expected = case(name)
    if name == "cw_plain_mean":
        value = -margins(given.logits, given.labels).mean()
    else:
        value = carlini_wagner(given.labels, given.confidence)(Output(given.logits, None))
        value = value * len(given.labels) if name.endswith("sum") else value
    close(value, expected.objective)
    gradients_match(value, given, expected)


@cases("fs_ot")
def test_transport_distance(name):
    given, expected = case(name)
    close(
        distance := transport_distance(given.features_clean, given.features_adv), expected.distance
    )
    gradients_match(distance, given, expected)


@cases("mcr2")
def test_the_rate_form_is_the_coding_rate(name):
    given, expected = case(name)
    omega = given.features.shape[1] / given.eps
    classes = shrink(given.features, given.labels, omega)
    close(classes, expected.rate_classes)
    loss = classes - given.gamma2 * span(given.features, given.gamma1 * omega, "rate")
    (gradient,) = torch.autograd.grad(loss, given.features)
    # The authors add 1e-8 to each class's size, which shows in the last digits.
    assert loss.item() == pytest.approx(float(expected.loss), rel=1e-7)
    torch.testing.assert_close(gradient, expected.grad_features, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("base", [AT(), GAIRAT()])
def test_pgd_and_kappa(base, start_at):
    given, expected = case("pgd_and_kappa")
    step, _ = step_of(given, method := Method(base))
    start_at(given.start_noise)
    method.perturb(step)
    close(step.adversarial, expected.x_adv)
    if base.name == "gairat":
        close(step.marks["kappa"], expected.kappa)


def test_trades_attack(monkeypatch):
    given, expected = case("trades_attack")
    step, _ = step_of(given, method := Method(TRADES()))
    monkeypatch.setattr("robustnb.methods.trades.gaussian", lambda *_: given.standard_normal_draw)
    method.perturb(step)
    close(step.adversarial, expected.x_adv)


def test_fs_step(start_at):
    given, expected = case("fs_step")
    step, _ = step_of(given, method := Method(FS(given.label_smoothing)))
    start_at(given.start_noise)
    method.perturb(step)
    close(step.adversarial, expected.x_adv)
    close(method.loss(step), expected.loss)


@cases("lbgat")
def test_lbgat(name):
    given, expected = case(name)
    loss = lbgat_loss(
        given.logits_clean, given.logits_adv, given.logits_teacher, given.labels, given.beta
    )
    close(loss, expected.loss)
    gradients_match(loss, given, expected)


def test_bilateral_labels():
    given, expected = case("bilateral_labels")
    close(
        bilateral_targets(given.logits_clean, given.labels, given.beta, given.gamma),
        expected.targets,
    )


def test_rat():
    given, expected = case("rat_loss")
    clean, adversarial = (
        Output(F.linear(h, given.W, given.b), h) for h in (given.features_clean, given.features_adv)
    )
    setup = SimpleNamespace(base=TRADES(given.beta), smoothing=0)
    step = SimpleNamespace(
        setup=setup, labels=given.labels, clean_output=clean, output=adversarial, notes={}
    )
    step.whole, step.targets, step.mixed = ALONE.whole, given.labels, None
    close(loss := Method(setup.base, [RAT(given.alpha)]).loss(step), expected.loss)
    gradients_match(loss, given, expected)


@pytest.mark.parametrize("name", ["fat_early_stop_tau0", "fat_early_stop_tau2", "sat_attack"])
def test_attacks_that_stop_early(name, start_at):
    given, expected = case(name)
    base = SAT(given.gap) if name == "sat_attack" else FAT(given.tau, given.omega)
    step, _ = step_of(given, method := Method(base))
    start_at(given.start_noise)
    method.perturb(step := replace(step, progress=1))
    close(step.adversarial, expected.x_adv)


def test_las_attack(start_at):
    given, expected = case("las_attack")
    step, _ = step_of(given, Method(AT()))
    start_at(given.start_noise)
    sizes = (given.eps_255.double() / 255, given.step_size_255.double() / 255)
    eps_for_each(attack := AT().attack(step), *sizes, given.steps, most_steps=14)
    close(pgd(step.setup.network, step.clean, attack), expected.x_adv)


@cases("awp")
def test_awp(name):
    given, expected = case(name)
    base, awp = TRADES(given.beta) if "trades" in name else AT(), AWP(given.gamma)
    step, named = step_of(given, method := Method(base, [awp]))
    model = step.setup.network.model
    optimiser = torch.optim.SGD(model.parameters(), given.lr, 0.9, weight_decay=given.weight_decay)
    buffers = [buffer.clone() for buffer in model.buffers()]
    with awp.around_update(step):
        assert all(map(torch.equal, buffers, model.buffers()))
        for key, shift in vars(expected.perturbation).items():
            close(named[key] - getattr(given.model, key), shift)
        close(loss := method.loss(step), expected.loss_perturbed)
        loss.backward()
        optimiser.step()
    for key, value in vars(expected.parameters_after_step).items():
        close(named[key], value)


@pytest.mark.parametrize(
    ("model", "key", "side", "classes"),
    [
        ("wrn-34-10", "wrn_34_10", 32, 10),
        ("wrn-32-10", "wrn_32_10", 32, 10),
        ("wrn-28-10", "wrn_28_10", 32, 10),
        ("preactresnet18", "preact_resnet_18", 32, 10),
        ("vgg16", "vgg_16", 32, 10),
        ("preactresnet18-tiny", "preact_resnet_18_las_tiny_imagenet_200_classes", 64, 200),
    ],
)
def test_parameter_counts(model, key, side, classes):
    with torch.device("meta"):
        built = build_model(model, images := torch.zeros(2, 3, side, side), classes)
        assert built(images).shape == (2, classes)
    expected = ORACLES["parameter_counts"]["outputs"][key]["used"]
    assert sum(parameter.numel() for parameter in built.parameters()) == expected
