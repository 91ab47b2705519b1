"""The parts of the modern recipe, each against its formula written out."""

import math
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from every_method import ADD_ONS, BASES, trainer_of
from helpers import TINY, interrupted, same_weights, tiny, weights, with_batchnorm

import robustnb as rn
from robustnb.data.batches import BatchLoader
from robustnb.runs.build import build_run
from robustnb.samples import Samples


def watched_steps(monkeypatch, look):
    """A list that gets `look(trainer, batch)` after each step."""
    seen, step = [], rn.Trainer.train_on

    def watched(trainer, batch):
        notes = step(trainer, batch)
        seen.append(look(trainer, batch))
        return notes

    monkeypatch.setattr(rn.Trainer, "train_on", watched)
    return seen


def test_the_ema_is_wangs(monkeypatch):
    live = watched_steps(monkeypatch, lambda trainer, _: deepcopy(trainer.model.state_dict()))
    run = tiny(model="helpers:with_batchnorm", ema=0.6, warmup=0.25, epochs=5, schedule="constant")
    average, found = 0, weights(run.path)
    for t, state in enumerate(live, 1):
        u = t - 0.25 * len(live)
        r = 0 if u < 0 else min(0.6, (1 + u) / (10 + u))
        average = r * average + (1 - r) * state["0.weight"]
    torch.testing.assert_close(found["0.weight"], average)
    assert not torch.allclose(average, live[-1]["0.weight"], atol=1e-5)
    assert torch.equal(found["1.running_mean"], live[-1]["1.running_mean"])
    assert torch.equal(run.checkpoint("last")[0].weight, found["0.weight"])


def one_step(method, images, labels, **settings):
    """The model before a step, the images that it trained on, and the step's notes."""
    trainer, made = trainer_of(method, **settings), []
    before, perturb = deepcopy(trainer.model), trainer.method.perturb
    trainer.method.perturb = lambda step: perturb(step) or made.append(step.adversarial)
    notes = trainer.step(images, labels)
    return before, made[0], notes


@pytest.mark.parametrize("mixed", [False, True])
def test_trades_smooths_only_its_clean_cross_entropy(mixed, digits):
    images, labels = digits.train_images[:32] / 255, digits.train_labels[:32]
    rows = F.one_hot(labels, 10).float()
    rows = 0.7 * rows + 0.3 * rows.roll(1, 0) if mixed else rows
    model, adversarial, notes = one_step(
        "trades", images, rows if mixed else labels, label_smoothing=0.1, trades_beta=5
    )
    p, q = model(images).softmax(1), model(adversarial).softmax(1)
    each = -((0.9 * rows + 0.1 / 10) * p.log()).sum(1) + 5 * (p * (p / q).log()).sum(1)
    torch.testing.assert_close(notes["loss"], each.mean())


def test_cutmixs_targets_are_the_areas_of_the_classes():
    labels = torch.arange(64) % 8
    flat = Samples((labels + 1).byte().view(-1, 1, 1, 1).repeat(1, 1, 32, 32), labels)
    source, kept = BatchLoader(flat, 16, mix_classes=8), []
    for batch in (batch for epoch in range(100) for batch in source.epoch(epoch)):
        classes = (255 * batch.images).round().long().flatten(1) - 1
        torch.testing.assert_close(batch.mixed, F.one_hot(classes, 8).float().mean(1))
        assert torch.equal(batch.mixed.amax(1), batch.mixed[range(16), batch.labels])
        kept.append(batch.mixed[range(16), labels[batch.indices]].min())
    # A box of side s covers s - s^2 / 4 of an axis on average, and s has the density 2s.
    assert 1 - np.mean(kept) == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.03)


OWN_TARGETS = ("fs", "bilateral", "pgi", "at+las")


