"""Fail unless robustnb/ is what the notebooks export. Works on a copy, so it changes nothing."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def sources(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("robustnb/**/*.py"), *root.glob("nbs/**/*.ipynb")]
    return {
        f.relative_to(root): f.read_bytes() for f in files if ".ipynb_checkpoints" not in f.parts
    }


checkout = Path(__file__).resolve().parents[1]
with tempfile.TemporaryDirectory() as name:
    copy = Path(name)
    shutil.copy(checkout / "settings.ini", copy)
    for folder in ("nbs", "robustnb"):
        shutil.copytree(checkout / folder, copy / folder)
    for module in copy.glob("robustnb/**/*.py"):  # an export leaves orphaned modules in place
        if module.name != "__init__.py":
            module.unlink()
    for command in ("nbdev_clean", "nbdev_export"):
        subprocess.run([command], cwd=copy, check=True)
    found, expected = sources(checkout), sources(copy)

if stale := sorted(str(f) for f in found | expected if found.get(f) != expected.get(f)):
    sys.exit("Run `make export`. These files are out of date:\n  " + "\n  ".join(stale))
print("The export matches the notebooks.")
