"""Everything, on a simulated second device. See second_device.py."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from every_method import every_method, trainer_of
from helpers import MODERN, TINY, Killed, evaluate_one, save_corruptions, weights, with_batchnorm
from second_device import DEVICE, WrongDevice, second_device
from torch import nn

import robustnb as rn
from robustnb.models.classifier import Classifier
from robustnb.plots.runs import plot_examples, plot_tangents
from robustnb.runs.analysis import analyse
from robustnb.theory.bound import feature_lipschitz

pytestmark = pytest.mark.filterwarnings("ignore:.*meta parameter")

RUN = TINY | {"model": "helpers:with_dropout", "train_size": 32, "augment": True, "device": "auto"}


def two_steps(method, digits, device, reads=None, **settings):
    """The weights afterwards. `reads` is left with those of the second step."""
    trainer = trainer_of(method, device=device, **settings)
    for rows in torch.arange(32).split(16):
        if reads:
            reads.clear()
        trainer.step(*digits.train.take(rows))
    return trainer.model.state_dict()


@every_method
def test_a_method_takes_the_same_steps_and_never_makes_the_host_wait(method, digits):
    own = {"las_every": 1} if "las" in method else {}
    with second_device() as reads:
        found = two_steps(method, digits, DEVICE, reads, **own)
        assert bool(reads) == method.startswith(("fs", "nuat")), reads
        found = {name: tensor.cpu() for name, tensor in found.items()}
    torch.testing.assert_close(
        found, dict(two_steps(method, digits, "cpu", **own)), atol=2e-3, rtol=0
    )


@dataclass
class Faulty(rn.AddOn):
    name = "faulty"
    fault: str = rn.option("", "What to get wrong.")

    def adjust_attack(self, step, attack):
        faults = {
            "tensor": lambda out: (out.logits * torch.ones(10)).mean(),
            "generator": lambda out: (
                torch.empty_like(out.logits).normal_(generator=torch.Generator()).mean()
            ),
            "item": lambda out: out.logits.mean() * out.logits.std().item(),
        }
        attack.objectives.append(faults[self.fault])


@pytest.mark.parametrize("fault", ["tensor", "generator", "item"])
def test_the_second_device_notices(fault, digits):
    given = ("at+test_second_device:Faulty", digits, DEVICE)
    with second_device() as reads:
        if fault == "item":
            two_steps(*given, reads, faulty_fault=fault)
            assert reads == ["_local_scalar_dense"] * 3
        else:
            with pytest.raises(WrongDevice, match=fault):
                two_steps(*given, faulty_fault=fault)


def stop(*_):
    raise Killed


@pytest.mark.parametrize(
    ("float64", "own"),
    [
        (
            True,
            {
                "method": "lbgat+sd+tart",
                "lbgat_teacher": "mlp",
                "muon_lr": 0.01,
                "norm": "l2",
                "accumulate": 2,
                "balance_classes": True,
                "eps_warmup": 0.5,
            },
        ),
        (
            False,
            {"method": "gairat+sd+gmd+tart", "tart_tangent": "autoencoder", "tart_fit_steps": 2},
        ),
    ],
)
def test_a_run_is_resumed_evaluated_analysed_and_exported(float64, own, digits):
    given = RUN | own | {"track_geometry": True, "attacks": "pgd2", "eval_size": 10, "val_size": 10}
    with second_device(float64):  # without it, as on Apple's MPS
        with pytest.raises(Killed):
            rn.train(**given, run_dir="broken", callbacks=[stop])
        whole, run = (rn.train(**given, run_dir=name) for name in ("whole", "broken"))
        subject = analyse(run, 10)
        assert subject.network.head.weight.is_meta and run.settings.device == "meta"
        lipschitz = feature_lipschitz(subject.network, (subject.test_images / 255).to(DEVICE))
        assert lipschitz > 0 < subject.components().min()
        assert np.isfinite([*subject.test.geometry().values()]).all()
        assert len(run.predict(digits.test_images[:3])) == 3
        assert plot_examples(run).axes and plot_tangents(run).axes
    torch.testing.assert_close(weights(run.path), weights(whole.path), rtol=0, atol=0)
    images = digits.test_images[:3] / 255
    torch.testing.assert_close(
        torch.export.load(run.export("m.pt2")).module()(images), run.model(images)
    )


def test_images_that_do_not_fit_stay_on_the_host(monkeypatch):
    with second_device():
        resident = rn.train(**RUN, run_dir="resident")
        monkeypatch.setattr("robustnb.runs.training.free_memory", lambda _: 0)
        streamed = rn.train(**RUN, run_dir="streamed")
    torch.testing.assert_close(weights(streamed.path), weights(resident.path), rtol=0, atol=0)
    assert streamed.history.val_robust.equals(resident.history.val_robust)


@pytest.mark.parametrize("own", MODERN)
def test_the_modern_recipes_parts_give_the_cpus_weights(own, digits):
    np.savez("more.npz", image=digits.train_images[:50], label=digits.train_labels[:50])
    given = RUN | {"model": "helpers:with_batchnorm", "train_size": 64} | own
    with second_device():
        found = rn.train(**given, run_dir="second")
    expected = rn.train(**given, run_dir="first")
    assert found.settings.device == "meta"
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=2e-3, rtol=0)


def test_evaluation_agrees_with_the_cpu(trained, digits, short_search):
    given = {"run_dir": trained.path, "source": trained.path, "eval_size": 6, "eps": 0.3}
    given |= {
        "attacks": "fgsm,pgd10",
        "subset": "proportional",
        "budgets": "0.1,0.4",
        "corruptions": "C",
    }
    save_corruptions("C", digits.test_labels, fog=digits.test_images.expand(5, -1, -1, -1, -1))
    with second_device():
        found = evaluate_one(**given, examples="second.npz").result
    expected = evaluate_one(**given, examples="first.npz").result  # so that nothing is reused
    assert found.accuracy == expected.accuracy and found.curve.equals(expected.curve)
    assert found.corruptions.equals(expected.corruptions)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_stage_of_autoattack(norm, digits):
    from robustnb.attacks.pgd import Threat
    from robustnb.evaluation.ensemble import parts_of, run_ensemble

    with second_device():
        model, images = (
            with_batchnorm().eval().to(DEVICE),
            (digits.test_images[:2] / 255).to(DEVICE),
        )
        labels, stages = model(images).argmax(1), parts_of("standard", 10)
        assert run_ensemble(
            Classifier(model, classes=10), images, labels, Threat(1e-4, norm), 0, stages, 3, 3
        ).is_meta


class Homemade(nn.Module):
    """Holds a plain tensor, and makes two in `forward`."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.linear, self.mean = nn.Linear(64, 10), torch.full((64,), 0.3, device=device)

    def forward(self, x):
        scale = torch.arange(1, 65, device=x.device) / 64 + torch.tensor([0.5] * 64).to(x.device)
        return self.linear((x.flatten(1).float() - self.mean) * scale)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_model_with_plain_tensors_trains_and_its_export_follows_the_device(wrapped, digits):
    images = digits.test_images[:3] / 255
    with second_device():
        model = Homemade(DEVICE).to(DEVICE)
        if wrapped:
            (model := nn.DataParallel(model)).device_ids = [0, 1]
            model.src_device_obj = torch.device("cuda:0")
        run = rn.train(**RUN | {"model": model, "attacks": "fgsm", "method": "at+sd"})
        assert rn.evaluate(model, images, [0, 1, 2], attacks="fgsm", device="cpu").accuracy
        expected = run.model(images)
    exported = torch.export.load(run.export("model.pt2")).module()
    with second_device():
        torch.testing.assert_close(exported.to(DEVICE)(images.to(DEVICE)).cpu(), expected)
