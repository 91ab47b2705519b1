"""The standard data sets: official formats, downloads, and the real files where we have them."""

import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

import robustnb as rn
from robustnb.data.standard import OFFICIAL

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)


def write_cifar(root, name):
    (folder := Path(root, *OFFICIAL[name][1])).mkdir(parents=True)
    reference = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    key = "labels" if name == "cifar10" else "fine_labels"
    for shift, (file, _) in enumerate(reference.train_list + reference.test_list):
        batch = {"data": np.roll(PIXELS, shift, 0).reshape(4, -1), key: [2, 0, 1, shift % 3]}
        (folder / file).write_bytes(pickle.dumps(batch, protocol=2))
    (folder / reference.meta["filename"]).write_bytes(
        pickle.dumps({reference.meta["key"]: list("abc")})
    )
    return reference


def same_as_torchvision(images, labels, reference):
    assert labels.tolist() == [label for _, label in reference]
    assert np.array_equal(images.permute(0, 2, 3, 1), [np.array(image) for image, _ in reference])


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_read_as_torchvision_reads_it(name, monkeypatch):
    reference = write_cifar("files", name)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    data = rn.load_dataset(name, "files")
    same_as_torchvision(*data.train, reference("files", train=True))
    same_as_torchvision(*data.test, reference("files", train=False))
    assert data.classes == list("abc")


def test_svhn_is_read_as_torchvision_reads_it(monkeypatch):
    for split, labels in (("train", [10, 1, 2, 9]), ("test", [3, 10, 10, 1])):
        savemat(
            f"{split}_32x32.mat",
            {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.array(labels)[:, None]},
        )
    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda *_: True)
    same_as_torchvision(*rn.load_dataset("SVHN", ".").test, datasets.SVHN(".", "test"))


def test_tiny_imagenet_takes_test_labels_from_its_annotations():
    for file, shade in (
        ("train/n1/images/a", 0),
        ("train/n2/images/b", 0),
        ("val/images/v0", 50),
        ("val/images/v1", 200),
    ):
        (path := Path(f"tiny-imagenet-200/{file}.JPEG")).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if shade else "RGB", (64, 64), shade).save(path)
    Path("tiny-imagenet-200/val/val_annotations.txt").write_text(
        "v1.JPEG\tn1\t0\t0\nv0.JPEG\tn2\t0\t0\n"
    )
    data = rn.load_dataset("tiny-imagenet", ".")
    assert data.test_labels.tolist() == [0, 1] and data.test_images[:, 2, 0, 0].tolist() == [
        200,
        50,
    ]


def test_a_cifar_file_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_cifar("files", "cifar100")
    Path("files/cifar-100-python/test").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(rn.InputError, match=r"cifar-100-python/test.*mkdir"):
        rn.load_dataset("cifar100", "files")
    assert not Path("ran").exists()


def test_mnist_is_read_as_torchvision_reads_it():
    Path("MNIST/raw").mkdir(parents=True)
    for split, pixels in (("train", PIXELS[:, 0]), ("t10k", PIXELS[:, 1])):
        for kind, array in (("images-idx3", pixels), ("labels-idx1", np.uint8([2, 0, 1, 1]))):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"MNIST/raw/{split}-{kind}-ubyte").write_bytes(header + array.tobytes())
    reference = datasets.MNIST(".", train=False)
    for data in (rn.load_dataset("mnist", "."), rn.load_dataset("MNIST/raw")):
        assert torch.equal(data.test_images[:, 0], reference.data)
        assert torch.equal(data.test_labels, reference.targets)


def test_parquet_classes_go_by_wordnet_id_and_an_extra_split_is_passed_over():
    Image.new("L", (4, 4), 255).save(picture := io.BytesIO(), "PNG")
    notes = {"info": {"features": {"label": {"names": ["n00000002", "n00000001"]}}}}
    table = pa.table({"image": [picture.getvalue()] * 3, "label": [0, 0, 1]})
    Path("tiny-imagenet").mkdir()
    for split in ("train", "valid", "extra"):
        noted = table.replace_schema_metadata({"huggingface": json.dumps(notes)})
        pq.write_table(noted, f"tiny-imagenet/{split}-00000.parquet")
    data = rn.load_dataset("tiny-imagenet", ".")
    assert data.classes == ["n00000001", "n00000002"] and data.train_labels.tolist() == [1, 1, 0]


def test_a_download_is_checked_and_then_kept(monkeypatch, tmp_path):
    write_cifar("served", "cifar100")
    with tarfile.open(archive := tmp_path / "served/cifar.tar.gz", "w:gz") as tar:
        tar.add("served/cifar-100-python", "cifar-100-python")
    whole = archive.read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"
        monkeypatch.setattr(datasets.CIFAR100, "url", address)
        monkeypatch.setattr(datasets.CIFAR100, "tgz_md5", hashlib.md5(whole).hexdigest())
        monkeypatch.setattr(datasets.cifar, "check_integrity", lambda file, _: Path(file).exists())
        monkeypatch.setenv("ROBUSTNB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        archive.write_bytes(whole[:1000])
        with pytest.raises(rn.InputError, match="download of cifar100"):
            rn.load_dataset("cifar100", "new")
        assert not list(Path("new").iterdir())
        archive.write_bytes(whole)
        fetched = rn.load_dataset("cifar100", "new")
        server.shutdown()
    monkeypatch.setenv("ROBUSTNB_OFFLINE", "1")
    assert np.array_equal(fetched.train_images, PIXELS)
    assert rn.load_dataset("cifar100", "new").fingerprint == fetched.fingerprint


@pytest.mark.real_data
def test_cifar10_has_its_published_channel_means():
    data = rn.load_dataset("CIFAR-10")
    means = data.train_images.numpy().mean((0, 2, 3)) / 255
    assert means.tolist() == pytest.approx([0.49140, 0.48216, 0.44653], abs=1e-5)
    assert data.test_labels.bincount().tolist() == [1000] * 10 and data.classes[3] == "cat"


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["cifar100", "svhn", "tiny-imagenet"])
def test_the_other_data_sets_train(name):
    run = tiny(dataset=name, method="at+sd", epochs=1, eval_size=50)
    assert (
        run.history.loss.notna().all()
        and run.model(torch.rand(1, *run.config["data"]["shape"])).isfinite().all()
    )
