"""Whatever maps images to logits trains, and gets its true robust accuracy."""

import random
from collections import namedtuple
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import expects_warnings, interrupted, same_weights, tiny, weights, with_batchnorm
from torch import nn
from torch.nn.utils import prune
from toy_models import Homely, Masked, exact_reach, linear_problem

import robustnb as rn
from robustnb.models.classifier import Classifier


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.one, self.two = nn.Linear(64, 20), nn.Linear(20, 10), nn.Linear(20, 10)

    def forward(self, x):
        return self.one(features := self.body(x.flatten(1)).relu()) + self.two(features)


@pytest.fixture
def colour(digits):
    train, test = (s.take(slice(200)) for s in (digits.train, digits.test))
    big = [images.repeat(1, 3, 4, 4) for images in (train.images, test.images)]
    return rn.Dataset("colour", big[0], train.labels, big[1], test.labels, digits.classes)


def test_a_module_is_copied_trained_and_resumed():
    model, parameters = Homely(), {"method": "trades+awp+sd+gmd+tart", "epochs": 3}
    before = model.head.weight.clone()
    run = tiny(model=model, **parameters, run_dir="whole")
    interrupted(1, model=model, **parameters, run_dir="broken")
    assert same_weights("whole", tiny(model=model, **parameters, run_dir="broken").path)
    assert torch.equal(model.head.weight, before) and not torch.equal(run.model.head.weight, before)
    assert torch.equal(rn.load_run("whole", Homely()).model.head.weight, run.model.head.weight)
    with pytest.raises(rn.InputError, match="load_run"):
        _ = rn.load_run("whole").model
    with pytest.raises(rn.InputError, match="starting weights"):
        tiny(model=Homely(), **parameters, run_dir="whole")


class Careless(nn.Sequential):
    def forward(self, images):
        return super().forward(images.sub_(0.3).div_(0.3).reshape(-1, 64, 1, 1).squeeze())


class Careful(nn.Sequential):
    def forward(self, images):
        return super().forward(((images - 0.3) / 0.3).flatten(1))


def test_a_model_may_change_its_input_and_squeeze(digits):
    layer, found = nn.Linear(64, 10), []
    for kind in (Careless, Careful):
        model = tiny(model=kind(layer), method="fat").model
        result = rn.evaluate(
            model.forward, *digits.test.take(slice(5)), 0.05, "pgd10", batch_size=2
        )
        found.append((model[0].weight, result.survived))
    torch.testing.assert_close(*found)


class Standardised(nn.Conv2d):
    def forward(self, images):
        mean = self.weight.view(len(self.weight), -1).mean(1)
        return self._conv_forward(images, self.weight - mean.view(-1, 1, 1, 1), self.bias)


def test_a_layer_may_view_its_own_weights():
    layers = nn.Conv2d(1, 4, 3), Standardised(4, 4, 3), nn.Flatten(), nn.Linear(64, 10)
    assert len(tiny(model=nn.Sequential(*layers)).history) == 2


def test_frozen_layers_stay_frozen():
    model = with_batchnorm()
    model[:2].requires_grad_(False).eval()
    trained = (run := tiny(model=model)).model
    assert (
        len({run.path, tiny(model=model.train()).path, tiny(model=model.requires_grad_()).path})
        == 3
    )
    model[:2].requires_grad_(False)
    torch.testing.assert_close(trained[:2].state_dict(), model[:2].state_dict(), rtol=0, atol=0)
    with pytest.raises(rn.InputError, match="nothing can be trained"):
        tiny(model=model.requires_grad_(False))


def test_an_ambiguous_last_layer_must_be_named():
    with pytest.raises(rn.InputError, match=r"Set feature_layer.*'one', 'two'"):
        tiny(model=TwoHeads(), method="at+sd")
    assert tiny(model=TwoHeads(), method="at+sd", feature_layer="one").history.sd_span.gt(0).all()
    assert len(tiny(model=TwoHeads(), method="at").history) == 2


def vision_transformer(num_classes):
    import timm

    small = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 48}
    return timm.create_model("vit_tiny_patch16_224", num_classes=num_classes, **small)


@pytest.mark.parametrize(
    ("name", "head"),
    [("torchvision.models:resnet18", "fc"), ("test_classifier:vision_transformer", "head")],
)
def test_library_models(name, head, colour):
    run = tiny(
        dataset=colour,
        model=name,
        method="at+sd",
        epochs=1,
        train_size=32,
        batch_size=16,
        val_size=10,
    )
    model, images = rn.load_run(run.path).model, colour.test_images[:3] / 255
    logits, features = Classifier(model, images)(images)
    torch.testing.assert_close(getattr(model, head)(features), logits)
    torch.testing.assert_close(
        torch.export.load(run.export("model.pt2")).module()(images), logits, atol=1e-4, rtol=1e-4
    )


Answer = namedtuple("Answer", "hidden logits")


def without_gradients(model):
    return torch.no_grad()(lambda x: model(x))


def in_bf16(model):
    return torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))


def one_logit(logits):
    return (logits[:, 1] - logits[:, 0])[:, None]


