"""Subspace Diverging against its equations, written as the paper writes them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import same_weights, tiny

import robustnb as rn
from robustnb.methods.interface import AT
from robustnb.methods.method import Method, example_step
from robustnb.methods.sd import SD

FORMS = ("identity", "gram", "rate")


def literal(features, labels, gamma, omega, form):
    Z = (features / features.norm(dim=1, keepdim=True)).T  # the paper's columns
    r, N = Z.shape
    eye = torch.eye(r, dtype=Z.dtype)
    blocks = [Z[:, labels == i] for i in labels.unique()]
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
    for form, omega in (("identity", 0.05), ("rate", 10)):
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
    step = example_step(method := Method(AT(), [SD(0.3, 0.7, 0.2, d=0.5, k=4.0)]))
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

    step = example_step(Method(Doubled(), [sd := SD()]))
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
