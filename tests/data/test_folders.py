"""A tree of folders loads as it was made or is refused, and what is suspect is said."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import evaluate_one, tiny
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomInvert

import robustnb as rn

SPLITS = [
    ["train", "Training", "trainset", "seg_train", "TrainData"],
    ["test", "Testing", "testset", "seg_test", "holdout"],
    ["val", "Validation", "valid_set", "dev"],
]
CLASSES = ["cat", "Dog", "10", "2", "sea lion", "train", "test tube", "na\u00efve", "a.b"]


def fill(folder, mark, count=5, suffix=".png"):
    """Pictures that all differ, and whose first pixel is `mark`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for n in range(count):
        pixels = np.full((4, 4), 200, np.uint8)
        pixels[0, :2] = mark, n
        Image.fromarray(pixels).save(Path(folder, f"{n}{suffix}"), "PNG")


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_tree_loads_as_it_was_made(seed):
    dice = random.Random(seed)
    classes = sorted(dice.sample(CLASSES, dice.randint(2, 4)))
    splits = [dice.choice(names) for names in SPLITS[: dice.choice([0, 2, 3])]]
    above, twice = dice.choice(["", "archive", "data/v1"]), dice.random() < 0.2
    below = dice.choice(["", "", "images"])
    for s, split in enumerate(splits or [""]):
        for c, name in enumerate(classes):
            fill(Path("root", above, split, split * twice, name, below), 10 * s + c)
            Path("root", above, split, ".DS_Store").touch()
    try:
        data = rn.load_dataset("root")
    except rn.InputError as error:
        unnamed = {"holdout", "dev"} & {*splits} and "Cannot tell which split" in str(error)
        assert unnamed or {"train", "test tube"} & {*classes}
        return
    assert data.classes == classes
    found = [samples for samples in (data.train, data.test, data.validation) if samples]
    for s, (images, labels) in enumerate(found):
        assert (images[:, 0, 0, 0] == labels + 10 * s * bool(splits)).all()
    assert sum(len(labels) for _, labels in found) == 5 * len(classes) * max(1, len(splits))


def two_classes(root="root", count=20):
    for mark, name in enumerate(("cat", "dog")):
        fill(Path(root, name), mark, count)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_names_that_are_not_utf_8():
    fill("d\udce9j\udce0/caf\udce9", 0), fill("d\udce9j\udce0/dog", 1)
    assert rn.load_dataset("d\udce9j\udce0").classes == ["caf\\xe9", "dog"]


def test_a_link_loop_adds_no_picture():
    two_classes()
    Path("root/cat/again").symlink_to(Path("root").absolute())
    assert len(rn.load_dataset("root").whole.labels) == 40


@pytest.mark.parametrize("stream", [False, True])
def test_pictures_in_both_splits_leave_the_training_set(stream):
    two_classes("root/train"), two_classes("root/test", 3), fill("root/test/dog", 9, 1)
    for file in list(Path("root/test/cat").iterdir()):
        file.rename(file.with_stem(f"copy of {file.stem}"))
    data = rn.load_dataset("root", stream=stream)
    assert (len(data.train_labels), len(data.test_labels)) == (35, 6)
    assert data.left_out == ("Left out 5 of 40 training images: the test set has a copy.",)


def test_a_pair_of_torch_data_sets_is_matched_by_class_name():
    for mark, name in enumerate(("ant", "bee", "cat")):
        fill(f"train/{name}", mark)
    fill("test/ant", 10), fill("test/cat", 12)
    data = rn.load_dataset((ImageFolder("train"), Subset(ImageFolder("test"), range(10))))
    assert data.classes == ["ant", "bee", "cat"]
    assert (data.test_images[:, 0, 0, 0] == 10 + data.test_labels).all()


def test_a_rare_random_transform_is_drawn_afresh():
    two_classes()
    augmented = ImageFolder("root", RandomInvert(0.1))
    for source in (augmented, (ImageFolder("root"), augmented)):
        with pytest.raises(rn.InputError, match=r"Give a \(train, test\) pair"):
            rn.load_dataset(source)
    data = rn.load_dataset((augmented, Subset(ImageFolder("root"), [0, 39])), workers=0)
    first, second = (next(data.train_images.batches([torch.arange(32)], n)) for n in range(2))
    assert not torch.equal(first, second)


def test_a_source_and_a_class_map_go_by_name(trained, digits):
    order, names = torch.arange(9, -1, -1), digits.classes
    flipped = digits.changed(lambda s: s._replace(labels=order[s.labels]), classes=names[::-1])
    sources = [
        tiny(dataset=data, model="mlp", train_size=None, eps=0.1) for data in (digits, flipped)
    ]
    given = {"run_dir": trained.path, "attacks": "none", "eps": 0.3, "eval_size": 50}
    same, other = (evaluate_one(**given, source=s.path).result.accuracy for s in sources)
    assert other["transfer"] == pytest.approx(same["transfer"], abs=0.1)
    Path("map.csv").write_text("output,class,count\n" + "".join(f"{n},{n},77\n" for n in names))
    assert evaluate_one(**given, class_map="map.csv").result.accuracy["clean"] > 0.9


def test_a_class_that_was_passed_over_is_named():
    two_classes(), fill("root/fox", 2, suffix=".dat")
    with pytest.warns(UserWarning, match="fox has a picture's extension"):
        rn.load_dataset("root")


@pytest.mark.parametrize("above", ["root", "root/train", "root/archive/train"])
def test_an_empty_class_folder_is_named(above):
    fill(f"{above}/cat", 0), fill(f"{above}/fox", 1)
    for name in ("dog", ".ipynb_checkpoints"):
        Path(above, name).mkdir()
        Path(above, name, ".DS_Store").touch()
    with pytest.warns(UserWarning, match=f"empty folders: [^,]*{above}/dog\\.$"):
        assert rn.load_dataset("root").classes == ["cat", "fox"]


def test_class_names_are_part_of_the_data_and_come_with_the_weights():
    two_classes()
    given = {"dataset": "root", "model": "mlp", "train_size": None, "val_size": 2}
    run = tiny(**given)
    Path("root/dog").rename("root/fox")
    assert tiny(**given).config["data"]["classes"] == ["cat", "fox"]
    with pytest.raises(rn.InputError, match="does not know the class 'fox'"):
        evaluate_one(model="mlp", weights=run.path, dataset="root", attacks="none")
