"""Everything that needs a real GPU, and a page of what happened that can be sent to us.

Usage: python reports/gpu/check.py [cuda|cpu] [--only PATTERN] [--workers N]. It needs only the
library's own dependencies, and goes on after a failure. With `cpu`, everything is tiny and the page
goes to runs/gpu-check/: that tries this script, and measures nothing of interest.
"""

import argparse
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # so that a checkout needs no installing

import robustnb as rn  # noqa: E402
from robustnb.methods.catalogue import BUILT_IN  # noqa: E402
from robustnb.outputs import fill_in  # noqa: E402
from robustnb.plots.pages import machine_text, markdown_table, markdown_text  # noqa: E402
from robustnb.runs.logging import results_table  # noqa: E402
from robustnb.runtime.device import machine, pick_device, true_fp32  # noqa: E402
from robustnb.runtime.files import read_json, write_json  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="cuda")
parser.add_argument("--only", default="", help="run the checks that match, and keep other results")
parser.add_argument("--workers", type=int, default=1, help="how many untimed checks run at once")
GIVEN = parser.parse_args()
try:
    DEVICE = pick_device(GIVEN.device)
except rn.InputError as error:
    sys.exit(f"{error} To try this check without a GPU: make gpu-check DEVICE=cpu")
GPU = DEVICE.type == "cuda"
FOLDER = ROOT / ("reports/gpu" if GPU else "runs/gpu-check")
DIGITS: dict[str, Any] = {"model": "narrow", "epochs": 3, "eps": 0.15, "attacks": "pgd10,cw"}
DIGITS |= {"device": DEVICE.type}
ROBUST = 0.35  # at that epsilon; `clean` must stay below it, or the check could not fail


class Skipped(Exception):
    """This machine cannot run a check."""


def judged(run: rn.Run, least: float = ROBUST) -> str:
    accuracy = run.results["accuracy"]["last"]
    text = f"clean {accuracy['clean']:.1%}, robust {accuracy['worst']:.1%}"
    attacked = not run.settings.method.startswith("clean")
    assert accuracy["clean"] > 0.85 and (accuracy["worst"] > least) == attacked, text
    return text


def is_robust(method: str, **settings: Any) -> str:
    if method == "lat":
        settings["weights"] = rn.train(**DIGITS).path
    least = ROBUST / 2 if method in ("gairat", "fs") else ROBUST  # which CW sees through
    return judged(rn.train(**DIGITS, method=method, **settings), least)


def never_waits() -> str:
    if not GPU:
        raise Skipped("needs CUDA")
    model, batch = rn.train(**DIGITS).model.to(DEVICE), rn.load_dataset().train.take(slice(64))
    trainer = rn.Trainer(model, "trades+awp+sd+tart", torch.optim.SGD(model.parameters()))
    trainer.step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "a step of trades+awp+sd+tart made no synchronising call"


def from_the_host() -> str:
    with patch("robustnb.runs.training.free_memory", return_value=0):
        return is_robust("at+sd")


def without_tf32() -> str:
    if not GPU or torch.cuda.get_device_capability(DEVICE) < (8, 0):
        raise Skipped("needs a GPU with TF32")
    layer, batch = torch.nn.Conv2d(64, 64, 3).double(), torch.randn(64, 64, 16, 16).double()
    exact = layer(batch).detach()
    layer, batch = layer.to(DEVICE).float(), batch.to(DEVICE).float()

    def error() -> float:
        return float((layer(batch).detach().cpu() - exact).norm() / exact.norm())

    with true_fp32():
        inside = error()
    text = f"a convolution errs by {inside:.0e} as evaluation runs it, and {error():.0e} afterwards"
    assert inside < 1e-5 < error(), text
    return text


def agrees(attack: str, on_the_cpu: str) -> str:
    run = rn.train(**DIGITS)
    sample = run.data().test.take(slice(30))
    here, cpu = (
        rn.evaluate(run.model, *sample, eps=0.15, attacks=name, device=device).accuracy[name]
        for name, device in ((attack, str(DEVICE)), (on_the_cpu, "cpu"))
    )
    text = f"{here:.1%} of 30 images, and {cpu:.1%} under {on_the_cpu} on the CPU"
    assert abs(here - cpu) < 0.05, text
    return text


def exports() -> str:
    run = rn.train(**DIGITS)
    sample = run.data().test
    exported = torch.export.load(run.export("model.pt2")).module().to(DEVICE)
    logits = exported(sample.images.to(DEVICE) / 255).cpu()
    torch.testing.assert_close(logits, run.model(sample.images / 255), atol=0.05, rtol=0.02)
    return "the exported model gives the same logits on the device"


def start(name: str, *launcher: str, **settings: Any) -> "subprocess.Popen[str]":
    flags = [
        f"--{k}={v}" for k, v in (DIGITS | {"method": "at+sd", "run_dir": name} | settings).items()
    ]
    command = [sys.executable, *launcher, "-m", "robustnb", "train", *flags]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, **pipes)


def finish(process: "subprocess.Popen[str]") -> str:
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output[-3000:]
    return output


def resumes_after_a_kill() -> str:
    first = start("killed", epochs=6)
    while first.poll() is None and not Path("killed/history.csv").exists():
        time.sleep(0.01)
    first.kill()
    assert first.wait() == -signal.SIGKILL, first.communicate()[0][-3000:]
    assert "Resuming after epoch" in finish(start("killed", epochs=6))
    return judged(rn.load_run("killed"))


