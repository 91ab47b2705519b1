"""TART's tangent spaces, their cache, and its rule under augmentation."""

import pytest
import torch
from helpers import Killed, same_weights, tiny
from torch import nn

import robustnb as rn
from robustnb.geometry import tangent
from robustnb.methods.interface import AT
from robustnb.methods.method import Method, example_step
from robustnb.methods.tart import TART
from robustnb.models.autoencoder import Autoencoder
from robustnb.samples import CropFlip


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_components_equal_eq_6_with_an_explicit_jacobian(dtype, tolerance):
    torch.manual_seed(0)
    autoencoder = Autoencoder((3, 6, 10), 7).to(dtype)
    images, delta = torch.rand(2, 5, 3, 6, 10, dtype=dtype)
    spaces = rn.TangentSpaces.fit(autoencoder.encoder, autoencoder.decoder, images)
    rows = torch.tensor([4, 0, 0, 2, 1])
    with torch.no_grad():
        found = spaces.component(rows, delta)
    for row, step, component in zip(rows, delta, found, strict=True):
        code = autoencoder.encoder(images[row][None])
        A = torch.autograd.functional.jacobian(autoencoder.decoder, code).reshape(180, 7).double()
        expected = (A @ (A.T @ A).inverse() @ A.T @ step.flatten().double()).norm()
        assert component.item() == pytest.approx(expected.item(), rel=tolerance)


def test_any_encoder_and_decoder(digits):
    """Codes that are maps, BatchNorm in train mode, uint8 images, and plain functions."""
    torch.manual_seed(0)
    images, delta = digits.train_images[:6], torch.randn(6, 1, 8, 8)
    decoder = nn.Sequential(nn.BatchNorm2d(1), nn.Upsample(scale_factor=4))
    blocks = 4 * nn.AvgPool2d(4)(delta).flatten(1).norm(dim=1)  # the span of four flat squares
    for decode in (decoder, lambda code: code.repeat_interleave(4, 2).repeat_interleave(4, 3)):
        spaces = rn.TangentSpaces.fit(nn.AvgPool2d(4), decode, images)
        torch.testing.assert_close(spaces.component(range(6), delta), blocks)
    assert decoder.training and decoder[0].weight.requires_grad


def test_an_interrupted_fit_resumes_and_a_finished_one_is_reused(monkeypatch, tmp_path):
    torch.manual_seed(0)
    encoder, decoder, points = nn.Linear(6, 2), nn.Linear(2, 6), torch.randn(1200, 6)
    whole, fitted, jacobian = (
        rn.TangentSpaces.fit(encoder, decoder, points),
        [],
        tangent.jacobian_basis,
    )

    def counted(decoder, codes):
        fitted.append(len(codes))
        if len(fitted) == 2:
            raise Killed
        return jacobian(decoder, codes)

    monkeypatch.setattr(tangent, "jacobian_basis", counted)
    with pytest.raises(Killed):
        rn.TangentSpaces.fit(encoder, decoder, points, tmp_path)
    for _ in range(2):
        resumed = rn.TangentSpaces.fit(encoder, decoder, points, tmp_path)
        assert fitted == [512, 512, 512, 176] and torch.equal(resumed.triangles, whole.triangles)
    with pytest.raises(rn.InputError, match="other images or networks"):
        rn.TangentSpaces.fit(encoder, nn.Linear(2, 6), points, tmp_path)


def test_a_store_that_cannot_fit_is_refused():
    points = torch.zeros(1, 600).expand(10**9, 600)
    with pytest.raises(rn.InputError, match=r"GB.*tart_dim"):
        rn.TangentSpaces.fit(nn.Linear(600, 500), nn.Linear(500, 600), points)


def test_the_choice_does_not_depend_on_flips_and_shifts():
    plain = example_step(Method(AT(), [tart := TART()]))
    delta = torch.zeros_like(plain.clean)
    delta[..., 1:3, 1:3] = 0.1 * torch.randn(16, 1, 2, 2, generator=plain.generator)
    moved = plain.fresh()
    moved.moves = CropFlip.draw(16, 1, True, plain.generator)
    moved.clean, moved.adversarial = map(moved.moves.apply, (plain.clean, plain.clean + delta))
    plain.adversarial = plain.clean + delta
    for step in (plain, moved):
        tart.select(step)
    assert torch.equal(*((s.adversarial != s.clean).flatten(1).any(1) for s in (plain, moved)))


def test_deciding_early_halves_the_later_attack_passes():
    step, sizes = example_step(method := Method(AT(), [TART(decide_after=1)])), []
    step.setup.network.model.register_forward_pre_hook(
        lambda _, inputs: sizes.append(len(inputs[0]))
    )
    method.perturb(step)
    assert sizes == [16, 8, 8, 8]


def test_deciding_early_is_not_swayed_by_the_random_start():
    step = example_step(Method(AT(), [tart := TART(decide_after=1)]))
    noise, way = torch.randn(2, *step.clean.shape, generator=step.generator)
    tart.adjust_attack(step, attack := rn.Attack(step.setup.threat, step.clean + noise, [], 4, 0.1))
    chosen = attack.narrow(1, attack.start + 0.1 * way)
    assert torch.equal(chosen, tart.spaces.component(step.indices, way).topk(8).indices)


def test_deciding_after_the_last_step_is_the_exact_rule():
    assert same_weights(
        tiny(method="at+tart").path, tiny(method="at+tart", tart_decide_after=2).path
    )


def test_other_seeds_reuse_the_autoencoder_and_its_store(monkeypatch):
    options = {
        "method": "at+tart",
        "tart_tangent": "autoencoder",
        "tart_fit_steps": 20,
        "epochs": 1,
    }
    tiny(**options)
    monkeypatch.setattr(tangent, "jacobian_basis", None)
    monkeypatch.setattr("robustnb.geometry.estimators.train_autoencoder", None)
    assert tiny(**options, seed=1).history.tart_component.gt(0).all()