LAYERS = {  # which come first, and keep a module
    "scripted": torch.jit.script,
    "float64": lambda m: deepcopy(m).double(),
    "plain": lambda m: m,
}
CALLS = {
    "function": lambda m: lambda x: m(x),
    "in place": lambda m: Masked(m, lambda x: x.sub_(0.5).add_(0.5)),
    "squeeze": lambda m: Masked(m, after=torch.squeeze),
    "minus infinity": lambda m: Masked(
        m, after=lambda z: nn.functional.pad(z, (0, 1), value=-np.inf)
    ),
    "NumPy": lambda m: Masked(m, lambda x: torch.from_numpy(x.numpy())),
    "no gradients": without_gradients,
    "own precision": in_bf16,
}
ANSWERS = {
    "tuple": lambda z: (z, z.repeat(1, 5)),
    "features first": lambda z: (z.repeat(1, 5), z),
    "dictionary": lambda z: {"loss": None, "logits": z},
    "attribute": lambda z: Answer(None, z),
    "one logit": one_logit,
    "array": lambda z: z.detach().float().numpy(),
    "half": torch.Tensor.half,
    "map": lambda z: z[:, :, None, None],
}
HIDING = {"NumPy", "no gradients", "array"}


@pytest.mark.parametrize("seed", range(24))
@expects_warnings
@pytest.mark.usefixtures("short_search")
def test_a_wrapped_linear_model_gets_its_closed_form_accuracy(seed):
    dice, (model, images, labels) = random.Random(seed), linear_problem(2)
    eps = (reach := exact_reach(model, images, labels, "linf")).quantile(0.5).item()
    layers, answer = [*LAYERS][seed // 8], [*ANSWERS][seed % 8]
    calls = dice.sample([*CALLS], 2)
    model = LAYERS[layers](model)
    if layers == "float64":
        images = images.double()
    for call in calls:
        model = CALLS[call](model)
    found = rn.evaluate(Masked(model, after=ANSWERS[answer]), images, labels, eps, "pgd20")
    clear = (reach - eps).abs() > 0.005  # rounding moves the boundary a little
    assert torch.equal(found.survived["worst"][clear], reach[clear] > eps), (layers, calls, answer)
    assert bool(HIDING & {layers, answer, *calls}) == any("zero grad" in w for w in found.warnings)


@pytest.mark.parametrize("answer", ["features first", "dictionary"])
def test_training_takes_the_same_answers(answer):
    model = with_batchnorm()
    plain, wrapped = (
        tiny(model=m, method="at+sd") for m in (model, Masked(model, after=ANSWERS[answer]))
    )
    torch.testing.assert_close(
        weights(wrapped.path)["model.0.weight"], weights(plain.path)["0.weight"]
    )


def pruned():
    prune.l1_unstructured((model := with_batchnorm())[0], "weight", 0.5)
    return model


@pytest.mark.parametrize("make", [pruned, lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(10))])
def test_a_pruned_or_lazy_model_trains(make):
    assert tiny(model=make(), train_size=None).results["accuracy"]["best"]["clean"] > 0.5


@pytest.mark.parametrize(
    "change",
    [
        lambda m: torch.jit.freeze(torch.jit.script(m.eval())),
        torch.inference_mode()(deepcopy),
        lambda m: lambda x: (one_logit(m(x)), x.flatten(1)),
    ],
)
def test_other_forms_of_a_model_keep_their_gradients(change):
    model, images, labels = linear_problem(2)
    eps = (reach := exact_reach(model, images, labels, "linf")).quantile(0.5).item()
    found = rn.evaluate(change(model), images, labels, eps, "pgd20")
    assert torch.equal(found.survived["pgd20"], reach > eps) and not found.warnings


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(rn.InputError, match="nothing can be trained"):
        tiny(model=with_batchnorm().requires_grad_(False))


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


class Both(nn.Module):
    """Returns 20 logits, and 12 features."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 12), nn.Linear(12, 20)

    def forward(self, images):
        features = self.body(images.flatten(1)).relu()
        return self.head(features), features


def test_logits_that_are_wider_than_the_features_are_still_the_logits(digits):
    train, test = (s._replace(labels=2 * s.labels + 1) for s in (digits.train, digits.test))
    data = rn.Dataset("twenty", *train, *test, [*map(str, range(20))])
    run, images = (
        tiny(dataset=data, model=Both(), method="at+sd", train_size=None),
        test.images / 255,
    )
    logits, _ = run.model(images)
    assert (
        run.results["accuracy"]["best"]["clean"]
        == int((logits.argmax(1) == test.labels).sum()) / 359
        > 0.25
    )
    torch.testing.assert_close(torch.export.load(run.export("m.pt2")).module()(images), logits)


def test_fit_head_needs_a_linear_layer():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 10, 6))
    with pytest.raises(rn.InputError, match=r"nn\.Linear"):
        tiny(model=model, feature_layer="1", fit_head=True)


def test_a_padded_batch_has_the_same_logits_and_gradients():
    model, images, _ = linear_problem(3, count=21)
    plain, padded, sizes = Classifier(model), Classifier(model), []
    padded.pads = True
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    found = []
    for classifier in (plain, padded):
        logits = classifier(images.requires_grad_()).logits
        found.append([logits, torch.autograd.grad(logits.square().sum(), images)])
    torch.testing.assert_close(*found)
    assert sizes == [21, 32]
