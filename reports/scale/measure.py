"""Time and peak memory at CIFAR-10's size and at ten times that, and of the Gram difference.

Each measurement runs in a new process. Usage: python reports/scale/measure.py (Linux)
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import robustnb as rn
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table


def peak() -> dict[str, float]:
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith("VmHWM")
    )
    return {"peak memory (GB)": int(line.split()[1]) * 1024 / 1e9}


def one_epoch(file: str) -> dict[str, float]:
    began = time.perf_counter()
    data = rn.load_dataset(file)
    loading = time.perf_counter() - began
    run = rn.train(
        dataset=data, model="mlp", steps=1, epochs=1, attacks="none", run_dir=f"{file}.run"
    )
    return {"loading (s)": loading, "computing (s)": run.history.train_seconds[0]} | peak()


def gram() -> dict[str, float]:
    clean, adversarial = torch.randn(2, 50_000, 640, dtype=torch.float64)
    began = time.perf_counter()
    rn.gram_difference(clean, adversarial)
    return {"computing (s)": time.perf_counter() - began} | peak()


def apart(function: Callable[..., dict[str, float]], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    cifar, rows = rn.load_dataset("cifar10"), {}
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            x, y = (np.concatenate([tensor.numpy()] * copies) for tensor in cifar.train)
            np.savez(
                file := f"{folder}/{copies}.npz",
                x_train=x,
                y_train=y,
                x_test=cifar.test_images.numpy(),
                y_test=cifar.test_labels.numpy(),
            )
            rows[f"an epoch of {len(y):,} images"] = apart(one_epoch, file)
    rows["Gram difference of 50,000 x 640, float64"] = apart(gram)
    fill_in(
        Path(__file__).with_name("README.md"),
        {"scale": markdown_table(pd.DataFrame(rows).T.rename_axis("job"), ".2f")},
    )
