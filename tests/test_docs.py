"""The manual says what the code does."""

import ast
import json
import re
import runpy
import shlex
from pathlib import Path
from typing import Literal, get_args, get_origin

import pandas as pd
import pytest
import torch
from helpers import ROOT

import robustnb as rn
from robustnb.__main__ import main, parse
from robustnb.attacks.pgd import eps_text
from robustnb.benchmark.timing import BenchmarkSettings
from robustnb.data.standard import OFFICIAL
from robustnb.evaluation.attacks import SLOW
from robustnb.methods import catalogue
from robustnb.models.networks import NETWORKS
from robustnb.outputs import fill_in
from robustnb.plots.pages import markdown_table
from robustnb.runs.config import GENERAL, read_parameters
from robustnb.runs.config_files import with_config_file
from robustnb.runs.evaluate_models import EvaluationSettings
from robustnb.runtime.options import parameters_of
from robustnb.studies.compare import StudySettings
from robustnb.studies.grid import configurations

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("reports/**/*.md")]
NOTEBOOKS = [*ROOT.glob("nbs/**/[!.]*.ipynb"), *ROOT.glob("reports/*.ipynb")]


EXAMPLES = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.filterwarnings(
    "ignore:The model has zero gradients", "ignore:.*cannot cope", "ignore:.*gradient masking"
)
def test_the_examples_run(name, digits):
    if "torchattacks" in EXAMPLES[name]:
        pytest.importorskip("torchattacks")
    Path("example.py").write_text(EXAMPLES[name])
    torch.manual_seed(0)
    found = runpy.run_path("example.py", run_name="__main__")
    if name.startswith("README"):
        assert len(EXAMPLES[name].splitlines()) < 10 and "trades+awp+sd" in EXAMPLES[name]
        assert rn.evaluate(found["model"], *digits.test, 0.1, "pgd20").accuracy["worst"] > 0.7
    else:
        assert "assert " in EXAMPLES[name]


COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(
        r"(?m)^ *(?:python -m )?robustnb (\w+ .*--.*)",
        re.sub(r"\\\n *", "", page.read_text()),
    )
    if not re.search(r"METHOD|\$|config\.json", line)  # placeholders
]


def test_the_shell_examples_are_accepted(monkeypatch):
    """Most need data or days, so they are read and checked, but not trained."""
    monkeypatch.chdir(ROOT)  # where a configuration file's path starts
    for line in COMMANDS:
        command, *words = shlex.split(line, comments=True)
        parameters = parse([command, *words])[1]
        if command == "train":
            read_parameters(parameters)
        elif command == "compare":
            parameters = with_config_file(parameters.pop("config", None), parameters)
            asked = {name: parameters.pop(name, default) for name, default in StudySettings()}
            for row in configurations(asked["methods"], asked["sweep"], parameters):
                read_parameters(row.parameters)
    assert len(COMMANDS) > 12


def table_of(parameters):
    rows = {}
    for parameter in parameters:
        default = (
            eps_text(parameter.default)
            if parameter.name.endswith("eps") and parameter.default
            else parameter.default
        )
        default = f"{default:.4g}" if isinstance(default, float) else default
        choices = (
            f" One of: {', '.join(get_args(parameter.kind))}."
            if get_origin(parameter.kind) is Literal
            else ""
        )
        rows[parameter.name] = {
            "Default": "" if default is None else str(default),
            "Meaning": parameter.help + choices,
        }
    text = markdown_table(pd.DataFrame(rows).T.rename_axis("Parameter"))
    return text.replace(r"\_", "_")


def test_the_parameter_tables_are_current():
    stored, page = ROOT / "docs/parameters.md", Path("parameters.md").absolute()
    page.write_text(stored.read_text())
    options = (o for part in catalogue.BUILT_IN for o in catalogue.options_of(part).values())
    tables = {
        "train": GENERAL.values(),
        "methods": options,
        "evaluate": parameters_of(EvaluationSettings).values(),
        "benchmark": parameters_of(BenchmarkSettings).values(),
    }
    fill_in(page, {name: table_of(parameters) for name, parameters in tables.items()})
    assert page.read_text() == stored.read_text(), f"Out of date. Run: cp {page} {stored}"


def test_the_reference_is_current_and_whole():
    reference = runpy.run_path(ROOT / "tools/reference.py")
    text = reference["page"]()
    assert text == (ROOT / "docs/reference.md").read_text(), "Run: python tools/reference.py"
    for name in rn.__all__:
        section = text.split(f"\n## {name}\n")[1].split("\n## ")[0]
        examples = re.findall(r"```py\n(.*?)```", section, re.DOTALL)
        assert examples and all(ast.parse(example).body for example in examples), name


def test_every_method_has_a_row():
    text = (ROOT / "docs/methods.md").read_text()
    assert [part.name for part in catalogue.BUILT_IN if f"| [`{part.name}`]" not in text] == []


def prose(page):
    if page.suffix == ".md":
        return page.read_text()
    cells = json.loads(page.read_text())["cells"]
    return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")


def test_links_lead_somewhere():
    for page in [*PAGES, *NOTEBOOKS]:
        links = re.findall(r"\]\((?!http|#)([^)#]+)", prose(page))
        assert [link for link in links if not (page.parent / link).exists()] == [], page


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_links_into_a_page_lead_to_one_of_its_headings():
    for page in [*PAGES, *NOTEBOOKS]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", prose(page)):
            headings = re.findall(r"(?m)^#+ (.*)", prose(page.parent / (file or page.name)))
            assert anchor_of(anchor) in map(anchor_of, headings), f"{page}: {file}#{anchor}"


def test_list_names_everything(capsys):
    assert main(["list"]) == 0
    lines = [
        line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line[0] == " "
    ]
    described = {name.lstrip("+") for name, text in lines if text != "None"}
    presets = {*get_args(GENERAL["preset"].kind)} - {"auto"}
    assert described >= {*catalogue.PARTS, *NETWORKS, "digits", *OFFICIAL, *presets, *SLOW, "fast"}
