"""Whatever maps images to logits gets its true robust accuracy, or a warning."""

import random
from collections import namedtuple
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import tiny, weights, with_batchnorm
from test_evaluation import Masked, exact_reach, linear_problem
from torch import nn
from torch.nn.utils import prune

import robustnb as rn

pytestmark = pytest.mark.filterwarnings("ignore")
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


def test_a_quantised_model_gets_queries_and_a_warning():
    model, images, labels = linear_problem(2)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    found = rn.evaluate(quantised, images, labels, 0.25, "pgd20")
    assert found.accuracy["worst"] == 0 < found.accuracy["pgd20"]
    assert "zero gradients" in found.warnings[0]


def test_an_answer_that_depends_on_the_batch_is_warned_of():
    model, images, labels = linear_problem(3, 64)
    model.append(nn.BatchNorm1d(3, track_running_stats=False))
    assert "depends on batch_size" in str(rn.evaluate(model, images, labels, 0.01, "fgsm").warnings)


def test_any_numpy_view_is_its_values():
    model, images, labels = linear_problem(3)
    expected = rn.evaluate(model, images, labels, 0.02, "fgsm").survived["fgsm"]
    arrays = images.numpy().astype(">f4")[::-1], labels.numpy().astype(np.uint16)[::-1]
    assert torch.equal(rn.evaluate(model, *arrays, 0.02, "fgsm").survived["fgsm"].flip(0), expected)


def test_classes_in_another_order_are_warned_of(trained, digits):
    images, labels = digits.test
    assert "another order" in str(
        rn.evaluate(trained.model, images, 9 - labels, attacks="none").warnings
    )
    assert not rn.evaluate(trained.model, images, labels, attacks="none").warnings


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


def test_a_network_behind_a_function_keeps_its_statistics(digits):
    model = with_batchnorm()
    for function in (model.forward, lambda x: model(x)):
        found = rn.evaluate(function, *digits.test.take(slice(16)), attacks="fgsm")
        assert "train mode" in found.warnings[0] and model[1].num_batches_tracked == 0


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(rn.InputError, match="nothing can be trained"):
        tiny(model=with_batchnorm().requires_grad_(False))
