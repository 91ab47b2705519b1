"""Render the README, the book, the manual and the reports as one site with search, in _site/.

It needs Quarto, and runs no notebook. The files keep their places, so that their links hold.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import yaml

ROOT = Path(__file__).resolve().parents[1]
MANUAL = (
    "your-own data models methods evaluation comparing reproducing theory performance "
    "run-folder parameters reference glossary contributing"
)


def titled(text: str) -> str:
    """Markdown whose first heading, and any quotation under it, are the page's title."""
    top = re.match(r"# (.*)\n*(?:> (.*))?", text)
    assert top, f"A page begins with its title, and not with {text[:40]!r}"
    front = {"title": top[1], "subtitle": top[2]} if top[2] else {"title": top[1]}
    return f"---\n{yaml.safe_dump(front)}---\n\n{text[top.end() :]}"


def with_plain_anchors(text: str) -> str:
    """Links to a heading as Quarto spells them. Jupyter keeps its capitals and punctuation."""

    def plain(link: re.Match[str]) -> str:
        return link[1] + re.sub(r"[^\w-]", "", link[2].lower())

    return re.sub(r"(\]\([^):]*#)([^)]+)", plain, text)


def prepare_notebook(path: Path) -> None:
    """Leave out the hidden cells and nbdev's directives. Exported code stays: it is the subject."""
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if not cell.source.startswith("#| hide")]
    for cell in cells:
        if cell.cell_type == "markdown":
            cell.source = with_plain_anchors(cell.source)
        else:
            cell.source = re.sub(r"(?m)^#\|.*\n?", "", cell.source)
    cells[0].source = titled(cells[0].source)
    notebook.cells = [cell for cell in cells if cell.source]
    nbformat.write(notebook, path)


def configuration(folder: Path) -> dict[str, Any]:
    """Quarto's settings for the pages in `folder`."""

    def pages(pattern: str) -> list[str]:
        return sorted(path.relative_to(folder).as_posix() for path in folder.glob(pattern))

    sections = {
        "Manual": [f"docs/{name}.md" for name in MANUAL.split()],
        "Book": pages("nbs/*.ipynb"),
        "Reports": pages("reports/*.ipynb") + pages("reports/**/*.md"),
        "Library": pages("nbs/lib/**/*.ipynb"),
    }
    contents = [{"section": name, "contents": listed} for name, listed in sections.items()]
    sidebar = {"contents": ["index.md", *contents], "collapse-level": 1, "search": True}
    looks = {"toc": True, "html-math-method": "mathml", "from": "markdown+gfm_auto_identifiers"}
    looks |= {"fontsize": "15px", "grid": {"body-width": "1000px"}}  # for lines of 100 characters
    looks |= {"tbl-colwidths": False}  # so that each column is as wide as its text needs
    return {
        "project": {"type": "website", "render": pages("**/*.md") + pages("**/*.ipynb")},
        "website": {"title": "robustnb", "sidebar": sidebar},
        "format": {"html": looks},
    }


def main() -> None:
    """Copy the pages aside, make them Quarto's, and render them."""
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto: see https://quarto.org, or install it from conda-forge.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("docs", "nbs", "reports"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".*", "__*"))
        for name in ("CHANGELOG.md", "CITATION.cff"):
            shutil.copy(ROOT / name, folder)
        shutil.copy(ROOT / "README.md", folder / "index.md")

        for path in folder.rglob("*.md"):
            text = path.read_text("utf-8")
            if path.parent.name == "docs":
                text = text.replace("(../README.md", "(../index.md")
            path.write_text(titled(with_plain_anchors(text)), "utf-8")
        for path in folder.rglob("*.ipynb"):
            prepare_notebook(path)

        (folder / "_quarto.yml").write_text(yaml.safe_dump(configuration(folder)))
        (folder / "reports/_metadata.yml").write_text("code-fold: true")  # the results come first
        subprocess.run(["quarto", "render"], cwd=folder, check=True)
        shutil.rmtree(ROOT / "_site", ignore_errors=True)
        shutil.copytree(folder / "_site", ROOT / "_site")


if __name__ == "__main__":
    main()