@pytest.mark.parametrize("method", BASES + ADD_ONS)
def test_soft_targets_reach_every_loss_or_are_refused(method, digits):
    images, labels = digits.train.take(slice(32))
    rows = F.one_hot(labels, 10).float()
    if method in OWN_TARGETS:
        with pytest.raises(rn.InputError, match="its own soft targets"):
            one_step(method, images, labels, label_smoothing=0.5)
        return
    hard, as_rows, mixed, smoothed = (
        one_step(method, images, given, **more)[2]["loss"]
        for given, more in (
            (labels, {}),
            (rows, {}),
            (0.6 * rows + 0.4 * rows.roll(1, 0), {}),
            (labels, {"label_smoothing": 0.5}),
        )
    )
    assert mixed != as_rows and smoothed != hard
    if method not in ("trades", "lbgat", "at+rat"):  # whose attack on a mixed image is another one
        torch.testing.assert_close(as_rows, hard, atol=1e-3, rtol=0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_extra_data_takes_its_fraction_of_each_batch(save, monkeypatch):
    labels = np.arange(50) % 10
    save(
        "more.npz",
        image=np.tile(np.uint8(100 + labels)[:, None, None, None], (8, 8, 1)),
        label=labels,
    )
    seen = watched_steps(monkeypatch, lambda _, batch: batch)
    tiny(model="mlp", extra_data="more.npz")
    assert len(seen) == 2 * 128 // 32
    for batch in seen:
        extra = batch.images.flatten(1).std(1) == 0
        assert extra.sum() == math.floor(0.7 * 32)
        assert torch.equal(
            (255 * batch.images[extra, 0, 0, 0]).round() - 100, batch.labels[extra].float()
        )
    held = build_run(TINY | {"extra_data": "more.npz"}).training.loader.extra.images
    assert isinstance(held, np.memmap) == (save is np.savez)


def test_adamw_follows_a_warm_up_and_a_cosine_and_spares_the_norms(monkeypatch):
    rates = watched_steps(
        monkeypatch, lambda trainer, _: trainer.optimisers[0].param_groups[0]["lr"]
    )
    given = {"optimiser": "adamw", "schedule": "cosine", "warmup": 0.25, "decay_norms": False}
    tiny(**given)
    done = (np.arange(8) + 0.5) / 8
    factor = np.where(done < 0.25, done / 0.25, (1 + np.cos(np.pi * (done - 0.25) / 0.75)) / 2)
    assert rates == pytest.approx(1e-3 * factor)
    optimiser = build_run(TINY | given).training.optimiser
    decays = {(w.ndim > 1, g["weight_decay"]) for g in optimiser.param_groups for w in g["params"]}
    assert type(optimiser) is torch.optim.AdamW and decays == {(True, 0.05), (False, 0)}


def test_clip_norm_is_the_length_of_a_plain_step(digits):
    before = torch.nn.utils.parameters_to_vector((model := with_batchnorm()).parameters())
    trainer = rn.Trainer(model, "at", torch.optim.SGD(model.parameters(), 1), clip_norm=0.01)
    assert trainer.step(*digits.train.take(slice(32)))["gradient_norm"] > 0.1
    after = torch.nn.utils.parameters_to_vector(model.parameters())
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("statistics", ["eval", "batch"])
@pytest.mark.parametrize("clip_start", [True, False])
def test_the_attacks_switches(statistics, clip_start, digits):
    images, labels = digits.train_images[:32] / 255, digits.train_labels[:32]
    model, seen = with_batchnorm(), []
    trainer = trainer_of("at", model, attack_batchnorm=statistics, clip_start=clip_start, steps=2)
    trainer.step(images, labels)
    model.register_forward_pre_hook(
        lambda _, x: seen.append((x[0].detach().clone(), deepcopy(model[1])))
    )
    before = deepcopy(model[:]).train(statistics == "batch")
    trainer.step(images, labels)
    (start, _), (second, _), (_, norm) = seen
    assert (start.min() >= 0) == clip_start and norm.num_batches_tracked == 1
    slope = torch.autograd.grad(F.cross_entropy(before(start.requires_grad_()), labels), start)[0]
    expected = (start + 0.1125 * slope.sign()).clamp(images - 0.15, images + 0.15).clamp(0, 1)
    assert ((second - expected).abs() > 1e-6).float().mean() < 0.002


def test_the_modern_preset_resumes_exactly(digits):
    np.savez("more.npz", image=digits.train_images[500:600], label=digits.train_labels[500:600])
    given = {"preset": "modern", "method": "trades+sd", "model": "helpers:with_batchnorm"}
    given |= {"extra_data": "more.npz", "cutmix": True, "steps": 2, "epochs": 3}
    interrupted(1, **given, run_dir="broken")
    whole, broken = (tiny(**given, run_dir=name) for name in ("whole", "broken"))
    assert whole.settings.ema == 0.995 and same_weights(whole.path, broken.path)
    assert all(a != b for a, b in pairwise(whole.history.loss))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "fs", "cutmix": True}, "its own soft targets"),
        ({"method": "at+tart", "tart_tangent": "autoencoder", "cutmix": True}, "pca"),
        ({"optimiser": "adamw", "muon_lr": 0.01}, "goes with optimiser=sgd"),
        ({"extra_fraction": 0.5}, "comes from extra_data"),
        ({"preset": "finetune"}, "needs a trained model"),
    ],
)
def test_a_combination_with_no_meaning_is_refused(given, message):
    with pytest.raises(rn.InputError, match=message):
        tiny(**given)
