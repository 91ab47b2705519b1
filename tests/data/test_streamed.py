"""Photographs that stay on disk, and the tables that list them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import interrupted, python, same_weights, tiny
from PIL import Image
from torchvision import datasets, transforms

import robustnb as rn

SMALL = {"model": "mlp", "train_size": None, "val_size": 6, "batch_size": 8, "image_size": 8}


def photographs(count=24):
    """Two classes of pictures of many sizes, in photos/."""
    dice, files = np.random.default_rng(0), []
    for n in range(2 * count):
        (file := Path("photos", ("cat", "dog")[n % 2], f"p{n:02}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(
            dice.integers(256, size=(*dice.integers(12, 30, 2), 3), dtype=np.uint8)
        ).save(file)
        files.append(file)
    return files


@pytest.mark.parametrize("method", ["at+sd", "at+tart"])
def test_streamed_and_in_memory_give_the_same_run(method):
    photographs()
    given = SMALL | {"dataset": "photos", "method": method, "crop": "center", "attacks": "fgsm"}
    held, streamed = tiny(**given, run_dir="held"), tiny(**given, stream=True, workers=1)
    assert isinstance(held.data().test_images, torch.Tensor)
    assert not isinstance(streamed.data().test_images, torch.Tensor)
    assert same_weights(held.path, streamed.path)
    assert held.results["accuracy"] == streamed.results["accuracy"]


def test_random_crops_resume_exactly_with_any_number_of_workers():
    photographs()
    given = SMALL | {"dataset": "photos", "crop": "random", "method": "at+tart"}
    interrupted(1, **given, workers=2, run_dir="broken")
    whole, broken = (tiny(**given, workers=0, run_dir=name) for name in ("whole", "broken"))
    assert same_weights(whole.path, broken.path)
    assert not same_weights(whole.path, tiny(**given | {"crop": "center"}).path)


def test_a_centre_crop_is_torchvisions():
    photographs()
    steps = [transforms.Resize(10), transforms.CenterCrop(8), transforms.PILToTensor()]
    theirs = datasets.ImageFolder("photos", transforms.Compose(steps))
    ours = rn.load_dataset("photos", image_size=8, crop="center", crop_fraction=0.8)
    pairs = [
        {(x.numpy().tobytes(), int(y)) for x, y in items}
        for items in (theirs, zip(*ours.whole, strict=True))
    ]
    assert pairs[0] == pairs[1] and ours.classes == theirs.classes


def test_unreadable_pictures_are_all_named_before_training_starts():
    files = photographs()
    files[7].write_bytes(b"")
    files[40].write_bytes(files[40].read_bytes()[:200])
    with pytest.raises(rn.InputError, match=r"(?s)p07\.png.*p40\.png"):
        tiny(**SMALL, dataset="photos", stream=True, workers=1, run_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("form", ["photos", "arrays.npz"])
@pytest.mark.parametrize("steps", [{}, {"crop": "center", "interpolation": "bicubic"}])
def test_streaming_gives_the_images_that_memory_does(form, steps):
    files = photographs(70)
    for file in files[:-1]:  # the only one in colour comes last
        Image.open(file).convert("L").save(file)
    arrays = np.random.default_rng(0).integers(256, size=(40, 3, 13, 21), dtype=np.uint8)
    np.savez("arrays.npz", x=arrays, y=np.arange(40) % 2)
    held, streamed = (rn.load_dataset(form, image_size=8, stream=s, **steps) for s in (False, True))
    assert isinstance(streamed.train_images, torch.utils.data.Dataset) and held.shape[0] == 3
    assert torch.equal(streamed.whole.images[:], held.whole.images)


def test_only_new_and_changed_files_are_indexed_again(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    files = photographs(110)
    files[5].write_bytes(files[5].read_bytes().ljust(5000))
    options = {"image_size": 8, "stream": True, "workers": 0}
    first, opened, open_picture = rn.load_dataset("photos", **options).fingerprint, [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or open_picture(file))
    assert rn.load_dataset("photos", **options).fingerprint == first and not opened

    times = files[5].stat()
    files[5].write_bytes(files[9].read_bytes().ljust(5000))
    os.utime(files[5], ns=(times.st_atime_ns, times.st_mtime_ns))
    assert rn.load_dataset("photos", **options).fingerprint != first
    assert opened == [str(files[5].absolute())]


SPAWNING = """
import multiprocessing, robustnb as rn
from torchvision import datasets, transforms

