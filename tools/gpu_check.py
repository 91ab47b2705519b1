"""Everything that needs a real GPU, and a page of what happened that can be sent to us.

Usage: python tools/gpu_check.py [cuda|cpu] [--only PATTERN] [--workers N]. It needs only the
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
from contextlib import chdir, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a checkout needs no installing

import robustnb as rn  # noqa: E402
from robustnb.methods.catalogue import BUILT_IN  # noqa: E402
from robustnb.outputs import fill_in  # noqa: E402
from robustnb.plots.pages import machine_text, markdown_table, markdown_text  # noqa: E402
from robustnb.runs.logging import results_table  # noqa: E402
from robustnb.runtime.device import (  # noqa: E402
    machine,
    out_of_memory,
    pick_device,
    to_device,
    true_fp32,
)
from robustnb.runtime.files import read_json, write_json  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="cuda")
parser.add_argument("--only", default="", help="run the checks that match, and keep other results")
parser.add_argument("--workers", type=int, default=1, help="how many untimed checks run at once")
GIVEN = parser.parse_args(None if __name__ != "gpu_check" else [])  # as imported for `cramped`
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


def require_gpus(count: int = 1) -> None:
    if not GPU or torch.cuda.device_count() < count:
        raise Skipped("needs CUDA" if count == 1 else "needs two GPUs")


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
    require_gpus()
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


def flags_still_follow() -> str:
    def follow() -> bool:
        backends: Any = torch.backends
        backends.fp32_precision = "ieee"
        reached = backends.cudnn.conv.fp32_precision == "ieee"
        backends.fp32_precision = "none"
        return reached

    if not follow():
        raise Skipped("in this PyTorch, convolutions never follow the global flag")
    rn.evaluate(nn.Flatten(), torch.rand(4, 3, 1, 1), [0, 1, 2, 0], attacks="none")
    assert follow(), "the global flag misses convolutions"
    return "after an evaluation, the global TF32 flag still reaches convolutions"


def has_what_it_needs() -> str:
    require_gpus()
    torch.ones(1, device=pick_device(str(DEVICE))).item()  # which names a build with no kernels
    found = {name: version(name) for name in ("pillow", "pandas")}
    for name, least in {"pillow": [10, 1], "pandas": [2, 1]}.items():
        assert [*map(int, found[name].split(".")[:2])] >= least, f"{name} is {found[name]}"
    builds = ", ".join(torch.cuda.get_arch_list())
    return f"PyTorch has kernels for {builds}; Pillow {found['pillow']}, pandas {found['pandas']}"


def kernels_are_tuned() -> str:
    tuned = []

    def note(_: nn.Module, inputs: tuple[Tensor]) -> None:
        if len(inputs[0]) == len(batch.labels):
            tuned.append(torch.backends.cudnn.benchmark)

    model, batch = rn.train(**DIGITS).model.to(DEVICE), rn.load_dataset().train.take(slice(64))
    model.register_forward_pre_hook(note)
    rn.Trainer(model, "at+sd", torch.optim.SGD(model.parameters()), sd_k="auto").step(*batch)
    assert all(tuned), f"{tuned.count(False)} of {len(tuned)} passes were not tuned"
    return f"cudnn.benchmark was on in all {len(tuned)} passes of SD's calibration and first step"


def pins_only_what_it_sends() -> str:
    require_gpus()
    expanded = torch.rand(4, 1, 8, 8).expand(-1, 3, -1, -1)
    assert torch.equal(to_device(expanded, DEVICE).cpu(), expanded)
    images = torch.zeros(100_000, 3072, dtype=torch.uint8)
    to_device(images[::1000], DEVICE)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    assert pinned < images.nbytes / 10, f"{pinned:,} bytes were pinned"
    return f"an expanded tensor arrives, and a thousandth of 307 MB pins {pinned / 1e6:.1f} MB"


def fp16_keeps_gradients() -> str:
    model = rn.train(**DIGITS | {"method": "clean"}).model.to(DEVICE)
    model[-1].weight.data.mul_(3)  # as sure of itself as a network is late in a long run
    images, labels = rn.load_dataset().train.take(slice(48)).to(DEVICE)
    stuck = []

    class Watch(rn.AddOn):
        name = "watch"

        def adjust_attack(self, step: rn.Step, attack: Any) -> None:
            attack.on_gradient = lambda slope: stuck.append(int((~slope.flatten(1).any(1)).sum()))

    rn.register(Watch)
    optimiser = torch.optim.SGD(model.parameters())
    rn.Trainer(model, "trades+watch", optimiser, precision="fp16", steps=2).step(images, labels)
    assert not stuck[0], f"{stuck[0]} of 48 images have no gradient"
    return "TRADES's attack has a gradient on each of 48 confident images"


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = nn.LSTM(8, 64, batch_first=True)
        self.head = nn.Linear(8 * 64, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.rows(images[:, 0])[0].flatten(1))


def attacks_a_recurrent_layer() -> str:
    settings = {"model": Recurrent(), "optimiser": "adamw", "lr": 0.02, "epochs": 6}
    run = rn.train(**DIGITS | settings)
    assert not run.results["warnings"], run.results["warnings"]
    return judged(run)


def evaluates_in_little_memory() -> str:
    require_gpus()
    model = rn.load_model("preactresnet18", classes=10)
    images = torch.rand(250, 3, 32, 32)
    labels = model(images).argmax(1)
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(4e8 / total)  # of this process alone
    result = rn.evaluate(model, images, labels, eps=1e-4, attacks="fgsm")
    failures = torch.cuda.memory_stats()["num_ooms"]
    assert failures and result.accuracy["clean"] == 1
    return f"within 0.4 GB, it ran out of memory {failures} times and finished"


def knows_a_full_gpu() -> str:
    """cuBLAS and cuDNN allocate for themselves at first use, and fail in their own words."""
    require_gpus()
    batch = torch.ones(8, 8, 8, 8, device=DEVICE)
    spare = torch.empty(2**26, dtype=torch.uint8, device=DEVICE)
    filling = []
    for size in (2**30, 2**25, 2**21):
        with suppress(torch.OutOfMemoryError):
            while True:
                filling.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    del spare  # so that PyTorch's own allocator has room

    said = []
    for operator in (torch.matmul, torch.conv2d):
        try:
            operator(batch, batch)
        except RuntimeError as error:
            assert out_of_memory(error), f"not recognised: {error}"
            said.append(str(error).splitlines()[0][:60])
    assert said, "nothing ran out of memory"
    return f"recognised: {'; '.join(said)}"


def only_the_named_gpu() -> str:
    require_gpus(2)
    text = finish(start("second", "-c", WITH_A_LOOK_AT_GPU_0, device="cuda:1"))
    assert "GPU 0 is unused" in text, "a run on cuda:1 started CUDA on GPU 0"
    return judged(rn.load_run("second"))


def says_its_time() -> str:
    text = finish(start("timed", "-m", "robustnb"))
    (line,) = re.findall("Expected time.*", text)
    assert "to evaluate" not in line, line
    return "a run does not guess the time of its evaluation from that of its training steps"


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


def draws_a_curve() -> str:
    run = rn.train(**DIGITS)
    options: dict[str, Any] = {"eval_size": 100, "autoattack_size": 10, "budgets": "0.1,0.2"}
    here, cpu = (
        rn.evaluate(run.model, *run.data().test, 0.15, "apgd-ce", device=device, **options).curve
        for device in (str(DEVICE), "cpu")
    )
    assert here is not None and cpu is not None and (here - cpu).abs().max() < 0.035, (here, cpu)
    return f"{', '.join(f'{value:.0%}' for value in here)}, as on the CPU within 3 of 100 images"


def exports() -> str:
    run = rn.train(**DIGITS)
    sample = run.data().test
    exported = torch.export.load(run.export("model.pt2")).module().to(DEVICE)
    logits = exported(sample.images.to(DEVICE) / 255).cpu()
    torch.testing.assert_close(logits, run.model(sample.images / 255), atol=0.05, rtol=0.02)
    return "the exported model gives the same logits on the device"


WITH_A_LOOK_AT_GPU_0 = """
import torch, robustnb.__main__
status = robustnb.__main__.main()
print("GPU 0 is", "used" if torch._C._cuda_hasPrimaryContext(0) else "unused")
raise SystemExit(status)
"""
UNDER_GLOO = """
import torch.distributed.nn, robustnb.__main__
torch.distributed.init_process_group("gloo")
status = robustnb.__main__.main()
torch.distributed.destroy_process_group()
raise SystemExit(status)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def start(name: str, *program: str, **settings: Any) -> "subprocess.Popen[str]":
    """Train in another process, which Python runs with the arguments `program`."""
    settings = DIGITS | {"method": "at+sd", "run_dir": name} | settings
    command = [sys.executable, *program, "train", *(f"--{k}={v}" for k, v in settings.items())]
    paths = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tools"), os.environ.get("PYTHONPATH")])
    )
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, **pipes)


