"""Everything that needs a real GPU, and a page of what happened that can be sent to us.

Usage: python reports/gpu/check.py [cuda|cpu]. It needs only the library's own dependencies, and
goes on after a failure. With `cpu`, everything is tiny and the page goes to runs/gpu-check/: that
tries this script, and measures nothing of interest.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # so that a checkout needs no installing

import robustnb as rn  # noqa: E402
from robustnb.methods.catalogue import BUILT_IN  # noqa: E402
from robustnb.plots.pages import machine_text, markdown_table, markdown_text  # noqa: E402
from robustnb.runs.logging import results_table  # noqa: E402
from robustnb.runtime.device import machine, pick_device  # noqa: E402
from robustnb.runtime.files import write_text  # noqa: E402

try:
    DEVICE = pick_device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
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


def evaluates_as_the_cpu_does() -> str:
    run, given = rn.train(**DIGITS), {"eps": 0.15, "attacks": "fgsm,autoattack" if GPU else "fgsm"}
    sample = run.data().test.take(slice(30))
    here, cpu = (
        rn.evaluate(run.model, *sample, device=d, **given).accuracy for d in (DEVICE.type, "cpu")
    )
    assert all(abs(here[name] - cpu[name]) < 0.05 for name in cpu), (here, cpu)
    exported = torch.export.load(run.export("model.pt2")).module().to(DEVICE)
    logits = exported(sample.images.to(DEVICE) / 255).cpu()
    torch.testing.assert_close(logits, run.model(sample.images / 255), atol=0.05, rtol=0.02)
    return f"worst case {here['worst']:.1%}, and {cpu['worst']:.1%} on the CPU; the export agrees"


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
    from robustnb.experiments.benchmark import benchmark, write_benchmark

    sizes = {"batch_size": 256, "batch_sizes": "1024", "methods": "at+sd,at+tart,at[compile=true]"}
    tiny = {"model": "mlp", "round_seconds": 0, "methods": "at+sd"}
    found = benchmark(
        device=str(DEVICE), steps=10, rounds=3, data_sizes="", **(sizes if GPU else tiny)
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
CHECKS: dict[str, Callable[[], str]] = {
    **{method: partial(is_robust, method) for method in METHODS},
    **{
        f"at+sd with {path}": partial(is_robust, "at+sd", run_dir=f"path-{n}", **path)
        for n, path in enumerate(PATHS if GPU else [])
    },
    "autoencoder tangents": partial(
        is_robust, "at+tart", tart_tangent="autoencoder", tart_fit_steps=200
    ),
    "no wait for the device": never_waits,
    "evaluation and export": evaluates_as_the_cpu_does,
    "kill and resume": resumes_after_a_kill,
    "two processes": two_processes,
    "two processes, synchronised BatchNorm": partial(two_processes, sync_batchnorm=True),
    "the benchmark": speed,
    "the fast preset on real data": a_real_run,
}


def main() -> int:
    """Run every check, and keep the page up to date, so that even a crash loses nothing."""
    about = (
        f"On {machine_text(machine(DEVICE))}. Methods train `narrow` on the digits for three "
        "epochs, with seed 0. Robust is under PGD-10 and CW at 0.15, on 359 images."
    )
    rows, details, failed = ["| Check | Result | Seconds |", "|---|---|---|"], [], []
    for name, check in CHECKS.items():
        began, more = time.perf_counter(), ""
        try:
            outcome, _, more = f"passed: {check()}".partition("\n\n")
        except Skipped as why:
            outcome = f"skipped: {why}"
        except Exception as error:
            outcome, lines = f"FAILED: {str(error)[:150]}", traceback.format_exc().splitlines()
            more = "\n".join(f"    {line.replace(str(ROOT), '.')}" for line in lines)
            failed.append(name)
        seconds = time.perf_counter() - began
        rows.append(f"| {markdown_text(name)} | {markdown_text(outcome)} | {seconds:.0f} |")
        details += [f"## {markdown_text(name)}", more] if more else []
        head = f"{len(rows) - 2} of {len(CHECKS)} checks have run, and {len(failed)} failed."
        write_text(
            FOLDER / "README.md",
            "\n\n".join(["# The GPU check", head, about, "\n".join(rows), *details]) + "\n",
        )
    print(f"Failed: {', '.join(failed) or 'nothing'}. The report is {FOLDER / 'README.md'}")
    return bool(failed)


if __name__ == "__main__":
    if "ROBUSTNB_DATA" in os.environ:
        os.environ["ROBUSTNB_DATA"] = os.path.abspath(os.environ["ROBUSTNB_DATA"])
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        sys.exit(main())
