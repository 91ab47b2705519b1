"""A user's own network: training it, loading its weights, and taking it out again."""

import os
from pathlib import Path

import pytest
import torch
from helpers import evaluate_one, interrupted, python, same_weights, tiny, weights, with_batchnorm
from published import MEAN, STD
from torch import nn

import robustnb as rn
from robustnb.__main__ import main
from robustnb.models.classifier import Classifier


class Homely(nn.Module):
    """Declares its head first, uses `.view` and dropout, and has a layer that it never calls."""

    def __init__(self, num_classes=10):
        super().__init__()
        self.head, self.unused = nn.Linear(20, num_classes), nn.Linear(3, 3)
        self.conv, self.hidden, self.drop = nn.Conv2d(1, 4, 3), nn.Linear(144, 20), nn.Dropout(0.2)

    def forward(self, x):
        return self.head(self.drop(self.hidden(self.conv(x).relu().view(len(x), -1)).relu()))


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
    [("torchvision.models:resnet18", "fc"), ("test_own_model:vision_transformer", "head")],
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


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "state_dict", "model"])
def test_checkpoints_as_people_save_them(prefix, key, trained):
    state = {prefix + name: value for name, value in weights(trained.path, "best").items()}
    torch.save(state if key is None else {key: state, "epoch": 3}, "theirs.pth")
    found = evaluate_one(model="small", weights="theirs.pth", dataset="digits", attacks="none")
    assert found.result.accuracy["clean"] == trained.results["accuracy"]["best"]["clean"]


def test_weights_that_do_not_fit_or_need_unpickling_are_refused(trained):
    torch.save({k: v for k, v in weights(trained.path).items() if k != "1.0.weight"}, "short.pth")
    torch.save(Homely(), "whole.pth")
    for file, message in (("short.pth", "1 missing"), ("whole.pth", r"model\.state_dict\(\)")):
        with pytest.raises(rn.InputError, match=message):
            evaluate_one(model="small", weights=file, dataset="digits", attacks="none")


def test_fine_tuning_on_other_classes_keeps_all_but_the_last_layer():
    torch.save((theirs := Homely(num_classes=1000)).state_dict(), "theirs.pt")
    given = {"model": "test_own_model:Homely", "mean": "0.3", "std": "0.4", "lr": 1e-9}
    first = tiny(**given, weights="theirs.pt")
    second = tiny(**given, weights=first.path)  # a run's weights include its normalisation
    for run in (first, second):
        torch.testing.assert_close(rn.load_run(run.path).model[1].conv.weight, theirs.conv.weight)
        assert run.model[0].mean.item() == pytest.approx(0.3)


def test_an_export_runs_without_robustnb(trained, digits):
    assert main(["export", "--run-dir", str(trained.path), "--output", "model.pt2"]) == 0
    torch.save([images := digits.test_images / 255, trained.model(images).detach()], "expected.pt")
    done = python(
        "-c",
        "import sys, torch; sys.modules['robustnb'] = None\n"
        "model, (images, logits) = torch.export.load('model.pt2').module(), "
        "torch.load('expected.pt')\n"
        "for n in (1, 359): torch.testing.assert_close(model(images[:n]), logits[:n], atol=1e-4, "
        "rtol=1e-4)",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "clean"), [("resnet2b", 0.6925), ("resnet4b", 0.7720)])
def test_published_models_give_their_published_accuracy(name, clean):
    file = Path(os.environ["ROBUSTNB_DATA"], f"checkpoints/cifar10_{name}.pth")
    if not file.exists():
        pytest.skip(f"needs {file.name}")
    found = evaluate_one(
        model=f"published:{name}",
        weights=file,
        mean=MEAN,
        std=STD,
        dataset="cifar10",
        attacks="none",
    )
    assert found.result.accuracy == {"clean": clean}
