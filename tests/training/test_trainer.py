"""`Trainer` in a user's own loop."""

import pickle
import warnings
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from every_method import every_method, trainer_of
from helpers import convolutional, tiny, with_batchnorm
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from toy_models import Masked

import robustnb as rn
from robustnb.benchmark.timing import plain_pgd
from robustnb.runtime.randomness import make_generator

FP32 = {"eps": 0.1, "precision": "fp32"}
TEACHER = {"lbgat_teacher": "helpers:convolutional"}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return with_batchnorm()


@pytest.fixture
def batch(digits):
    return digits.train.take(slice(32))


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, 0.9)


def test_at_is_the_textbook_loop(model, digits):
    theirs, noise = deepcopy(model), make_generator(0, "method", 0)
    trainer, optimiser = rn.Trainer(model, "at", sgd(model), **FP32), sgd(theirs)
    for pixels, labels in DataLoader(TensorDataset(*digits.train.take(slice(70))), 32):
        clean = pixels / 255
        images = (clean + 0.1 * torch.empty_like(clean).uniform_(-1, 1, generator=noise)).clamp(
            0, 1
        )
        for _ in range(10):
            loss = F.cross_entropy(theirs.eval()(images.requires_grad_()), labels)
            moved = images.detach() + 0.025 * torch.autograd.grad(loss, images)[0].sign()
            images = moved.clamp(clean - 0.1, clean + 0.1).clamp(0, 1)
        optimiser.zero_grad()
        (loss := F.cross_entropy(theirs.train()(images), labels)).backward()
        optimiser.step()
        torch.testing.assert_close(trainer.step(pixels, labels)["loss"], loss)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())


KINDS = [k for k in vars(optim).values() if isinstance(k, type) and issubclass(k, optim.Optimizer)]