multiprocessing.set_start_method("spawn", force=True)
small = transforms.Compose([transforms.Resize((8, 8)), lambda picture: picture])
flipped = transforms.Compose([small, transforms.RandomHorizontalFlip()])
pair = datasets.ImageFolder("photos", flipped), datasets.ImageFolder("others", small)
given = dict(model="mlp", epochs=1, val_size=6, batch_size=8, attacks="none", precision="fp32")
if __name__ == "__main__":
    rn.train(dataset=pair, **given)
    try:
        rn.train(dataset=pair, workers=1, seed=1, **given)
    except rn.InputError as error:
        print(error)
    for workers in (None, 1):
        cropped = dict(image_size=8, crop="random", workers=workers, run_dir=f"by {workers}")
        rn.train(dataset="photos", **cropped, **given)
"""


def test_workers_that_are_spawned():
    files = photographs()
    for file in files[:4]:
        Path("others", file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(Path("others", file.parent.name, file.name))
    Path("script.py").write_text(SPAWNING)
    done = python("script.py")
    assert done.returncode == 0, done.stderr
    assert "Set workers=0" in done.stdout and same_weights("by None", "by 1")


def test_a_torch_dataset_trains_as_its_tensors_do(digits):
    pair = [torch.utils.data.TensorDataset(x / 255, y) for x, y in (digits.train, digits.test)]
    given = {"model": "mlp", "eps": 0.1, "lr": 0.1, "augment": False, "eps_warmup": 0}
    runs = [
        tiny(**given, dataset=pair, stream=stream, workers=0, run_dir=f"{stream}")
        for stream in (True, False)
    ]
    assert all(same_weights(run.path, tiny(**given).path) for run in runs)


TABLES = {
    "semicolons and a mark": lambda rows: (
        "\ufeffFile;Label\r\n" + "".join(f"{f};{c}\r\n" for f, c in rows)
    ),
    "a title and blank rows": lambda rows: (
        "Pets\n\nid,class\n" + "".join(f"{f},{c}\n,\n" for f, c in rows)
    ),
    "labels first, by tabs": lambda rows: "".join(f"{c}\t{f}\n" for f, c in rows),
    "bare names": lambda rows: (
        "image, breed\n" + "".join(f"{f.stem.upper()}, {c} \n" for f, c in rows)
    ),
    "Windows paths": lambda rows: (
        "n,path,label\n" + "".join(f'1,"{str(f).replace("/", chr(92))}",{c}\n' for f, c in rows)
    ),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it(form):
    rows = [(file, "abc"[n % 3]) for n, file in enumerate(photographs(9))]
    Path("clean.csv").write_text("file,label\n" + "".join(f"{f},{c}\n" for f, c in rows))
    Path("theirs.csv").write_text(TABLES[form](rows), encoding="utf-8", newline="")
    clean, theirs = (rn.load_dataset(name, image_size=8) for name in ("clean.csv", "theirs.csv"))
    assert theirs.fingerprint == clean.fingerprint and theirs.classes == ["a", "b", "c"]
    assert theirs.whole.labels.bincount().tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\np00,a\np99,b", "Line 3 .* no picture 'p99'"),
        ("file,label\np00,a\np01,", "Line 3 .* no label"),
        ("file,label\np00,a\np00,b", "one label"),
        ("file,label\np00,cat\np01,Cat", "Spell each class one way"),
        ("file,colour,size\np00,a,b\np01,b,a", "which column"),
    ],
)
def test_an_ambiguous_table(text, message):
    photographs(2)
    Path("theirs.csv").write_text(text)
    with pytest.raises(rn.InputError, match=message):
        rn.load_dataset("theirs.csv", image_size=8)


def test_folders_are_not_learnt_in_place_of_a_tables_labels():
    rows = "".join(f"{file.name},{n % 3}\n" for n, file in enumerate(photographs(6)))
    Path("photos/labels.csv").write_text(f"id,label\n{rows}")
    with pytest.raises(rn.InputError, match="Give that CSV file"):
        rn.load_dataset("photos", image_size=8)
