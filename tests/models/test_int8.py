"""An attack in eight bits must be as strong, and be chosen only where it pays."""

from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import interrupted, tiny
from torch import nn

import robustnb as rn
from robustnb.benchmark.timing import profile
from robustnb.evaluation.scout import scout_of
from robustnb.models.build import build_model
from robustnb.models.classifier import Classifier
from robustnb.models.folding import find_folds, folded_copy
from robustnb.models.fused import RoughBlock
from robustnb.models.int8 import RoughConvolution, has_int8
from robustnb.models.networks import Block
from robustnb.runs.build import with_precisions
from robustnb.runs.presets import resolve

needs_int8 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")


@needs_int8
def test_this_pytorch_has_the_operators():
    assert has_int8()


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
    assert errors.min() > 1e-3 and errors.max() < 0.7, "ReLUs flip, but rounding to zero gives 1"
    assert torch.equal(gradient(), exact)


def relative_errors(layer, rough, batch):
    """Of the output and of the input's gradient."""
    outputs = layer(batch.requires_grad_()), rough(batch)
    push = torch.randn_like(outputs[0])
    gradients = [torch.autograd.grad(output, batch, push)[0] for output in outputs]
    return [((ours - exact).norm() / exact.norm()).item() for exact, ours in (outputs, gradients)]


@needs_int8
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_of_any_shape_has_its_input_gradient(stride):
    torch.manual_seed(0)
    for kernel, padding, side in product([2, 3, (4, 5), 7], [0, 1, (3, 2)], [8, 9]):
        layer = nn.Conv2d(32, 32, kernel, stride, padding).requires_grad_(False)
        rough = RoughConvolution(layer, layer.weight, layer.bias)
        errors = relative_errors(layer, rough, torch.randn(2, 32, side, 10))
        assert max(errors) < 0.03, (kernel, padding, side)


def unsettled_block(*shape):
    torch.manual_seed(0)
    block = Block(*shape).eval().requires_grad_(False)
    for norm in (block.activate[0], block.branch[1]):
        norm.weight.normal_()
        for values in (norm.bias, norm.running_mean):
            values.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 2)
    block.branch[3].weight.mul_(10)  # so that the skip does not hide the branch's faults
    return block


@needs_int8
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 32, 1), (32, 64, 1), (64, 32, 2)])
def test_a_fused_block_is_the_block_on_its_first_call_and_on_later_ones(shape, dtype):
    block = unsettled_block(*shape)
    model = nn.Sequential(block, nn.Flatten())
    batch = torch.randn(4, shape[0], 9, 8)
    copy = folded_copy(model, find_folds(model, batch), dtype, int8=True)
    assert isinstance(copy[0].forward, RoughBlock)
    for _ in range(2):
        output, gradient = relative_errors(block, copy[0], batch.clone())
        assert output < 0.03 and gradient < 0.2


class Halved(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch) / 2


CHANGES = {
    "after a convolution": lambda model: model.insert(0, nn.Conv2d(32, 32, 3, padding=1)),
    "another container": lambda model: setattr(model[0], "branch", Halved(*model[0].branch)),
    "no activation": lambda model: setattr(model[0], "activate", nn.Identity()),
    "a wide skip": lambda model: setattr(model[0], "skip", nn.Conv2d(32, 64, 3, 2, 1)),
    "a grouped skip": lambda model: setattr(model[0], "skip", nn.Conv2d(32, 64, 1, 2, groups=2)),
    "a late stride": lambda model: [
        setattr(layer, "stride", (stride, stride))
        for layer, stride in zip(model[0].branch[::3], (1, 2), strict=True)
    ],
}


@needs_int8
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_is_not_as_we_build_it_still_computes_the_same(change):
    model = nn.Sequential(unsettled_block(32, 64, 2), nn.Flatten())
    CHANGES[change](model)
    model.eval().requires_grad_(False)
    batch = torch.randn(4, 32, 8, 8)
    copy = folded_copy(model, find_folds(model, batch), int8=True)
    output, gradient = relative_errors(model, copy, batch)
    assert output < 0.03 and gradient < 0.2


@needs_int8
def test_a_layer_that_is_watched_keeps_its_block_from_being_fused():
    block = unsettled_block(32, 32, 1)
    model = nn.Sequential(block, nn.Flatten())
    batch, calls = torch.randn(2, 32, 4, 4), []
    folds = find_folds(model, batch)
    spared = folded_copy(model, folds, int8=True, spare=block.branch[2])
    block.branch[2].register_forward_hook(lambda *_: calls.append(1))
    for copy in (spared, folded_copy(model, folds, int8=True)):
        copy(batch)
    assert len(calls) == 2


@needs_int8
def test_the_benchmarks_profile_counts_int8_convolutions():
    layer = nn.Conv2d(32, 32, 3).requires_grad_(False)
    job = partial(RoughConvolution(layer, layer.weight, layer.bias), torch.rand(2, 32, 8, 8))
    assert "qconv2d_pointwise" in profile(job, torch.device("cpu"))[0]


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


@needs_int8
@pytest.mark.parametrize(("levels", "in_int8"), [(63, True), (1, False)])
def test_a_scout_gives_up_int8_where_that_blurs_it(levels, in_int8, trained, digits, monkeypatch):
    monkeypatch.setattr("robustnb.evaluation.scout.int8_is_quicker", lambda *_: True)
    monkeypatch.setattr("robustnb.evaluation.scout.pick_precision", lambda *_: "fp32")
    monkeypatch.setattr("robustnb.models.int8.WEIGHT_LEVELS", levels)
    images, labels = digits.train_images[:8] / 255, digits.train_labels[:8]
    classifier = Classifier(deepcopy(trained.model).eval().requires_grad_(False))
    with scout_of(classifier, images, labels) as scout:
        rough, exact = scout(images).logits, classifier(images).logits
    assert scout is not classifier
    assert ((rough - exact).norm() > 1e-4 * exact.norm()) == in_int8


@needs_int8
@pytest.mark.parametrize(
    ("other", "has_amx", "expected"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"steps": 2}, False, False),
        ({"model": "small"}, False, False),
        ({"model": "preactresnet18-silu"}, False, False),
        ({"precision": "fp32"}, False, False),
        ({"method": "trades"}, False, False),
    ],
)
def test_auto_quantises_long_attacks_on_resnets(other, has_amx, expected, monkeypatch, digits):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    given = {"method": "at", "model": "preactresnet18", "steps": 7} | other
    config = resolve(given | {"device": "cpu"}, digits)
    model = build_model(given.pop("model"), digits.train_images, 10)
    config = with_precisions(config, model)

    trainer = rn.Trainer(model, optimiser=torch.optim.SGD(model.parameters(), 0), **given)
    trainer.set_up(digits.train.take(slice(8)), 8)
    assert (config.attack_precision == "int8") == trainer.setup.int8 == expected


def test_a_run_whose_attack_auto_quantised_is_found_on_a_machine_without_int8(monkeypatch, capsys):
    monkeypatch.setattr("robustnb.training.trainer.has_int8", lambda: False)  # a patch is code too
    with monkeypatch.context() as patch:
        patch.setattr("robustnb.runs.build.int8_pays", lambda *_: True)
        interrupted(1)
    capsys.readouterr()
    assert tiny().settings.attack_precision == "int8" and len([*Path("runs").glob("digits*")]) == 1
    assert "not quantised" in capsys.readouterr().out
