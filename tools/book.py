"""Run the chapters and the reports, and store their outputs in them.

Usage: python tools/book.py [PREFIX ...], such as `02 fast`. With none, it runs them all, which
needs CIFAR-10 and about four hours on one core. Runs that are already in runs/ are reused.
"""

import base64
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill
from PIL import Image

import robustnb as rn

ROOT = Path(__file__).resolve().parents[1]
OVERFIT = {method: f"runs/overfit-{method}" for method in ("at", "at+sd", "at+tart")}
ANALYSED = {"runs": ",".join(OVERFIT.values()), "checkpoint": "last"}
PARAMETERS: dict[str, dict[str, object]] = {
    "03": {"dataset": "cifar10"},
    "04": {"dataset": "cifar10"},
    "10": {"dataset": "cifar10"},
    "11": {"dataset": "cifar10", "base": "trades"},
    "13": {"dataset": "runs/photos"},  # which reports/defaults.ipynb makes
    "21": ANALYSED,
    "22": {"epochs": 3, "attacks": "pgd20,cw", "curve": "0.025,0.05,0.15"},
    "30": ANALYSED,
    "40": {"model": "small", "rounds": 5},
}
IN_README = {"02": "docs/sd.png", "04": "docs/tart.png"}  # each chapter's first picture
PROGRESS = re.compile(r"^[^:\n]+: \d+ of \d+(, .* left| images still stand\.)\n", re.MULTILINE)


def train_overfit() -> None:
    """The runs that 21_analyse and 30_bound_terms look at."""
    sizes = {"train_size": 2000, "val_size": 500, "eval_size": 1000, "epochs": 30}
    recipe = {"dataset": "cifar10", "preset": "quick", "augment": False, "attacks": "pgd20"}
    for method, folder in OVERFIT.items():
        own = {"sd_d": "auto", "sd_k": "auto", "sd_form": "identity"} if "sd" in method else {}
        rn.train(
            method=method, run_dir=ROOT / folder, track_geometry=True, **sizes, **recipe, **own
        )


def with_a_palette(picture: str) -> str:
    """A base64 PNG in 256 colours, which is a third of the size."""
    image = Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def tidied(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """A cell's outputs, without this machine's paths, warnings or lines of progress."""
    kept: list[nbformat.NotebookNode] = []
    for output in outputs:
        if output.output_type != "stream":
            if "image/png" in output.data:
                output.data["image/png"] = with_a_palette(output.data["image/png"])
            kept.append(output)
        elif output.name == "stdout":
            if not kept or kept[-1].output_type != "stream":
                kept.append(nbformat.v4.new_output("stream"))
            kept[-1].text = PROGRESS.sub("", kept[-1].text + output.text).replace(f"{ROOT}/", "")
    return [output for output in kept if output.get("text") != ""]


def refresh(path: Path) -> None:
    """Run one notebook. Its cells, and so its default parameters, stay as they are."""
    if (parameters := PARAMETERS.get(path.name[:2])) is ANALYSED:
        train_overfit()
    with tempfile.TemporaryDirectory() as scratch:
        done = papermill.execute_notebook(
            path, Path(scratch, path.name), parameters, cwd=ROOT, progress_bar=False
        )
    outputs, notebook = {c.id: c.get("outputs") for c in done.cells}, nbformat.read(path, 4)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = tidied(outputs.get(cell.id) or [])
    nbformat.write(notebook, path)
    if file := IN_README.get(path.name[:2]):
        shown = (out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))
        (ROOT / file).write_bytes(
            base64.b64decode(next(d["image/png"] for d in shown if "image/png" in d))
        )
    subprocess.run(["nbdev_clean", "--fname", path], cwd=ROOT, check=True)


if __name__ == "__main__":
    for path in sorted([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("reports/*.ipynb")]):
        if path.name.startswith(tuple(sys.argv[1:] or [""])):
            print(path.name, flush=True)
            refresh(path)