def two_processes(**settings: Any) -> str:
    if torch.cuda.device_count() < 2 if GPU else settings:
        raise Skipped("needs two GPUs")
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    launcher += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    finish(start(name := f"two-{len(settings)}", *launcher.split(), **settings))
    return judged(rn.load_run(name))


def speed() -> str:
    from robustnb.benchmark.speed import benchmark, write_benchmark

    sizes = {"batch_size": 256, "batch_sizes": "1024", "methods": "at+sd,at+tart,at[compile=true]"}
    tiny = {"model": "mlp", "round_seconds": 0, "methods": "at+sd"}
    found = benchmark(
        overwrite=True,
        device=str(DEVICE),
        steps=10,
        rounds=3,
        data_sizes="",
        **(sizes if GPU else tiny),
    )
    write_benchmark(found, FOLDER / "benchmark")
    ratio = (found.rates["at"] / found.rates["plain loop"]).median()
    table = markdown_table(found.table())
    return f"at is {ratio:.2f} times as fast as a plain PGD-10 loop\n\n{table}"


def a_real_run() -> str:
    real = {"dataset": "cifar10", "data_dir": os.environ.get("ROBUSTNB_DATA", ROOT / "data")}
    own = real | {"epochs": 10, "attacks": "pgd20,autoattack"} if GPU else DIGITS
    run = rn.train(**own | {"preset": "fast", "device": str(DEVICE)})
    accuracy, table = run.results["accuracy"]["best"], markdown_table(results_table(run.results))
    assert accuracy["clean"] > 0.6 and accuracy["worst"] > 0.25, table
    return f"{run.settings.model} trained in {run.results['train_seconds']:.0f} s\n\n{table}"


METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
PATHS: list[dict[str, Any]] = [{"precision": "fp16"}, {"precision": "fp32"}, {"compile": True}]
PATHS += [{"muon_lr": 0.02, "ema": 0.9, "track_geometry": True}]
CHECKS: dict[str, Callable[[], str]] = {
    "AutoAttack": partial(agrees, "autoattack" if GPU else "cw", "fast"),
    "the fast attack": partial(agrees, "fast", "fast"),
    "kill and resume": resumes_after_a_kill,
    **{
        "at+sd with " + ", ".join(f"{k}={v}" for k, v in path.items()): partial(
            is_robust, "at+sd", **path
        )
        for path in PATHS
        if GPU or "ema" in path
    },
    **{method: partial(is_robust, method) for method in METHODS},
    "autoencoder tangents": partial(
        is_robust, "at+tart", tart_tangent="autoencoder", tart_fit_steps=200
    ),
    "no wait for the device": never_waits,
    "images on the host": from_the_host,
    "true fp32": without_tf32,
    "export": exports,
    "two processes": two_processes,
    "two processes, synchronised BatchNorm": partial(two_processes, sync_batchnorm=True),
}
TIMED = {"the benchmark": speed, "the fast preset on real data": a_real_run}  # each runs alone


def attempt(name: str) -> dict[str, str]:
    """Run one check, in a folder of its own."""
    more = ""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        try:
            outcome, _, more = f"passed: {(CHECKS | TIMED)[name]()}".partition("\n\n")
        except Skipped as why:
            outcome = f"skipped: {why}"
        except Exception as error:
            outcome, lines = f"FAILED: {str(error)[:150]}", traceback.format_exc().splitlines()
            more = "\n".join(f"    {line.replace(str(ROOT), '.')}" for line in lines)
    return {"result": outcome, "more": more, "machine": machine_text(machine(DEVICE))}


def write_page(results: dict[str, dict[str, str]]) -> None:
    """Keep the results, so that even a crash loses none."""
    rows = pd.DataFrame({n: results[n] for n in CHECKS | TIMED if n in results}).T
    head = (
        f"{len(rows)} of {len(CHECKS | TIMED)} checks have a result, and "
        f"{rows.result.str.startswith('FAILED').sum()} failed, on "
        f"{' and '.join(rows.machine.unique())}. Methods train `narrow` on the digits for three "
        "epochs, with seed 0. Robust is under PGD-10 and CW at 0.15, on 359 images."
    )
    details = [f"### {markdown_text(name)}\n\n{more}" for name, more in rows.more.items() if more]
    table = markdown_table(rows[["result"]].rename_axis("check"))
    write_json(FOLDER / "checks.json", results)
    fill_in(FOLDER / "README.md", {"checks": "\n\n".join([head, table, *details])})


def main() -> int:
    """Run the checks that were asked for."""
    kept = FOLDER / "checks.json"
    results = read_json(kept) if GIVEN.only and kept.exists() else {}
    if not (names := [name for name in CHECKS | TIMED if re.search(GIVEN.only, name)]):
        sys.exit(f"No check matches {GIVEN.only!r}. They are: {'; '.join(CHECKS | TIMED)}")
    with ProcessPoolExecutor(GIVEN.workers, multiprocessing.get_context("spawn")) as pool:
        running = {pool.submit(attempt, name): name for name in names if name in CHECKS}
        for done in as_completed(running):
            write_page(results := results | {running[done]: done.result()})
    for name in (name for name in names if name in TIMED):
        write_page(results := results | {name: attempt(name)})
    failed = [name for name in names if results[name]["result"].startswith("FAILED")]
    print(f"Failed: {'; '.join(failed) or 'nothing'}. The report is {FOLDER / 'README.md'}")
    return bool(failed)


if __name__ == "__main__":
    if "ROBUSTNB_DATA" in os.environ:
        os.environ["ROBUSTNB_DATA"] = os.path.abspath(os.environ["ROBUSTNB_DATA"])
    sys.exit(main())
