"""The checks that every registered method must pass."""

import pytest
import torch
from helpers import TINY, interrupted, same_weights, tiny

import robustnb as rn
from robustnb.methods.catalogue import BUILT_IN
from robustnb.methods.method import Method

BASES = [part.name for part in BUILT_IN if issubclass(part, rn.Base)]
ADD_ONS = [f"at+{part.name}" for part in BUILT_IN if issubclass(part, rn.AddOn)]
MIXTURES = ["trades+awp+sd+tart", "mart+tart", "gairat+tart", "fs+sd+tart", "clean+sd"]
MIXTURES += ["trades+las", "at+awp+las+rat+scr", "trades+rat"]
every_method = pytest.mark.parametrize("method", BASES + ADD_ONS + MIXTURES)


@pytest.fixture
def own(method, request):
    """The method, with anything that it cannot run without."""
    start = {"weights": request.getfixturevalue("trained").path} if method == "lat" else {}
    return {"method": method, **start}


@every_method
def test_learns_the_digits(own):
    run = rn.train(**own, epochs=4, val_size=60, attacks="pgd10", device="cpu")
    accuracy = run.results["accuracy"]["best"]
    assert accuracy["clean"] > 0.85
    assert accuracy["pgd10"] > 0.5 or own["method"].startswith("clean")


@every_method
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_attack_stays_in_the_ball(own, norm, eps, monkeypatch):
    perturb, reached = Method.perturb, []

    def watched(self, step):
        perturb(self, step)
        order = 2 if norm == "l2" else torch.inf
        reached.append((step.adversarial - step.clean).flatten(1).norm(order, dim=1).max())
        assert step.adversarial.min() >= 0 and step.adversarial.max() <= 1

    monkeypatch.setattr(Method, "perturb", watched)
    tiny(**own, norm=norm, eps=eps, epochs=1, train_size=64, augment=True)
    limit = eps * (15 / 8 if own["method"].endswith("+las") else 1)  # LAS chooses each budget
    assert max(reached) <= limit + 1e-6
    assert max(reached) > eps / 2 or own["method"].startswith("clean")


@every_method
def test_resumes_exactly(own, monkeypatch):
    parameters = own | {"epochs": 3, "train_size": 64, "augment": True}
    whole = tiny(**parameters, run_dir="whole")
    for after in (1, 2):
        interrupted(monkeypatch, after, **parameters, run_dir="broken")
    resumed = tiny(**parameters, run_dir="broken")
    assert same_weights("whole", "broken") and same_weights("whole", "broken", "best")
    assert whole.history.drop(columns="train_seconds").equals(
        resumed.history.drop(columns="train_seconds")
    )


def test_no_two_methods_end_with_the_same_weights(trained):
    """Even a run of one epoch gets past every warm-up."""
    methods = BASES + ADD_ONS + MIXTURES + ["trades+awp"]
    runs = [tiny(method=method, epochs=1, weights=trained.path) for method in methods]
    assert len({(run.path / "last.safetensors").read_bytes() for run in runs}) == len(methods)


@pytest.mark.parametrize("method", [m for m in BASES + ADD_ONS if m not in ("fs", "lat")])
def test_a_step_never_reads_from_the_device(method):
    """Meta tensors have no values, so `.item()` or a data-dependent shape would raise."""
    from robustnb.training.plan import plan

    trainer = plan(**TINY, method=method).trainer
    trainer.prepare()
    step = on_meta_device(trainer)
    trainer.method.train_step(step, lambda loss: loss.backward())
    assert step.notes["loss"].is_meta


def on_meta_device(trainer):
    from robustnb.geometry.bases import Bases

    trainer.model.to("meta")
    for part in trainer.method.parts:
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor | torch.nn.Module):
                setattr(part, name, value.to("meta"))
            elif isinstance(value, Bases):
                setattr(part, name, Bases(value.orthonormal.to("meta")))
            elif hasattr(value, "model"):
                value.model.to("meta")
    clean, labels = (
        torch.empty(32, 1, 8, 8, device="meta"),
        torch.empty(32, dtype=torch.long, device="meta"),
    )
    return rn.Step(
        trainer.setup, clean, labels, clean, labels, torch.Generator(), number=1, progress=1
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns(precision):
    run = tiny(
        method="trades+awp+sd+tart", model="mlp", precision=precision, epochs=3, train_size=None
    )
    assert run.results["accuracy"]["best"]["clean"] > 0.8


def test_the_order_of_add_ons_does_not_matter():
    assert tiny(method="at+tart+sd").path == tiny(method="sd + AT + tart").path


@pytest.mark.gpu
@every_method
def test_learns_on_cuda(own):
    attacks = "pgd10,fast" if own["method"] == "at" else "pgd10"
    run = rn.train(**own, epochs=4, attacks=attacks, device="cuda")
    assert run.results["accuracy"]["best"]["clean"] > 0.85
