"""The shortcuts must change the cost of an attack, and nothing else."""

from copy import deepcopy
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import interrupted, same_weights, tiny, with_batchnorm
from torch import nn

import robustnb as rn
from robustnb.__main__ import main
from robustnb.attacks.pgd import Threat, pgd_examples
from robustnb.models.adapter import frozen
from robustnb.models.build import build_model
from robustnb.models.classifier import Classifier
from robustnb.models.int8 import has_int8
from robustnb.runs.build import on_this_machine
from robustnb.runs.presets import resolve


def unfoldable():
    """A convolution that is called twice, one with a hook, and a BatchNorm with no statistics."""
    twice, hooked = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    hooked.register_forward_hook(lambda _, __, output: output + 1)
    layers = [twice, nn.BatchNorm2d(3), twice, hooked, nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)]
    layers += [nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten(), nn.Linear(3072, 10)]
    return nn.Sequential(*layers)


class Listed(nn.Module):
    """Reaches one convolution, and another's BatchNorm, by way of a list that no copy would see."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            m for _ in "abc" for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        )
        self.hidden, self.head = [self.layers[0], self.layers[3]], nn.Linear(3072, 10)

    def forward(self, x):
        for layer in (self.hidden[0], *self.layers[1:3], self.hidden[1], *self.layers[4:]):
            x = layer(x)
        return self.head(x.flatten(1))


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("small", 4),
        ("wrn-10-1", 3),
        ("torchvision.models:resnet18", 20),
        ("test_speed:unfoldable", 0),
        ("test_speed:Listed", 1),
    ],
)
def test_folding_keeps_logits_and_gradients(name, pairs):
    torch.manual_seed(0)
    pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    model, images = build_model(name, pixels, 10).double(), (pixels / 255).double()
    network = Classifier(model, images)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        for tensor in norm.state_dict().values():  # as training would, after the folds were found
            tensor.copy_(0.5 + torch.rand(tensor.shape))

    def answer():
        logits, features = network(images.requires_grad_())
        return logits, features, torch.autograd.grad(logits.square().sum(), images)[0]

    with frozen(model):
        assert sum(map(bool, network._folds.values())) == pairs
        expected = answer()
        with network.folded():
            torch.testing.assert_close(answer(), expected)
            assert not any("forward" in vars(layer) for layer in model.modules())


def test_the_folded_bf16_attack_is_as_strong_as_fp32(trained, digits):
    model = deepcopy(trained.model).requires_grad_(False)
    pixels, labels = digits.test
    clean, threat = pixels / 255, Threat(0.1)

    def gain(network):
        moved = pgd_examples(network, clean, labels, threat, 7, None, stop_early=False)
        return F.cross_entropy(model(moved), labels) - F.cross_entropy(model(clean), labels)

    quick = Classifier(deepcopy(model), clean[:2], "bf16")
    with quick.folded():
        assert gain(quick) > 0.98 * gain(Classifier(model, clean[:2])) > 0


needs_int8 = pytest.mark.skipif(not has_int8(), reason="needs a processor with VNNI")


@needs_int8
@pytest.mark.parametrize("name", ["small", "wrn-10-2", "torchvision.models:resnet18"])
def test_int8_gives_each_image_its_own_gradient_however_small(name):
    torch.manual_seed(0)
    pixels, sizes = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8), torch.logspace(0, -9, 4)
    network = Classifier(build_model(name, pixels, 10).eval().requires_grad_(False), pixels / 255)

    def gradient():
        logits, features = network(images := (pixels / 255).requires_grad_())
        each = logits[:, 0] + features.mean(1)
        return torch.autograd.grad(each @ sizes, images)[0].flatten(1) / sizes[:, None]

    exact = gradient()
    with network.folded(int8=True):
        errors = (gradient() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.min() > 1e-3 and errors.max() < 0.5, "ReLUs flip, but rounding to zero gives 1"
    assert torch.equal(gradient(), exact)


def noted_loss(made, kind, loss, step):
    made[kind] = step.adversarial, step.output.logits
    return loss(step)


@needs_int8
@pytest.mark.parametrize("method", ["at", "at+sd"])
def test_the_int8_attack_is_as_strong_and_the_update_is_not_quantised(method, trained, digits):
    images, labels = digits.train_images[:256] / 255, digits.train_labels[:256]
    made = {}
    for kind in ("same", "int8"):
        model = deepcopy(trained.model)
        own = {"eps": 0.1, "steps": 7, "precision": "fp32", "attack_precision": kind}
        trainer = rn.Trainer(model, method, torch.optim.SGD(model.parameters(), 0), **own)
        trainer.method.base.loss = partial(noted_loss, made, kind, trainer.method.base.loss)
        trainer.step(images, labels)
    (exact, _), (rough, logits) = made["same"], made["int8"]
    clean, *attacked = (F.cross_entropy(trained.model(x), labels) for x in (images, exact, rough))
    assert attacked[1] - clean > 0.98 * (attacked[0] - clean) > 0 and not torch.equal(exact, rough)
    torch.testing.assert_close(logits, model.train()(rough))


def test_auto_quantises_only_long_attacks_on_resnets_without_bf16(monkeypatch, digits):
    monkeypatch.setattr("robustnb.runs.build.has_int8", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    usual = {"method": "at+sd", "model": "preactresnet18", "steps": 7, "device": "cpu"}
    assert on_this_machine(resolve(usual, digits)).attack_precision == "int8"
    for other in ({"steps": 2}, {"model": "small"}, {"precision": "fp32"}, {"method": "trades"}):
        assert on_this_machine(resolve(usual | other, digits)).attack_precision == "same"


def test_a_run_whose_attack_auto_quantised_is_found_on_a_machine_without_int8(monkeypatch, capsys):
    monkeypatch.setattr("robustnb.training.trainer.has_int8", lambda: False)  # a patch is code too
    with monkeypatch.context() as patch:
        patch.setattr("robustnb.runs.build._int8_pays", lambda *_: True)
        interrupted(1)
    capsys.readouterr()
    assert tiny().settings.attack_precision == "int8" and len([*Path("runs").glob("digits*")]) == 1
    assert "not quantised" in capsys.readouterr().out


def test_the_fast_preset_learns():
    run = rn.train(
        preset="fast",
        epochs=3,
        attacks="pgd10",
        device="cpu",
    )
    assert (run.settings.steps, run.settings.step_size) == (1, 0.125) and run.settings.muon_lr
    assert run.results["accuracy"]["best"]["pgd10"] > 0.7


@pytest.mark.parametrize("method", ["lbgat", "gairat+awp+sd"])
def test_muon_resumes_exactly(method):
    given = {"preset": "fast", "method": method, "epochs": 3, "train_size": 64}
    interrupted(1, **given, run_dir="broken")
    whole, plain = tiny(**given), tiny(**given, muon_lr=0)
    assert same_weights(whole.path, tiny(**given, run_dir="broken").path)
    assert not same_weights(whole.path, plain.path)


def test_compiling_covers_the_attack_and_happens_once(monkeypatch, digits):
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(1) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    model = with_batchnorm()
    trainer = rn.Trainer(
        model, "at+sd", torch.optim.SGD(model.parameters()), steps=3, compile=True, precision="fp32"
    )
    trainer.step(*digits.train.take(slice(32)))
    compiled, before = len(graphs), len(calls)
    for rows in torch.arange(32, 160).split(32):
        assert trainer.step(*digits.train.take(rows))["sd_span"] > 0
    assert len(graphs) == compiled <= 4 and len(calls) - before == 4 * (3 + 1)


def test_the_benchmark_command():
    line = "benchmark --model mlp --methods trades --rounds 3 --round-seconds 0 --data-sizes 100"
    assert main([*line.split(), "--report-dir", "report"]) == 0
    rates, page = pd.read_csv("report/rounds.csv"), Path("report/README.md").read_text()
    assert len(rates) == 3 and {"plain loop", "at", "trades"} <= set(rates)
    assert f"| trades | {rates.trades.median():,.0f}"[:-2] in page
    assert not Path("runs").exists()
