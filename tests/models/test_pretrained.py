"""Pretrained models see what their own processors give them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import evaluate_one, tiny
from PIL import Image

import robustnb as rn
from robustnb.data.preprocessing import Preprocessing, reading_in
from robustnb.models.load import normalised
from robustnb.models.pretrained import preprocessing


def from_the_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name.removeprefix("hf/"), "config.json")
    except Exception as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
    return name


@pytest.mark.slow
@pytest.mark.real_data
def test_timms_model_gets_what_its_own_preprocessing_gets():
    photos = Path(os.environ["ROBUSTNB_DATA"], "photos20")
    given = {"dataset": photos, "class_map": photos.with_suffix(".csv"), "split": "all"}
    found = evaluate_one(model=from_the_hub("timm/resnet18.a1_in1k"), attacks="none", **given)
    assert found.result.accuracy["clean"] == 0.71


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("timm/resnet18.a1_in1k", 512),
        ("hf/google/vit-base-patch16-224", 768),
    ],
)
def test_sd_finds_a_pretrained_models_features(name, features):
    model = rn.load_model(from_the_hub(name), classes=3)
    trainer = rn.Trainer(model, "at+sd", torch.optim.SGD(model.parameters()), steps=1)
    assert trainer.step(images := torch.rand(2, 3, 224, 224), [0, 2])["sd_span"] > 0
    assert trainer.setup.network(images).features.shape == (2, features)


@pytest.mark.slow
def test_a_transformer_of_timms_is_built_for_the_size_of_the_images():
    pytest.importorskip("timm")
    name = from_the_hub("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    assert rn.load_model(name)(torch.rand(2, 3, 224, 224)).shape == (2, 1000)
    images = torch.randint(256, (40, 3, 32, 48), dtype=torch.uint8)
    np.savez("own.npz", images=images, labels=np.arange(40) % 2)
    sizes = {"image_size": "32x48", "epochs": 1, "attacks": "none"}
    run = rn.train(preset="finetune", model=name, dataset="own.npz", **sizes)
    again = rn.load_model(name, run.path)
    assert torch.equal(again(images / 255), run.model(images / 255))


def saved(kind, processor, **options):
    """A tiny Hugging Face model in a folder, with a real processor."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1], num_labels=2)
    getattr(transformers, kind)(config).save_pretrained("net")
    theirs = getattr(transformers, f"{processor}ImageProcessor")(**options)
    theirs.save_pretrained("net")
    return f"hf/{Path('net').absolute()}", theirs


def two_photographs():
    dice, pictures = np.random.default_rng(0), []
    for number, size in enumerate([(343, 256), (251, 500)]):
        coarse = Image.fromarray(dice.integers(256, size=(32, 40, 3), dtype=np.uint8))
        pictures.append(coarse.resize(size))
        Path(f"photos/test/{number}").mkdir(parents=True)
        pictures[-1].save(f"photos/test/{number}/a.png")
    return pictures


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}),
        ("DeiT", {}),
        ("Levit", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_the_network_gets_what_its_processor_gives(processor, options):
    name, theirs = saved("ConvNextForImageClassification", processor, **options)
    expected = theirs(two_photographs(), return_tensors="pt").pixel_values
    found = evaluate_one(model=name, dataset="photos", attacks="none")
    given = found.model[0](found.samples.images[:] / 255)
    torch.testing.assert_close(given, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "convnext_tiny.fb_in22k_ft_in1k_384"])
def test_the_same_for_timms_transforms(name):
    timm = pytest.importorskip("timm")
    settings = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = torch.stack([*map(timm.data.create_transform(**settings), two_photographs())])
    ours = preprocessing(f"timm/{name}")
    normalise = normalised(torch.nn.Identity(), ours.pop("mean"), ours.pop("std"), 3)
    images = rn.load_dataset("photos", **ours).test_images
    torch.testing.assert_close(normalise(images / 255), expected, atol=1e-4, rtol=0)


def test_a_processor_that_swaps_the_channels_is_refused():
    name, _ = saved("ConvNextForImageClassification", "MobileViT")
    with pytest.raises(rn.InputError, match="swap the channels"):
        rn.load_model(name)


def test_a_backbone_gets_no_figure_but_is_fine_tuned_even_on_grey_images(digits):
    name, _ = saved("ConvNextModel", "ConvNext", size={"shortest_edge": 16})
    two_photographs()
    with pytest.raises(rn.InputError, match="no classifier"):
        evaluate_one(model=name, dataset="photos", attacks="none")
    run = rn.load_run(tiny(model=name, preset="finetune", epochs=1, eval_size=10, workers=0).path)
    assert run.model(run.data().test_images[:2] / 255).logits.shape == (2, 10)


@pytest.mark.parametrize("other", [{"image_size": 64}, {"crop": "none"}, {"crop_fraction": 0.5}])
def test_another_size_or_crop_ends_the_processor(other):
    pytest.importorskip("timm")
    picture, usual = two_photographs()[0], reading_in(preprocessing("timm/resnet18.a1_in1k"))
    asked = Preprocessing.read(usual | other)
    assert torch.equal(asked.tensor(picture), asked.changed(processor=None).tensor(picture))
    assert Preprocessing.read(usual).tensor(torch.rand(3, 30, 40)).dtype == torch.float32
