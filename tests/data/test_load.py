"""Images as people really have them must equal their clean form, or get a message."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import evaluate_one, tiny
from PIL import Image

import robustnb as rn
from robustnb.data.pictures import as_seen, open_picture
from robustnb.plots.section import write_section
from robustnb.runs.evaluate_models import evaluate_models

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(256, size=(30, 3, 6, 10), dtype=np.uint8), np.arange(30) % 3
NHWC = IMAGES.transpose(0, 2, 3, 1)
PICTURE = Image.fromarray(NHWC[0])


def save(path, picture=PICTURE, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return Path(path)


def tree(*folders, count=5):
    for mark, folder in enumerate(folders):
        for n in range(count):
            save(f"root/{folder}/{n}.png", Image.fromarray(NHWC[n] + np.uint8(mark)))
    return "root"


def test_every_kind_of_picture_is_what_a_person_sees():
    grey, palette = PICTURE.convert("L"), PICTURE.quantize(64)
    (turned := Image.Exif())[0x0112] = 6  # "rotate 90 degrees clockwise to view"
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    pairs = [
        (save("rgba.png", PICTURE.convert("RGBA")), PICTURE),
        (save("cmyk.tiff", PICTURE.convert("CMYK")), PICTURE),
        (save("palette.gif", palette), palette.convert("RGB")),
        (save("deep.png", deep), grey),
        (save("deep.tiff", deep), grey),
        (save("deep.pgm", deep), grey),
        (save("turned.png", PICTURE.transpose(Image.Transpose.ROTATE_90), exif=turned), PICTURE),
        (
            save("clear.png", Image.new("P", (3, 2)), transparency=0),
            Image.new("RGB", (3, 2), "white"),
        ),
    ]
    for file, seen in pairs:
        assert np.array_equal(as_seen(open_picture(file)), seen), file


@pytest.mark.filterwarnings("ignore:Passing over empty folders")
def test_clutter_is_ignored():
    tidy = rn.load_dataset(tree("train/a", "train/b", "test/a", "test/b"))
    for junk in (
        ".DS_Store",
        "README.md",
        "train/Thumbs.db",
        "train/a/._0.png",
        "train/a/notes.txt",
        "__MACOSX/train/a/0.png",
    ):
        Path("root", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("root", junk).write_text("junk")
    tree("train/.ipynb_checkpoints", "train/a/.ipynb_checkpoints")
    Path("root/train/empty").mkdir()
    Path("root/train/a/4.png").rename("root/train/a/4.PNG")
    assert (
        rn.load_dataset("root").fingerprint == rn.load_dataset(".").fingerprint == tidy.fingerprint
    )


@pytest.mark.parametrize("name", ["val", "Valid", "validation", "TEST", "test_set"])
def test_a_held_out_folder_may_lack_a_class(name):
    data = rn.load_dataset(tree("train/a", "train/b", "train/c", f"{name}/c"))
    assert data.test_labels.tolist() == [2] * 5 and len(data.train_labels) == 15


def test_a_validation_folder_is_used_for_validation():
    run = tiny(
        dataset=tree("train/a", "train/b", "val/a", "test/a", "test/b"),
        train_size=None,
        val_size=None,
    )
    assert [run.config["data"][split] for split in ("train", "validation", "test")] == [10, 5, 10]


def test_without_splits_the_seed_decides_and_train_can_be_a_class():
    tree("bus", "train", count=20)
    first, again, other = (rn.load_dataset("root", seed=seed) for seed in (0, 0, 1))
    assert first.classes == ["bus", "train"] and first.test_labels.bincount().tolist() == [4, 4]
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_a_parent_folders_name_does_not_hide_the_splits():
    data = rn.load_dataset(
        tree(*(f"training_data/{s}/{c}" for s in ("train", "test") for c in "ab"))
    )
    assert data.classes == ["a", "b"] and len(data.test_labels) == 10


def test_a_run_keeps_its_own_test_split_when_its_data_move():
    np.savez("here.npz", x=IMAGES, y=LABELS)
    run = tiny(dataset="here.npz", split_seed=1, train_size=None, val_size=3)
    Path("here.npz").rename("there.npz")
    found = evaluate_one(run_dir=run.path, dataset="there.npz", attacks="none")
    assert torch.equal(found.samples.images, run.data().test_images)


def test_a_dataset_of_normalised_floats_is_refused(digits):
    images, labels = digits.test_images / 255 - 0.5, digits.test_labels
    with pytest.raises(rn.InputError, match=r"float32 in \[0, 1\]"):
        rn.Dataset("floats", images, labels, images, labels, digits.classes)


def test_floats_off_the_grid_stay_as_they_are_and_train():
    images = RNG.random((60, 3, 6, 10), np.float32)
    np.savez(
        "floats.npz",
        x_train=images[:50],
        y_train=np.arange(50) % 2,
        x_test=images[50:],
        y_test=np.arange(10) % 2,
    )
    np.savez("more.npz", x=IMAGES, y=LABELS % 2)
    run = tiny(dataset="floats.npz", train_size=None, val_size=6, extra_data="more.npz")
    assert np.array_equal(run.data().test_images, images[50:])


def test_scans_of_twelve_bits_need_their_white():
    for n, image in enumerate(IMAGES[:, 0]):
        scan = np.rint(image * (4095 / 255)).astype(np.uint16)
        scan[0, 0] = 65535  # a hot pixel
        save(f"scans/test/{n % 2}/{n:02}.png", Image.fromarray(scan))
    with pytest.raises(rn.InputError, match="max_value: 4095"):
        rn.load_dataset("scans")
    images = rn.load_dataset("scans", max_value=4095).test_images
    assert np.array_equal(images[:, 0, 1:], IMAGES[:, 0, 1:]) and (images[:, 0, 0, 0] == 255).all()


def test_a_white_drawing_does_not_become_blank():
    drawing = Image.new("RGBA", PICTURE.size, "white")
    drawing.putalpha(PICTURE.convert("L"))
    save(f"{tree('a', 'b')}/b/drawing.png", drawing)
    with pytest.raises(rn.InputError, match=r"drawing\.png is white on a transparent ground"):
        rn.load_dataset("root")


class Wrapped(torch.utils.data.Dataset):
    """Passes on what it lacks, and holds vectors that only its transform makes into images."""

    def __init__(self, dataset):
        self.dataset, self.transform = dataset, lambda flat: flat.view(3, 6, 10)

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, n):
        return self.transform(self.dataset[n][0]), self.dataset[n][1]


def test_torch_data_sets_that_wrap_reshape_or_hold_only_ones():
    flat, labels = torch.tensor(IMAGES).flatten(1), torch.tensor(LABELS)
    np.savez("clean.npz", images=IMAGES, labels=LABELS)
    wrapped = rn.load_dataset(Wrapped(torch.utils.data.TensorDataset(flat, labels)))
    assert wrapped.fingerprint == rn.load_dataset("clean.npz").fingerprint

    masks = Wrapped(torch.utils.data.TensorDataset(flat // 128, labels))
    with pytest.raises(rn.InputError, match="max_value"):
        rn.load_dataset(masks)
    assert rn.load_dataset(masks, max_value=1).test_images.unique().tolist() == [0, 255]


@pytest.mark.parametrize("options", [{}, {"split_column": "none"}])
def test_the_names_of_shards_win_over_a_column(options):
    Path("shards").mkdir()
    for split, images in {"train": NHWC[:20], "test": NHWC[20:]}.items():
        files = [save("one.png", Image.fromarray(image)).read_bytes() for image in images]
        columns = {"image": files, "label": [True, False] * (len(files) // 2)}
        columns["origin"] = ["train2017", "val2017"] * (len(files) // 2)
        pq.write_table(pa.table(columns), f"shards/{split}.parquet")
    data = rn.load_dataset("shards", **options)
    assert np.array_equal(data.test_images, IMAGES[20:]) and data.classes == ["0", "1"]


def test_weights_are_not_matched_to_other_names_by_position():
    np.savez("a.npz", x=IMAGES, y=np.array(["cat", "dog"])[LABELS % 2])
    np.savez("b.npz", x=255 - IMAGES, y=np.array(["cats", "Dogs"])[LABELS % 2])
    run = tiny(dataset="a.npz", model="mlp", train_size=None, val_size=2)
    with pytest.raises(rn.InputError, match="does not know the class 'Dogs'"):
        evaluate_one(model="mlp", weights=run.path, dataset="b.npz", attacks="none")


def test_the_limits_of_size_and_depth():
    with pytest.raises(rn.InputError, match=r"image_size .* limit is 4096"):
        rn.load_dataset(tree("a", "b"), image_size=100_000)
    Path("root/a", *["x"] * 70).mkdir(parents=True)
    with pytest.raises(rn.InputError, match="nested over 64 deep"):
        rn.load_dataset("root")


def test_mixed_sizes():
    tree("a", "b")
    save("root/b/wide.JPG", PICTURE.resize((20, 6)))
    with pytest.raises(rn.InputError, match=r"a/0\.png is 6x10.*wide\.JPG is 6x20.*image_size"):
        rn.load_dataset("root")
    assert rn.load_dataset("root", image_size="8x12").train_images.shape[1:] == (3, 8, 12)


@pytest.mark.parametrize("keep", [0, 20, 120])
def test_a_corrupt_picture_is_named(keep):
    tree("a", "b")
    (file := Path("root/b/3.png")).write_bytes(file.read_bytes()[:keep])
    with pytest.raises(rn.InputError, match=r"b/3\.png"):
        rn.load_dataset("root")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "train/b", "test/B"], "'B' has no training images"),
        (["train/a", "train/b", "extra/a"], "which split"),
        (["train/a", "train/b", "test"], "has no label"),
        (["a"], "one class"),
        (["."], "has no label"),
    ],
)
def test_ambiguous_folders(folders, message):
    with pytest.raises(rn.InputError, match=message):
        rn.load_dataset(tree(*folders))


def test_data_larger_than_memory_are_refused(monkeypatch):
    np.savez("big.npz", x=IMAGES, y=LABELS)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1500))
    for source in (tree("a", "b"), "big.npz"):
        with pytest.raises(rn.InputError, match=r"would take .* GB, and the limit is"):
            rn.load_dataset(source)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": NHWC, "y": LABELS},
        {"images": IMAGES / 255, "labels": LABELS + 1},
        {"X": NHWC.astype(np.float32), "Y": LABELS[:, None].astype(float)},
        {"data": (IMAGES / 255).astype(np.float16), "targets": np.eye(3)[LABELS]},
        {"trainX": IMAGES.astype(np.int64), "trainY": np.array(["ant", "bee", "cat"])[LABELS]},
        {"x": IMAGES, "y": np.array([b"a", b"b", b"c"])[LABELS]},
        {"x": IMAGES, "y": np.array(["8", "9", "10"])[LABELS]},
        {"x": IMAGES, "y": LABELS + 1, "classes": ["c", "b", "a"]},
    ],
)
def test_arrays_in_any_form(arrays):
    np.savez("clean.npz", images=IMAGES, labels=LABELS)
    np.savez_compressed("theirs.npz", **arrays)
    assert rn.load_dataset("theirs.npz").fingerprint == rn.load_dataset("clean.npz").fingerprint


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES / 128 - 1, "y": LABELS}, "normalise inside the model"),
        ({"x": IMAGES[..., :3], "y": LABELS}, "layout="),
        ({"x": IMAGES // 128, "y": LABELS}, "only the whole numbers 0 and 1"),
        ({"x": IMAGES.reshape(30, -1), "y": LABELS}, "3 or 4 axes"),
        ({"x": IMAGES, "y": LABELS[1:]}, "one label each"),
        ({"x": IMAGES, "y": LABELS - 1}, "unlabelled"),
        ({"x": IMAGES, "y": LABELS / 2}, "whole numbers"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, r"astype\(str\)"),
        ({"arr_0": IMAGES, "arr_1": LABELS}, "Name the arrays"),
    ],
)
def test_ambiguous_arrays(arrays, message):
    np.savez("theirs.npz", **arrays)
    with pytest.raises(rn.InputError, match=message):
        rn.load_dataset("theirs.npz")


def test_parquet_equals_the_same_arrays():
    def encoded(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return file.getvalue()

    np.savez("clean.npz", images=IMAGES, labels=LABELS)
    pq.write_table(
        pa.table({"Label": LABELS + 1, "photo": [*map(encoded, NHWC)]}), "theirs.parquet"
    )
    assert rn.load_dataset("theirs.parquet").fingerprint == rn.load_dataset("clean.npz").fingerprint
    (file := Path("theirs.parquet")).write_bytes(file.read_bytes()[:500])
    with pytest.raises(rn.InputError, match=r"theirs\.parquet"):
        rn.load_dataset("theirs.parquet")


def test_five_channels_oblong_images_and_awkward_names():
    names = np.array(["=1+1", "a|b", r"$\x$ <i>"])
    np.savez("odd.npz", x=RNG.random((60, 9, 14, 5)), y=names[np.arange(60) % 3])
    options = {"tart_tangent": "autoencoder", "tart_fit_steps": 5, "tart_dim": 4}
    run = tiny(dataset="odd.npz", method="at+sd+tart", train_size=None, val_size=6, **options)
    assert run.model(torch.rand(1, 5, 9, 14)).shape == (1, 3)
    write_section(evaluate_models(run_dir=run.path, attacks="fgsm"), "report")
    assert ",'=1+1," in Path("report/classes.csv").read_text()


def test_a_run_is_evaluated_on_other_images_by_class_name():
    run = tiny(dataset=tree("a", "b", "c"), train_size=None, val_size=2)
    for name in "bc":
        save(f"more/test/{name}/0.png", PICTURE.convert("L"))
    samples = evaluate_one(run_dir=run.path, dataset="more", attacks="none").samples
    assert samples.labels.tolist() == [1, 2] and samples.images.shape[1] == 3
    save("root/a/new.png")
    with pytest.raises(rn.InputError, match="has changed since"):
        evaluate_one(run_dir=run.path)
