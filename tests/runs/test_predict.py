"""A run's answers for pictures are those that it was scored by, inside robustnb and outside."""

import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import tiny
from PIL import Image
from safetensors import safe_open

import robustnb as rn
from robustnb.__main__ import main

NAMES = ["naught", "one, uno", "=two"]


@pytest.fixture
def run(digits):
    """On tinted JPEGs of three digits, in many sizes."""
    dice = np.random.default_rng(0)
    for split, samples in (("train", digits.train), ("test", digits.test)):
        images, labels = samples.take((samples.labels < 3).nonzero()[:90, 0])
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            pixels = image[0, ..., None].numpy() * dice.uniform(0.4, 1, 3)
            picture = Image.fromarray(pixels.astype(np.uint8)).resize(dice.integers(20, 50, 2))
            Path(f"photos/{split}/{NAMES[label]}").mkdir(parents=True, exist_ok=True)
            picture.save(f"photos/{split}/{NAMES[label]}/{number}.jpg")
    given = {"dataset": "photos", "image_size": "10x12", "crop": "random", "crop_fraction": 0.9}
    given |= {"interpolation": "bicubic", "train_size": None, "val_size": 9, "workers": 0}
    return tiny(
        **given, model="mlp", method="clean", optimiser="adamw", lr=0.01, epochs=3, run_dir="run"
    )


def test_its_test_files_give_exactly_its_clean_accuracy(run, capfdbinary):
    answers = run.predict("photos/test")
    truth = answers.file.map(lambda file: Path(file).parent.name)
    assert 0.4 < (answers.label == truth).mean() == run.results["accuracy"]["best"]["clean"] < 1

    data = run.data()
    from_tensors = run.predict(data.test_images[:]).set_axis(data.rows_in("test").place)
    by_file = from_tensors.loc[[str(Path(file).resolve()) for file in answers.file]]
    assert by_file.probability.tolist() == pytest.approx(answers.probability.tolist(), abs=1e-5)

    capfdbinary.readouterr()
    assert main(["predict", "--run-dir=run", answers.file[5], "photos/test"]) == 0
    printed = pd.read_csv(io.BytesIO(capfdbinary.readouterr().out))
    assert printed.label.str.lstrip("'").tolist() == [answers.label[5], *answers.label]


def test_a_tensor_of_any_size_is_prepared_and_bad_input_is_named(run):
    file = next(Path("photos/test").rglob("*.jpg"))
    image = torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)
    found = [run.predict(given).probability[0] for given in (file, image, [image / 255])]
    assert found == pytest.approx([found[0]] * 3, abs=0.01)

    Path("empty").mkdir(), Path("broken.jpg").write_text("no picture")
    faults = {"empty": "no pictures", "absent.jpg": "no file", "broken.jpg": r"broken\.jpg"}
    for given, message in [*faults.items(), (torch.rand(5, 10, 12), "5 channels"), ([], "some")]:
        with pytest.raises(rn.InputError, match=message):
            run.predict(given)


def prepared(file, said):
    """What an export's `preprocessing` says to do, with Pillow alone."""
    picture = Image.open(file).convert({"1": "L", "3": "RGB"}[said["channels"]])
    size, fraction = (int(said["width"]), int(said["height"])), float(said["crop_fraction"])
    cover = [math.floor(side / fraction) for side in size]
    wanted, have = max(zip(cover, picture.size, strict=True), key=lambda pair: pair[0] / pair[1])
    scaled = [wanted * side // have for side in picture.size]
    picture = picture.resize(scaled, Image.Resampling[said["interpolation"].upper()])
    left, top = (round((whole - side) / 2) for whole, side in zip(scaled, size, strict=True))
    picture = picture.crop((left, top, left + size[0], top + size[1]))
    return np.asarray(picture, np.float32).transpose(2, 0, 1) / 255


def test_an_onnx_file_alone_gives_the_same_answers(run):
    session = pytest.importorskip("onnxruntime").InferenceSession(run.export("m.onnx"))
    said, answers = session.get_modelmeta().custom_metadata_map, run.predict("photos/test")
    assert said["crop"] == "center"
    (logits,) = session.run(None, {"images": np.stack([prepared(f, said) for f in answers.file])})
    assert [json.loads(said["classes"])[n] for n in logits.argmax(1)] == answers.label.tolist()
    probabilities = torch.tensor(logits).softmax(1).amax(1).tolist()
    assert probabilities == pytest.approx(answers.probability.tolist(), abs=1e-4)


def test_the_other_formats_say_the_same_and_what_they_leave_out():
    run = tiny(model="helpers:convolutional", mean=0.3, std=0.4)
    program = {"metadata.json": ""}
    torch.export.load(run.export("m.pt2"), extra_files=program)
    said = json.loads(program["metadata.json"])
    assert (said["height"], said["channels"], said["crop"]) == ("8", "1", "none")
    assert "mean" not in said and json.loads(said["classes"]) == run.data().classes

    with safe_open(run.export("m.safetensors"), "pt") as file:
        assert (said | {"mean": "0.3", "std": "0.4"}).items() <= file.metadata().items()
    with zipfile.ZipFile(run.export("m.pt", weights_only=True)) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("metadata.json")]
        assert json.loads(archive.read(name)) == said | {"mean": "0.3", "std": "0.4"}
