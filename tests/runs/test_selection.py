"""No figure is on an image that the model, or one that it came from, was trained on.

Each picture here has its number in its pixels. We watch which numbers reach `Trainer.train_on`,
validation and evaluation, so nothing relies on the library's own hashes or bookkeeping.
"""

import io
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import evaluate_one, interrupted, same_weights, tiny
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robustnb as rn
from robustnb.evaluation.cache import ResultCache
from robustnb.runs import validation
from robustnb.samples import as_floats

pytestmark = pytest.mark.filterwarnings("ignore::robustnb.RobustnessWarning")

RUN = {"model": "mlp", "method": "clean", "train_size": None, "val_size": 6, "batch_size": 2}
RUN |= {"epochs": 1, "augment": False, "lr": 1e-3}
FORMS = ["folder", "streamed", "csv", "npz", "floats", "parquet", "torch", "tensors"]


def pictures(numbers):
    """Each is one shade, so that it is known at any size."""
    return np.uint8(numbers)[:, None, None].repeat(6, 1).repeat(6, 2)


def numbers_of(images):
    return set((255 * as_floats(images[:]).flatten(1).mean(1)).round().int().tolist())


def group_of(number):
    return number // 3


@pytest.fixture
def watched(monkeypatch):
    seen = SimpleNamespace(trained=set(), validated=set(), tested=set())
    train_on, evaluated, attack = rn.Trainer.train_on, validation._evaluated, ResultCache.attack

    def training(trainer, batch):
        seen.trained |= numbers_of(batch.images)
        return train_on(trainer, batch)

    def validating(training, samples, attacks):
        seen.validated |= numbers_of(samples.images) if "cw10" in attacks else set()
        with monkeypatch.context() as patch:
            patch.setattr(ResultCache, "attack", attack)
            return evaluated(training, samples, attacks)

    def testing(cache, runner, name, samples, *more):
        seen.tested |= numbers_of(samples.images)
        return attack(cache, runner, name, samples, *more)

    monkeypatch.setattr(rn.Trainer, "train_on", training)
    monkeypatch.setattr(validation, "_evaluated", validating)
    monkeypatch.setattr(ResultCache, "attack", testing)
    return seen


class Flipped(torch.utils.data.Dataset):
    """As torchvision's data sets are: the transform changes an image, but not its mean."""

    def __init__(self, numbers, transform=None):
        self.images, self.labels, self.transform = pictures(numbers), numbers, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, n):
        image = torch.from_numpy(self.images[n] / np.float32(255))[None]
        return self.transform(image) if self.transform else image, self.labels[n] % 2


