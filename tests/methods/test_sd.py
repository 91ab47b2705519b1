"""Subspace Diverging against its equations, written as the paper writes them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import blank_data, same_weights, tiny

import robustnb as rn
from robustnb.methods.interface import AT
from robustnb.methods.method import Method, example_step
from robustnb.methods.sd import SD, TABLE_1
from robustnb.models.networks import mlp
from robustnb.runs.config import read_parameters
from robustnb.runs.presets import resolve

FORMS = ("identity", "mcr2", "gram", "rate")


def literal(features, labels, gamma, omega, form):
    Z = (features / features.norm(dim=1, keepdim=True)).T  # the paper's columns
    r, N = Z.shape
    eye = torch.eye(r, dtype=Z.dtype)
    blocks = [Z[:, labels == i] for i in labels.unique()]
    if form == "mcr2":  # Yu et al.'s coding rates, at a squared distortion of omega

        def rate(Z):
            return torch.logdet(eye + r / (Z.shape[1] * omega) * Z @ Z.T) / 2

        within = sum(block.shape[1] / N * rate(block) for block in blocks)
        return gamma * within - (1 - gamma) * rate(Z)
    shrink = sum(
        b.shape[1] / (2 * N) * torch.logdet(eye + omega / b.shape[1] * b @ b.T) for b in blocks
    )
    span = {
        "identity": lambda: torch.logdet(eye + Z @ Z.T),
        "gram": lambda: (torch.linalg.svdvals(Z) ** 2 + 1e-4).log().sum(),
        "rate": lambda: torch.logdet(eye + omega / N * Z @ Z.T) / 2,
    }[form]()
    return gamma * shrink - (1 - gamma) * span


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("count", "width"), [(12, 30), (30, 7), (9, 9)])
@pytest.mark.parametrize("gamma", [0.0, 0.7, 1.0])
def test_values_and_gradients(form, count, width, gamma):
    generator = torch.Generator().manual_seed(count)
    features = torch.randn(count, width, generator=generator, dtype=torch.float64).requires_grad_()
    labels = 3 * torch.randint(4, (count,), generator=generator)
    found, expected = (f(features, labels, gamma, 0.8, form) for f in (rn.sd_loss, literal))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, features) for v in (found, expected)))


def test_default_omega():
    features, labels = torch.rand(8, 5, dtype=torch.float64), torch.arange(8) % 2
    for form, omega in (("identity", 0.05), ("mcr2", 0.05), ("rate", 10)):
        expected = literal(features, labels, 0.5, omega, form)
        torch.testing.assert_close(rn.sd_loss(features, labels, form=form), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "features",
    [torch.zeros(6, 4), torch.ones(1, 4), torch.ones(128, 300), torch.eye(6, 4).bfloat16()],
    ids=["zeros", "one sample", "all equal", "bf16 with zero rows"],
)
def test_degenerate_batches_stay_finite(form, features):
    features = features.clone().requires_grad_()
    with torch.autocast("cpu"):
        loss = rn.sd_loss(features, torch.arange(len(features)) % 2, form=form)
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


def test_the_attack_and_the_update_follow_the_displayed_objective():
    step = example_step(method := Method(AT(), [SD(0.3, 0.7, 0.2, "identity", d=0.5, k=4.0)]))
    network, clean, labels = step.setup.network, step.clean, step.labels
    images = AT().start(example_step(Method(AT())))

    def terms(images):
        logits, features = network(images)
        return F.cross_entropy(logits, labels), literal(
            features.double(), labels, 0.3, 0.2, "identity"
        )

    for _ in range(4):
        loss, diverge = terms(images.requires_grad_())
        (gradient,) = torch.autograd.grad(loss + diverge / 0.5, images)
        images = (
            (images.detach() + 0.05 * gradient.sign()).clamp(clean - 0.1, clean + 0.1).clamp(0, 1)
        )
    method.perturb(step)
    torch.testing.assert_close(step.adversarial, images)
    loss, diverge = terms(images)
    torch.testing.assert_close(method.loss(step), (loss + 0.7 / 4 * diverge).float())


def test_calibration_follows_algorithm_1():
    class Doubled(AT):  # tells d, which is set by the attack's objective, from k
        def loss(self, step):
            return 2 * super().loss(step)

    step = example_step(Method(Doubled(), [sd := SD(form="identity", d="auto", k="auto")]))
    Method(Doubled()).perturb(step)
    diverge = (
        literal(step.output.features.double(), step.labels, 0.5, 0.05, "identity").abs().item()
    )
    loss = F.cross_entropy(step.output.logits, step.labels).item()
    assert sd.normalisers.tolist() == pytest.approx(
        [diverge / loss, diverge / (2 * loss)], rel=0.05
    )


def test_the_papers_start():
    step = example_step(Method(AT(), [sd := SD(start="paper")]))
    sd.adjust_attack(step, attack := AT().attack(step))
    noise = attack.start - step.clean
    assert noise.abs().max() <= 0.015 + 1e-7 and noise.std().item() == pytest.approx(0.005, rel=0.2)


@pytest.mark.parametrize("base", ["at", "trades"])
def test_with_zero_weights_a_run_is_its_base(base):
    plain = tiny(method=base, augment=True)
    off = tiny(method=f"{base}+sd", augment=True, sd_lambda=0, sd_attack=False)
    assert same_weights(plain.path, off.path) and off.history.sd_span.gt(0).all()
    for half_on in ({"sd_lambda": 0}, {"sd_attack": False}):
        assert not same_weights(plain.path, tiny(method=f"{base}+sd", augment=True, **half_on).path)


CLASSES = {"cifar100": 100, "tiny-imagenet": 200}
STRENGTH = ("sd_d", "sd_k", "sd_gamma", "sd_lambda", "sd_omega")


def sd_options(**given):
    return resolve(read_parameters(given), blank_data(given["dataset"])).options


@pytest.mark.parametrize(
    ("method", "dataset", "batch_size", "expected"),
    [
        ("at+sd", "cifar10", 120, (100, 100, 0.5, 0.5, 0.05)),
        ("mart+sd", "mnist", 240, (200, 200, 0.5, 0.5, 0.05)),
        ("at+sd", "svhn", 60, (50, 50, 0.5, 0.5, 0.05)),
        ("trades+awp+sd", "svhn", 80, (90, 50, 0.8, 0.1, 0.05)),
        ("trades+sd", "tiny-imagenet", 100, (150, 200, 0.5, 0.01, 0.01)),
        ("at+awp+sd", "cifar100", 120, (200, 200, 0.7, 0.02, 0.1)),
        ("fs+sd", "mnist", 120, (200, 100, 0.5, 0.5, 0.1)),
    ],
)
def test_every_preset_and_the_trainer_take_the_nearest_row(method, dataset, batch_size, expected):
    given = {"method": method, "dataset": dataset, "batch_size": batch_size}
    for preset in ("quick", "mini", "fast", "modern"):
        options = sd_options(**given, preset=preset)
        assert [options[name] for name in STRENGTH] == pytest.approx(expected)

    model = mlp((1, 4, 4), CLASSES.get(dataset, 10))
    trainer = rn.Trainer(model, method, torch.optim.SGD(model.parameters()), steps=1)
    notes = trainer.step(torch.rand(batch_size, 1, 4, 4), torch.arange(batch_size) % 10)
    sd = trainer.method.addons[-1]
    assert [notes["sd_d"], notes["sd_k"], sd.gamma, sd.lambda_, sd.omega] == pytest.approx(expected)


def penalty_share(base, dataset, **changes):
    """How far the penalty moves one update, as a fraction of that update."""
    options = sd_options(method=f"{base}+sd", dataset=dataset, preset="paper") | changes
    count, classes = TABLE_1[base, dataset].batch_size, CLASSES.get(dataset, 10)
    updates = []
    for weight in (options["sd_lambda"], 0):
        torch.manual_seed(0)
        model = mlp((1, 4, 4), classes, (64, 64)).double()
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        given = options | {"sd_lambda": weight, "steps": 1, "precision": "fp32"}
        trainer = rn.Trainer(model, f"{base}+sd", optimiser, **given)
        trainer.step(torch.rand(count, 1, 4, 4), torch.arange(count) % classes)
        updates.append(torch.nn.utils.parameters_to_vector(model.parameters()) - before)
    return (updates[0] - updates[1]).norm() / updates[1].norm()


@pytest.mark.parametrize(("base", "dataset"), TABLE_1)
def test_the_penalty_moves_the_weights_under_every_row(base, dataset):
    assert penalty_share(base, dataset) > 1e-4


def test_a_subclass_has_the_strength_of_sd_but_for_its_own_defaults():
    given = {"dataset": "svhn", "preset": "quick"}
    plain = sd_options(method="fs+sd", **given)
    expected = {name.replace("sd_", "wider_"): value for name, value in plain.items()}
    assert sd_options(method="fs+helpers:Wider", **given) == expected | {"wider_lambda": 2}


def test_the_svhn_row_would_do_nothing_under_identity():
    assert sd_options(method="fs+sd", dataset="svhn", preset="quick")["sd_form"] == "mcr2"
    assert penalty_share("fs", "svhn", sd_form="identity") < penalty_share("fs", "svhn") / 100
