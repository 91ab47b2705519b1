"""Users' data that c849dad read by other rules, and the runs that it made of them.

    PYTHONPATH=CHECKOUT python own_data.py

CHECKOUT holds c849dad. This writes own_data/c849dad.zip, which is never made again.
"""

import contextlib
import hashlib
import json
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import robustnb as rn

RUN = {"model": "tiny:net", "val_size": 8, "batch_size": 8, "epochs": 2, "attacks": "fgsm"}
RUN |= {"device": "cpu", "precision": "fp32", "workers": 0}
NUMBERS = np.arange(80)
LABELS = NUMBERS % 10
IMAGES = np.uint8([list(hashlib.sha512(bytes([n])).digest()) for n in range(80)]).reshape(80, 8, 8)
COPIES = IMAGES[NUMBERS % 60]
COMMANDS = {
    "copies": {"dataset": "copies.npz"},
    "floats": {"dataset": "floats.npz"},
    "overlap": {"dataset": "overlap.npz"},
    "extra": {"dataset": "plain.npz", "extra_data": "extra.npz", "extra_fraction": 0.5},
    "folder": {"dataset": "copies"},
    "streamed folder": {"dataset": "copies", "stream": True},
    "streamed arrays": {"dataset": "plain.npz", "stream": True},
    "12 bits": {"dataset": "scans"},
    "table": {"dataset": "list.csv"},
    "augmented pair": {"dataset": "pair"},
}


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, n):
        image, label = super().__getitem__(n)
        return (image + 0.01 * torch.randn_like(image)).clamp(0, 1), label


def source(name):
    if name != "pair":
        return name
    images, labels = torch.tensor(IMAGES[:, None]) / 255, torch.tensor(LABELS)
    test = torch.utils.data.TensorDataset(images[60:], labels[60:])
    return Jittered(images[:60], labels[:60]), test


def write_data():
    """Pictures are PGM, whose bytes do not depend on Pillow's version."""
    np.savez("plain.npz", x=IMAGES, y=LABELS)
    np.savez("copies.npz", x=COPIES, y=LABELS)
    np.savez("floats.npz", x=IMAGES / 256, y=LABELS)
    np.savez("extra.npz", x=IMAGES[:30, None], y=LABELS[:30])
    pair = {"x_train": IMAGES[:65], "y_train": LABELS[:65]}
    np.savez("overlap.npz", **pair, x_test=IMAGES[60:], y_test=LABELS[60:])
    for folder, images in {"copies": COPIES, "scans": 16 * IMAGES.astype(np.uint16)}.items():
        for n, image in enumerate(images):
            Path(folder, str(n % 10)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"{folder}/{n % 10}/{n}.pgm")
    rows = [
        f"copies/{n % 10}/{n}.pgm,{n % 10},{n % 2},{'train' if n < 40 else 'test'}\n"
        for n in range(60)
    ]
    Path("list.csv").write_text("file,breed,species,phase\n" + "".join(rows))


def checksums(images):
    return [zlib.crc32(image.numpy().tobytes()) for image in images[:]]


def stop(row, model):
    raise KeyboardInterrupt


def record():
    expected = {}
    for name, command in COMMANDS.items():
        command = RUN | command | {"dataset": source(command["dataset"])}
        run = rn.train(**command, run_dir=f"runs/{name}")
        with contextlib.suppress(KeyboardInterrupt):
            rn.train(**command, run_dir=f"runs/{name}, stopped", callbacks=[stop])
        extra = torch.tensor(IMAGES[: 30 * ("extra_data" in command), None])
        expected[name] = {
            "test": checksums(run.data().test_images),
            "trained": checksums(run.trained_on().images) + checksums(extra),
        }
    Path("runs/expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name("own_data") / "c849dad.zip"
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        write_data()
        record()
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path("runs").rglob("*")):
                is_spare = file.name == "state.pt" and "stopped" not in file.parent.name
                if file.is_file() and file.name != ".lock" and not is_spare:
                    archive.writestr(
                        str(file), file.read_bytes().replace(home.encode(), b"/project")
                    )
