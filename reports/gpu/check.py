"""The CUDA tests, the benchmark and the `fast` preset on one GPU, and a page of their results.

Usage: python reports/gpu/check.py [cuda|cpu]. It needs no Jupyter. With `cpu`, everything is tiny
and the page goes to runs/gpu-check/: that tries this script, and measures nothing of interest.
"""

import subprocess
import sys
import time
from pathlib import Path

import robustnb as rn
from robustnb.experiments.benchmark import benchmark, write_benchmark
from robustnb.plots.pages import markdown_table, write_run_report
from robustnb.plots.runs import plot_training
from robustnb.runs.logging import results_table
from robustnb.runtime.device import pick_device
from robustnb.runtime.files import write_text
from robustnb.runtime.progress import duration

ROOT, began = Path(__file__).resolve().parents[2], time.perf_counter()
try:
    device = pick_device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
except rn.InputError as error:
    sys.exit(f"{error} To try this check without a GPU: make gpu-check DEVICE=cpu")

timing: dict[str, object] = {"batch_size": 256, "batch_sizes": "64,1024", "rounds": 3}
training: dict[str, object] = {"dataset": "cifar10", "attacks": "pgd20,autoattack"}
folder, chosen = ROOT / "reports/gpu", ["-m", "gpu"]
if device.type == "cpu":
    timing = {"model": "small", "rounds": 2, "round_seconds": 0, "data_sizes": ""}
    training = {"epochs": 2, "attacks": "pgd20"}
    folder, chosen = ROOT / "runs/gpu-check", ["tests/test_speed.py"]

command = [sys.executable, "-m", "pytest", "-q", *chosen]
tests = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
print(tests.stdout, tests.stderr)
sections = ["# The GPU check", f"Tests on {device.type}: {tests.stdout.splitlines()[-1]}."]


def add(*more: str) -> None:
    """Keep the page up to date, so that a later failure loses nothing."""
    sections.extend(more)
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")


add()
found = benchmark(device=str(device), **timing)
write_benchmark(found, folder / "benchmark")
add("## [The benchmark](benchmark/README.md)", markdown_table(found.table()))

run = rn.train(preset="fast", device=str(device), **training)
write_run_report(run, folder / "fast", {"training": plot_training(run)})
add("## [The fast preset](fast/README.md)", markdown_table(results_table(run.results)))
add(f"The whole check took {duration(time.perf_counter() - began)}.")
print(f"Wrote {folder / 'README.md'}")
sys.exit(tests.returncode)