def finish(process: "subprocess.Popen[str]") -> str:
    try:
        output = process.communicate(timeout=150)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output[-3000:]
    return output


def resumes_after_a_kill() -> str:
    first = start("killed", "-m", "robustnb", epochs=6)
    while first.poll() is None and not Path("killed/history.csv").exists():
        time.sleep(0.01)
    first.kill()
    assert first.wait() == -signal.SIGKILL, first.communicate()[0][-3000:]
    assert "Resuming after epoch" in finish(start("killed", "-m", "robustnb", epochs=6))
    return judged(rn.load_run("killed"))


def two_processes(**settings: Any) -> str:
    if GPU or settings:
        require_gpus(2)
    finish(start("two", *TORCHRUN, "-m", "robustnb", **settings))
    return judged(rn.load_run("two"))


def two_processes_on_one_gpu(**settings: Any) -> str:
    """NCCL refuses to share a GPU, and gloo does not."""
    require_gpus()
    program = [*TORCHRUN, "--no-python", sys.executable, "-c", UNDER_GLOO]
    finish(start("two", *program, device="cuda:0", **settings))
    return judged(rn.load_run("two"))


def cramped() -> nn.Module:
    """A model that, in the second process, has no room for a whole batch of validation."""

    def refuse(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if os.environ.get("RANK") == "1" and not layer.training and len(inputs[0]) > 32:
            raise torch.OutOfMemoryError

    model = rn.load_model("narrow", classes=10, shape=(1, 8, 8)).train()
    model.register_forward_pre_hook(refuse)
    return model


def speed() -> str:
    from robustnb.benchmark.speed import benchmark, write_benchmark

    sizes = {"batch_size": 128, "batch_sizes": "512", "methods": "at+sd,at+tart,at[compile=true]"}
    tiny = {"model": "mlp", "round_seconds": 0, "methods": "at+sd"}
    found = benchmark(
        overwrite=True,
        device=str(DEVICE),
        steps=7,
        rounds=3,
        data_sizes="",
        **(sizes if GPU else tiny),
    )
    write_benchmark(found, FOLDER / "benchmark")
    ratio = (found.rates["at"] / found.rates[found.peers].max(axis=1)).median()
    table = markdown_table(found.table())
    return f"at is {ratio:.2f} times as fast as the fastest plain PGD-7 loop\n\n{table}"


def a_real_run() -> str:
    real = {"dataset": "cifar10", "data_dir": os.environ.get("ROBUSTNB_DATA", ROOT / "data")}
    real |= {"epochs": 10, "attacks": "pgd20,fast", "eval_size": 1000}
    own = real if GPU else DIGITS
    run = rn.train(**own | {"preset": "fast", "device": str(DEVICE)})
    accuracy, table = run.results["accuracy"]["best"], markdown_table(results_table(run.results))
    assert accuracy["clean"] > 0.6 and accuracy["worst"] > 0.25, table
    return f"{run.settings.model} trained in {run.results['train_seconds']:.0f} s\n\n{table}"


METHODS = [part.name if issubclass(part, rn.Base) else f"at+{part.name}" for part in BUILT_IN]
PATHS: list[dict[str, Any]] = [{"precision": "fp16"}, {"precision": "fp32"}, {"compile": True}]
PATHS += [{"muon_lr": 0.02, "ema": 0.9, "track_geometry": True}]
SYNCHRONISED: dict[str, Any] = {"sync_batchnorm": True, "attack_batchnorm": "batch"}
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
    "the installation": has_what_it_needs,
    "true fp32": without_tf32,
    "TF32 flags afterwards": flags_still_follow,
    "tuned kernels": kernels_are_tuned,
    "pinned memory": pins_only_what_it_sends,
    "small gradients in fp16": fp16_keeps_gradients,
    "micro-batches": partial(is_robust, "at+sd+tart", accumulate=2),
    "a curve, on a subset": draws_a_curve,
    "a recurrent layer": attacks_a_recurrent_layer,
    "little memory": evaluates_in_little_memory,
    "the expected time": says_its_time,
    "only the named GPU": only_the_named_gpu,
    "export": exports,
    "two processes": two_processes,
    "two processes, synchronised BatchNorm": partial(two_processes, **SYNCHRONISED),
    "two processes on one GPU, synchronised BatchNorm": partial(
        two_processes_on_one_gpu, **SYNCHRONISED
    ),
    "two processes on one GPU, one short of memory": partial(
        two_processes_on_one_gpu, model="gpu_check:cramped", lr=0.1
    ),
}
ALONE = {  # each of these has the GPU to itself
    "a full GPU": knows_a_full_gpu,
    "the benchmark": speed,
    "the fast preset on real data": a_real_run,
}