@pytest.mark.parametrize("kind", [k for k in KINDS if k not in (optim.Optimizer, optim.SparseAdam)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_any_optimiser_and_scheduler(kind, model, batch):
    weights = [w for w in model.parameters() if w.ndim == 2 or kind is not optim.Muon]
    optimiser = kind(weights, lr=0.01, **({"max_iter": 3} if kind is optim.LBFGS else {}))
    scheduler = optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    trainer, before = (
        rn.Trainer(model, "lbgat+awp", optimiser, steps=1, **FP32, **TEACHER),
        deepcopy(model),
    )
    teachers = []
    for rate in (0.01, 0.005):
        assert trainer.step(*batch)["loss"].isfinite()
        assert trainer.optimisers[1].param_groups[0]["lr"] == rate
        teachers.append(trainer.method.base.parameters()[0].detach().clone())
        scheduler.step()
    assert not torch.equal(*teachers) and not torch.allclose(model[4].weight, before[4].weight)
    assert len(optimiser.param_groups) == 1 and optimiser.param_groups[0]["params"] == weights


def test_it_leaves_no_trace_but_the_weights(model, batch, digits, capfd):
    def everything():
        layers = [(set(vars(m)), m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        weights = [(w.requires_grad, w.stride()) for w in model.parameters()]
        return layers, weights, torch.get_rng_state().tolist(), list(Path().iterdir())

    before, few = (model.eval(), everything())[1], digits.train.take(slice(64))
    tart = {"tart_tangent": "autoencoder", "tart_fit_steps": 5, "sample": few, "size": 64}
    trainer = rn.Trainer(model, "lbgat+awp+sd+tart", sgd(model), **FP32, **tart, **TEACHER)
    with torch.no_grad():
        notes = trainer.step(*batch, torch.arange(32))
    assert everything() == before and capfd.readouterr() == ("", "")
    assert model[1].running_mean.any() and not any(note.requires_grad for note in notes.values())
    assert b"robustnb" not in pickle.dumps(model)


def test_a_layer_that_the_user_put_in_eval_mode_stays_so(model, batch):
    model.eval()[-1].train()
    rn.Trainer(model, "trades", sgd(model), **FP32).step(*batch)
    assert not model[1].running_mean.any()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_callers_autocast_changes_nothing(precision, model, batch):
    def loss(gamma):
        own = deepcopy(model)
        trainer = rn.Trainer(own, "at+awp", sgd(own), steps=1, awp_gamma=gamma, precision=precision)
        return trainer.step(*batch)["loss"]

    with torch.autocast("cpu"):
        inside = loss(0.2)
    assert inside == loss(0.2) > loss(0) + 0.05


class Telling(nn.Sequential):
    def forward(self, images):
        self.hidden = self[2](self[1](self[0](images)))
        return self[6](self[5](self[4](self.hidden.flatten(1))))


@pytest.mark.parametrize("how", ["attribute", "hook"])
def test_an_add_on_can_read_the_users_own_layers_during_the_attack(how, model, batch):
    model, seen = Telling(*model) if how == "attribute" else nn.Sequential(model[:3], model[3:]), {}
    if how == "hook":
        model[0].register_forward_hook(lambda layer, _, output: seen.update({layer: output}))

    def read(_):
        hidden = model.hidden if how == "attribute" else seen[model[0]]
        hidden.register_hook(reached.append)
        return hidden.mean()

    @rn.register
    class Reader(rn.AddOn):
        name = "reader"

        def adjust_attack(self, step, attack):
            attack.objectives.append(read)

    reached = []
    rn.Trainer(model, "at+reader", sgd(model), steps=3, **FP32).step(*batch)
    assert len(reached) == 3


def test_a_hook_that_is_added_later_sees_the_real_layer(model, batch):
    trainer, seen = rn.Trainer(model, "at", sgd(model), steps=1, **FP32), []
    trainer.step(*batch)
    expected = deepcopy(model[0])
    model[0].register_forward_hook(
        lambda _, x, y: seen.append(torch.allclose(y, expected(*x), atol=1e-6))
    )
    trainer.step(*batch)
    assert seen == [True, True]


def test_a_model_that_was_compiled_and_run_before_still_gives_its_features(
    model, batch, monkeypatch
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    compiled, theirs = torch.compile(model), deepcopy(model)
    images = (batch.images / 255).clone(memory_format=torch.channels_last)  # as a step has them
    compiled(images), theirs(images)
    notes = [rn.Trainer(m, "clean+sd", sgd(m), **FP32).step(*batch) for m in (compiled, theirs)]
    torch.testing.assert_close(*notes)


def test_defaults(model, batch):
    def settings(method, **given):
        return rn.Trainer(model, method, sgd(model), **given).settings

    assert [settings(m).steps for m in ("at", "gairat", "fat", "fs+sd")] == [10, 10, 10, 1]
    assert (settings("at").eps, settings("at", norm="l2").eps) == (8 / 255, 128 / 255)
    assert rn.Trainer(model, "trades+awp", sgd(model)).method.addons[0].gamma == 0.005


@pytest.mark.parametrize(("total_steps", "moved"), [(None, True), (100, False)])
def test_total_steps_drives_warm_ups(total_steps, moved, model, batch):
    found = []
    for method in ("trades", "trades+awp"):
        own = deepcopy(model)
        rn.Trainer(own, method, sgd(own), total_steps=total_steps, **FP32).step(*batch)
        found.append(own[0].weight)
    assert torch.equal(*found) != moved


@pytest.mark.parametrize("part", ["Visits", "Ledger"])
def test_state_for_each_image_needs_size_and_indices(part, model, batch, digits):
    def make(**given):
        sample = digits.train.take(slice(100))
        return rn.Trainer(
            model, f"at+test_trainer:{part}", sgd(model), sample=sample, **FP32, **given
        )

    for given, indices in (({}, None), ({}, range(32)), ({"size": 100}, None)):
        with pytest.raises(rn.InputError, match=r"size=N.*step\(images, labels, indices\)"):
            make(**given).step(*batch, indices)
    with pytest.raises(rn.InputError, match="below 100"):
        make(size=100).step(*batch, range(70, 102))
    (trainer := make(size=100)).step(*batch, range(10, 42))
    assert trainer.method.addons[0].counts.nonzero()[:, 0].tolist() == list(range(10, 42))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epochs": 3}, "Unknown parameter 'epochs'"),
        ({"sd_lambda": 1}, "belongs to sd"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"method": "at+tart", "tart_dim": 40}, r"40 directions to 32 images.*sample="),
        ({"method": "at+tart", "tart_tangent": "autoencoder"}, "size=N"),
        ({"method": "at+tart", "tart_tangent": "autoencoder", "size": 500}, "all of them"),
        ({"optimiser": sgd(convolutional())}, "the model's own weights"),
    ],
)
def test_what_is_missing_is_said(given, message, model, batch):
    with pytest.raises(rn.InputError, match=message):
        rn.Trainer(model, **{"method": "at", "optimiser": sgd(model)} | given).step(*batch)


def test_every_batch_is_checked(model, batch):
    trainer, (images, labels) = rn.Trainer(model, "at", sgd(model), **FP32), batch
    trainer.step(images.numpy(), labels.int())
    for wrong, message in (
        ((images / 64 - 2, labels), "normalise inside the model"),
        ((images, labels + 1), "there is a label 10"),
        ((images, F.one_hot(labels, 12)), "needs 10 probabilities"),
        ((images, labels[1:]), "one label each"),
    ):
        with pytest.raises(rn.InputError, match=message):
            trainer.step(*wrong)


@pytest.mark.parametrize("change", [nn.Module.double, torch.jit.script])
def test_models_in_float64_or_scripted(change, model, batch):
    model = change(model)
    method = "lbgat+awp+tart" + "+sd" * (change is nn.Module.double)
    assert (
        rn.Trainer(model, method, sgd(model), steps=1, lbgat_teacher="mlp", precision="bf16")
        .step(*batch)["loss"]
        .isfinite()
    )


def test_vectors_and_double_precision():
    model, points = nn.Linear(3, 2).double(), 5 * torch.randn(20, 3)
    trainer = rn.Trainer(model, "at", sgd(model), eps=2, bounded=False)
    assert trainer.step(points, torch.arange(20) % 2)["loss"] > 0


@dataclass
class Visits(rn.AddOn):
    name = "visits"

    def prepare(self, setup):
        self.counts = torch.zeros(setup.size)

    def before_step(self, step):
        self.counts[step.indices] += 1


@dataclass
class Ledger(Visits):
    """Written before `setup.size` existed."""

    def prepare(self, setup):
        self.counts = torch.zeros(len(setup.train.labels))


@pytest.mark.parametrize(
    ("method", "images"), [("at", 64), ("at", 62), ("mart", 64), ("nfgsm", 64)]
)
def test_four_micro_batches_give_one_large_batchs_update(method, images, digits):
    batch, found, largest = digits.train.take(slice(images)), [], []
    for accumulate in (1, 4):
        torch.manual_seed(0)
        model, sizes = convolutional().double(), []
        optimiser = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        trainer = rn.Trainer(model, method, optimiser, accumulate=accumulate, clip_norm=0.1, **FP32)
        model.register_forward_pre_hook(lambda _, x, sizes=sizes: sizes.append(len(x[0])))
        notes = [trainer.step(*batch) for _ in range(2)]
        found.append((model.state_dict(), notes))
        largest.append(max(sizes))
    torch.testing.assert_close(*found)
    assert largest == [images, 16]


@every_method
def test_every_method_takes_micro_batches(method, digits):
    trainer = trainer_of(method, accumulate=2)
    before = deepcopy(trainer.model.state_dict())
    assert trainer.step(*digits.train.take(slice(21)))["gradient_norm"] > 0
    assert trainer.steps_taken == 1 and not trainer.model[0].weight.equal(before["0.weight"])


def test_sd_takes_the_strength_of_a_micro_batch(digits):
    whole, parted = (
        trainer_of("at+sd", accumulate=n).step(*digits.train.take(slice(60))) for n in (1, 2)
    )
    in_a_run = tiny(method="at+sd", batch_size=60, accumulate=2, epochs=1).history.sd_k[0]
    assert (whole["sd_k"], parted["sd_k"], in_a_run) == (50, 25, 25)  # 100 for Table 1's 120 images


class Gated(torch.optim.SGD):
    """Ignores both calls until a whole batch is in, as accelerate's optimiser does."""

    is_due = False

    def step(self):
        return super().step() if self.is_due else None

    def zero_grad(self):
        return super().zero_grad() if self.is_due else None


def test_under_an_optimiser_that_accumulates_every_batch_counts(digits):
    model, (images, labels) = convolutional(), digits.train.take(slice(64))
    plain, optimiser = deepcopy(model), Gated(model.parameters(), 0.25)
    trainer = rn.Trainer(model, "clean", optimiser, **FP32)
    for _ in range(2):
        for number, batch in enumerate(zip(images.split(16), labels.split(16), strict=True)):
            optimiser.is_due = number == 3
            trainer.step(*batch)
        plain.zero_grad()
        F.cross_entropy(plain(images / 255), labels).backward()
        torch.optim.SGD(plain.parameters(), 1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Adapted(nn.Linear):
    """A low-rank adapter that `eval` merges into the weight, and `train` takes out again."""

    def __init__(self):
        super().__init__(64, 16)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 64) / 8), nn.Parameter(torch.zeros(16, 4))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


def test_a_lora_model_learns_as_it_does_in_a_plain_loop(digits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), Adapted(), nn.ReLU(), nn.Linear(16, 10)).double()
    plain = deepcopy(model)
    trainer = rn.Trainer(model, "at", torch.optim.SGD(model.parameters(), 0.3), steps=2, **FP32)
    optimiser = torch.optim.SGD(plain.parameters(), 0.3)
    for number, rows in enumerate(torch.arange(1280).split(64)):
        images, labels = digits.train.take(rows)
        trainer.step(images, labels)
        if not number:
            torch.manual_seed(trainer.generator.initial_seed())
        adversarial = plain_pgd(plain.eval(), trainer.setup)((images / 255).double(), labels)
        optimiser.zero_grad()
        F.cross_entropy(plain.train()(adversarial), labels).backward()
        optimiser.step()
    assert model[1].up.abs().mean() > 0.01
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    rn.evaluate(model.float(), images, labels, attacks="none")
    assert not model[1].merged


