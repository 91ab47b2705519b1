"""The checks that every registered method must pass, through `Trainer`."""

from copy import deepcopy

import pytest
import torch
from every_method import ADD_ONS, BASES, MIXTURES, every_method, trainer_of
from helpers import convolutional, tiny

import robustnb as rn
from robustnb.data.batches import BatchLoader


def accuracy_after_training(method, digits, **settings):
    """Clean and robust accuracy at 0.15, after 88 steps."""
    trainer, source = trainer_of(method, total_steps=88, **settings), BatchLoader(digits.train, 64)
    for epoch in range(4):
        for batch in source.epoch(epoch):
            trainer.step(batch.images, batch.labels, batch.indices)
    found = rn.evaluate(trainer.model, *digits.test, 0.15, "pgd10,cw").accuracy
    return found["clean"], found["worst"]


ROBUST = 0.35  # `at` reaches 0.58, and `clean` 0.06
WEAKER = {"gairat": 0.15, "gairat+tart": 0.12}  # which the margin attack sees through
WEAKER["pgi+awp+sd+tart"] = 0.12  # one step on half a batch


def assert_robust(method, digits, **settings):
    clean, robust = accuracy_after_training(method, digits, **settings)
    assert clean > 0.85
    if method.startswith("clean"):
        assert robust < 0.12
    elif method != "fs+sd+tart":  # one unlabelled step on half a batch gives none in so few steps
        assert robust > WEAKER.get(method, ROBUST)


@every_method
@pytest.mark.filterwarnings("ignore:cw breaks")  # as it does on fs and gairat
def test_is_robust_unless_it_trains_on_clean_images(method, digits):
    assert_robust(method, digits)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "fp16"},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_faster_paths_are_as_robust(settings, digits):
    assert_robust("trades+awp+sd", digits, **settings)


@every_method
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_the_attack_reaches_the_edge_of_the_ball_and_stays_in_it(method, norm, eps, digits):
    trainer, reached = trainer_of(method, norm=norm, eps=eps), []

    def watched(step, perturb=trainer.method.perturb):
        perturb(step)
        order = 2 if norm == "l2" else torch.inf
        reached.append((step.adversarial - step.clean).flatten(1).norm(order, dim=1).max())
        assert step.adversarial.min() >= 0 and step.adversarial.max() <= 1

    trainer.method.perturb = watched
    for rows in torch.arange(64).split(32):
        trainer.step(*digits.train.take(rows))
    beyond = 15 / 8 if method.endswith("+las") else 3 if method == "nfgsm" else 1  # by design
    assert max(reached) <= eps * beyond + 1e-6
    assert max(reached) > 0.75 * eps or method.startswith("clean")


@every_method
def test_takes_short_batches_and_resumes_exactly(method, digits):
    batches = [digits.train.take(rows) for rows in torch.arange(68).split([32, 32, 3, 1])]
    whole = trainer_of(method, total_steps=4)
    whole.step(*batches[0])
    torch.save(
        [part.state_dict() for part in (whole.model, whole.optimisers[0], whole)], "saved.pt"
    )
    resumed = trainer_of(method, total_steps=4)
    for part, state in zip(
        (resumed.model, resumed.optimisers[0], resumed), torch.load("saved.pt"), strict=True
    ):
        part.load_state_dict(state)
    notes = [[trainer.step(*batch) for batch in batches[1:]] for trainer in (whole, resumed)]
    torch.testing.assert_close(*notes, rtol=0, atol=0)
    torch.testing.assert_close(whole.model.state_dict(), resumed.model.state_dict(), rtol=0, atol=0)


def test_no_two_methods_end_with_the_same_weights(digits):
    methods, ends, start = [*BASES, *ADD_ONS, *MIXTURES, "trades+awp"], {}, convolutional()
    for method in methods:
        trainer = trainer_of(method, deepcopy(start), total_steps=4)
        for rows in torch.arange(96).split(32):
            trainer.step(*digits.train.take(rows))
        assert ends.setdefault(tuple(trainer.model[0].weight.flatten().tolist()), method) == method


def test_the_order_of_add_ons_does_not_matter():
    assert tiny(method="at+tart+sd").path == tiny(method="sd + AT + tart").path