def attempt(name: str) -> dict[str, str]:
    """Run one check, in a folder of its own."""
    more = ""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        try:
            outcome, _, more = f"passed: {(CHECKS | ALONE)[name]()}".partition("\n\n")
        except Skipped as why:
            outcome = f"skipped: {why}"
        except Exception as error:
            outcome, lines = f"FAILED: {str(error)[:150]}", traceback.format_exc().splitlines()
            more = "\n".join(f"    {line.replace(str(ROOT), '.')}" for line in lines)
    return {"result": outcome, "more": more, "machine": machine_text(machine(DEVICE))}


def write_page(results: dict[str, dict[str, str]]) -> None:
    """Keep the results, so that even a crash loses none."""
    rows = pd.DataFrame({n: results[n] for n in CHECKS | ALONE if n in results}).T
    head = (
        f"{len(rows)} of {len(CHECKS | ALONE)} checks have a result, and "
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
    if not (names := [name for name in CHECKS | ALONE if re.search(GIVEN.only, name)]):
        sys.exit(f"No check matches {GIVEN.only!r}. They are: {'; '.join(CHECKS | ALONE)}")
    context = multiprocessing.get_context("forkserver")  # a new process a check, soon started
    context.set_forkserver_preload(["robustnb.runs.train", "sklearn.datasets", "torch._dynamo"])
    together = [name for name in names if name in CHECKS]
    for batch in (together, *([name] for name in names if name in ALONE)):
        with ProcessPoolExecutor(GIVEN.workers, context, max_tasks_per_child=1) as pool:
            running = {pool.submit(attempt, name): name for name in batch}
            for done in as_completed(running):
                results[running[done]] = done.result()
                print(f"{running[done]}: {done.result()['result']}", flush=True)
                write_page(results)
    failed = [name for name in names if results[name]["result"].startswith("FAILED")]
    print(f"Failed: {'; '.join(failed) or 'nothing'}. The report is {FOLDER / 'README.md'}")
    return bool(failed)


if __name__ == "__main__":
    if "ROBUSTNB_DATA" in os.environ:
        os.environ["ROBUSTNB_DATA"] = os.path.abspath(os.environ["ROBUSTNB_DATA"])
    sys.exit(main())