def test_rows_of_labels_must_be_probabilities_and_a_column_is_class_numbers(digits):
    images, labels = digits.train.take(slice(8))
    for rows in (torch.ones(8, 10), torch.zeros(8, 10), 3 * F.one_hot(labels, 10) - 0.2):
        with pytest.raises(rn.InputError, match="probabilities"):
            trainer_of("at").step(images, rows)
    flat, column = (trainer_of("at").step(images, given) for given in (labels, labels[:, None]))
    assert flat == column


def test_reentrant_checkpointing_is_refused_with_the_remedy(digits):
    model, batch = convolutional(), digits.train.take(slice(8))
    saving = Masked(model, after=lambda z: checkpoint(torch.tanh, z, use_reentrant=True))
    for use in (trainer_of("at", saving).step, partial(rn.evaluate, saving)):
        with pytest.raises(rn.InputError, match="use_reentrant=False"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs")
            use(*batch)


def test_in_fp16_a_confident_image_keeps_its_gradient():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model[1].weight.data = torch.tensor([[0.0, 0, 0, 0], [1, -1, 1, -1]])
    model[1].bias.data = torch.tensor([0, -30.0])  # the other class's probability is 1e-13
    images, seen = torch.full((8, 1, 2, 2), 0.5), []
    model.register_forward_pre_hook(lambda layer, x: seen.append(x[0]) if layer.training else None)
    expected = images + 0.1 * model[1].weight[1].detach().view(2, 2)
    rn.Trainer(model, "at", sgd(model), eps=0.1, precision="fp16").step(images, [0] * 8)
    torch.testing.assert_close(seen[-1], expected)


def test_an_attack_on_batch_statistics_leaves_the_running_ones_on_and_unmoved(digits):
    trainer, tracking = trainer_of("at", attack_batchnorm="batch"), []
    norm = trainer.model[1]
    norm.register_forward_pre_hook(lambda layer, _: tracking.append(layer.track_running_stats))
    trainer.step(*digits.train.take(slice(16)))
    assert all(tracking) and norm.num_batches_tracked == 1


def test_epsilon_rises_in_a_straight_line_over_its_warm_up(digits):
    trainer, sizes = trainer_of("at", eps=0.1, eps_scale=2, eps_warmup=0.5, total_steps=8), []
    images, labels = digits.train.take(slice(16))

    def note(layer, given):
        if layer.training:
            sizes.append((given[0] - images / 255).abs().max().item())

    trainer.model.register_forward_pre_hook(note)
    for _ in range(6):
        trainer.step(images, labels)
    assert sizes == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.2, 0.2], abs=1e-6)