def jitter(image):
    return image + 1e-3 * torch.rand_like(image)


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write(form, name, splits):
    """The parameters that read `splits`, which are lists of numbers, in this form."""
    rows = [(split, n) for split, numbers in splits.items() for n in numbers]
    if form in ("folder", "streamed", "csv"):
        lines = ["file,label,patient,usage" if len(splits) > 1 else "file,label,patient"]
        for row, (split, n) in enumerate(rows):
            file = Path(name, split * (len(splits) > 1), str(n % 2), f"{row}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(encoded(pictures([n])[0]))
            lines.append(f"{file},{n % 2},P{group_of(n)}" + f",{split}" * (len(splits) > 1))
        if form != "csv":
            return {"dataset": name, "stream": form == "streamed", "workers": 0}
        Path(f"{name}.csv").write_text("\n".join(lines))
        return {"dataset": f"{name}.csv", "group_column": "patient"}
    if form in ("npz", "floats"):
        arrays = {f"y_{split}": np.array(numbers) % 2 for split, numbers in splits.items()}
        for split, numbers in splits.items():
            images = pictures(numbers)
            arrays[f"x_{split}"] = images if form == "npz" else (images + 0.1) / 255
        np.savez(f"{name}.npz", **arrays)
        return {"dataset": f"{name}.npz"}
    if form == "parquet":
        splits, numbers = zip(*rows, strict=True)
        columns = {"image": [*map(encoded, pictures(numbers))], "label": np.array(numbers) % 2}
        columns |= {"split": splits, "patient": group_of(np.array(numbers))}
        pq.write_table(pa.table(columns), f"{name}.parquet")
        return {"dataset": f"{name}.parquet", "group_column": "patient"}
    if form == "torch" and len(splits) == 1:
        return {"dataset": Flipped(splits["train"])}
    train, test = splits["train"], splits.get("test", splits["train"][::4])
    if form == "torch":
        return {"dataset": (Flipped(train, jitter), Flipped(test)), "workers": 0}
    both = [(torch.tensor(pictures(s))[:, None], torch.tensor(s) % 2) for s in (train, test)]
    return {"dataset": rn.Dataset(name, *both[0], *both[1], ["0", "1"])}


def drawn(dice, most):
    """Splits with copies within and across them."""
    numbers = [*range(most), *dice.choices(range(most), k=most // 3)]
    dice.shuffle(numbers)
    names = dice.choice([[], ["test"], ["test", "val"]])
    splits = {name: [numbers.pop() for _ in range(most // 5)] for name in names}
    return {"train": numbers} | splits


def handed_on(run, how):
    if how == "folder":
        return {"weights": run.path}
    if how == "object":
        return {"model": nn.Sequential(run.model)}
    if how == "copied":
        Path(file := f"{run.name}.safetensors").write_bytes(
            (run.path / "last.safetensors").read_bytes()
        )
        return {"weights": file}
    return {"weights": run.export(f"{run.name}.{how}", weights_only=True)}


@pytest.mark.parametrize("seed", range(16))
def test_no_scored_image_was_ever_trained_on(seed, watched):
    dice, start = random.Random(seed), {}
    forms = [FORMS[seed % len(FORMS)], *dice.choices(FORMS, k=2)]
    for generation, form in enumerate(forms):
        given = write(form, f"set{generation}", drawn(dice, 60 + 80 * generation))
        if dice.random() < 0.4:
            extra = write(dice.choice(["npz", "folder"]), f"more{generation}", {"train": range(40)})
            given["extra_data"] = extra["dataset"]
        watched.tested, watched.validated = set(), set()
        run = tiny(**RUN | given | start, split_seed=dice.randrange(9))

        assert watched.tested and watched.validated
        assert not watched.trained & (watched.tested | watched.validated)
        assert not watched.tested & watched.validated
        if "group_column" in given:
            assert not {*map(group_of, watched.trained)} & {*map(group_of, watched.tested)}
        ways = ["folder", "copied", "safetensors", "pt", "object"]
        start = handed_on(run, "object" if "model" in start else dice.choice(ways))

    if "model" not in start:
        watched.tested = set()
        given = write(dice.choice(["folder", "npz"]), "all", {"train": range(250)})
        evaluate_one(model="mlp", **start, **given, split="all", attacks="none")
        assert watched.tested >= set(range(220, 250)) and not watched.tested & watched.trained


def test_a_resized_image_is_known_again_and_the_results_say_what_was_left_out(watched):
    parent = tiny(**RUN | write("folder", "old", {"train": range(60)}), image_size=4)
    given = write("npz", "new", {"train": range(100, 140), "test": range(30, 70)})
    run = tiny(**RUN | given, weights=parent.path, image_size=4, crop="center", crop_fraction=0.7)
    count = len(numbers_of(parent.trained_on().images) & set(range(30, 70)))
    said = f"Left out {count} of 40 test images: the model was trained on them."
    assert count > 10 and run.results["left_out"] == [said] and said in run.results["warnings"]
    assert not numbers_of(rn.load_run(run.path).data().test_images) & watched.trained

    found = evaluate_one(run_dir=run.path, dataset="old", attacks="none", split="all")
    assert numbers_of(found.samples.images) == set(range(60)) - numbers_of(
        parent.trained_on().images
    )
    assert any(text.startswith("Left out") for text in found.result.warnings)


def test_a_picture_has_one_hash_in_a_folder_and_in_torchvisions_data_set():
    (turned := Image.Exif())[0x0112] = 6
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(10, 6, 6, 4))):
        Path("photos", str(n % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).save(f"photos/{n % 2}/{n}.png", exif=turned)
    ours, theirs = rn.load_dataset("photos"), rn.load_dataset(ImageFolder("photos", ToTensor()))
    assert set(ours.index.hash) == set(theirs.index.hash)


def test_a_run_resumes_on_the_same_images_when_its_parent_is_gone():
    parent = tiny(**RUN | write("npz", "set", {"train": range(40)}), run_dir="parent")
    given = RUN | write("npz", "set", {"train": range(90)}) | {"weights": "parent", "epochs": 2}
    whole = tiny(**given, run_dir="whole")
    interrupted(1, **given, run_dir="broken")
    parent.path.rename("elsewhere")
    resumed = rn.load_run("broken").resume()
    assert same_weights(whole.path, resumed.path)
    assert resumed.results["left_out"] == whole.results["left_out"] != []


def test_a_run_that_has_lost_its_list_of_images_still_knows_them():
    run = tiny(**RUN | write("npz", "set", {"train": range(40)}))
    hashes = load_file(run.path / "trained_on.safetensors")["hashes"].tolist()
    (run.path / "trained_on.safetensors").unlink()
    Path("set.npz").unlink()
    assert rn.load_run(run.path).seen.tolist() == hashes and len(hashes) == 26


def test_a_standard_set_keeps_its_official_splits_but_not_a_strangers_leak(monkeypatch):
    for split, numbers in {"train": range(40), "t10k": range(35, 60)}.items():
        Path("MNIST/raw").mkdir(parents=True, exist_ok=True)
        for kind, array in {
            "images-idx3": pictures(numbers),
            "labels-idx1": np.uint8(numbers) % 2,
        }.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"MNIST/raw/{split}-{kind}-ubyte").write_bytes(header + array.tobytes())
    standard = RUN | {"dataset": "mnist", "data_dir": "."}
    data = tiny(**standard).data()
    assert (len(data.train_labels), len(data.test_labels)) == (40, 25)
    assert len(rn.load_dataset("./MNIST/raw").train_labels) == 35

    parent = tiny(**RUN | write("npz", "set", {"train": range(50, 90), "test": [200, 201]}))
    tested = numbers_of(tiny(**standard, weights=parent.path).data().test_images)
    assert tested == set(range(35, 60)) - numbers_of(parent.trained_on().images)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": range(100, 140), "test": range(10)}, "trained on all of the test images"),
        ({"train": range(10), "test": range(100, 110)}, "no images to spare"),
    ],
)
def test_nothing_left_to_score_is_refused(splits, message):
    given = write("npz", "set", {"train": range(20), "val": range(30, 40), "test": [50, 51]})
    parent = tiny(**RUN | given)
    with pytest.raises(rn.InputError, match=message):
        tiny(**RUN | write("npz", "other", splits), weights=parent.path)


def test_groups_are_held_out_whole_and_leave_each_class_something_to_learn():
    numbers = np.arange(90)
    columns = {"image": [*map(encoded, pictures(numbers))], "patient": numbers // 6}
    columns["label"] = np.minimum(numbers // 6, 2)  # two classes have one patient each
    pq.write_table(pa.table(columns), "set.parquet")
    for seed in range(8):
        data = rn.load_dataset("set.parquet", group_column="patient", seed=seed)
        tested = numbers_of(data.test_images)
        assert len(tested) == 18 == 6 * len({n // 6 for n in tested}) and min(tested) >= 12


def test_data_that_are_changed_in_place_or_in_one_streamed_pixel_make_a_new_run():
    data = write("tensors", "set", {"train": range(40), "test": range(40, 50)})["dataset"]
    first = tiny(**RUN, dataset=data).path
    data.train_labels[:4] = 1 - data.train_labels[:4]
    assert tiny(**RUN, dataset=data).path != first

    pair = Flipped(range(40), jitter), Flipped(range(40, 90))
    before = rn.load_dataset(pair).fingerprint
    assert rn.load_dataset(pair).fingerprint == before
    pair[1].images[7, 3, 3] += 1
    after = rn.load_dataset(pair).fingerprint
    pair[0].transform = lambda image: image + 2e-3 * torch.rand_like(image)
    assert len({before, after, rn.load_dataset(pair).fingerprint}) == 3
