"""Write docs/reference.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import robustnb as rn
from robustnb.evaluation.result import Evaluation
from robustnb.methods.interface import Part
from robustnb.studies.study import Study

GROUPS = {
    "Train": "train Run load_run list_runs Trainer",
    "Evaluate and compare": "evaluate Evaluation compare Study load_study RobustnessWarning",
    "Data and models": "load_dataset Dataset load_model InputError",
    "Write a method": "Base AddOn Part register option Step Setup Attack",
    "The papers' formulas": "sd_loss TangentSpaces gram_difference effective_rank",
}
NAMES = vars(rn) | {"Evaluation": Evaluation, "Study": Study, "Part": Part}
MEMBERS = {  # of a class that also has some for the library's own use
    "Run": "path settings results history model checkpoint evaluate predict export resume data "
    "trained_on command plot_training plot_examples",
    "Trainer": "step state_dict load_state_dict",
    "Evaluation": "accuracy table warnings survived rows by_class balanced curve corruptions "
    "examples summary",
    "Study": "path runs summary validation differences against_curves missing",
    "Dataset": "name classes train test validation shape index left_out",
    "TangentSpaces": "fit component",
    "Base": "adversarial attack start objective loss",
    "AddOn": "needs_attack bases adjust_attack around_attack select penalty around_update",
    "Setup": "network train size classes threat steps step_size batch_size seed base names",
}
MADE_BY_USERS = ("Trainer", "Dataset", "Attack")  # so their signatures are shown


def call_of(name: str, function: Any) -> str:
    """How a function is called, with no annotations."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    if name == "train":  # whose hundred parameters have a page of their own
        parameters = parameters[-4:]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return name + re.sub(r"=(<.*?>|Group\(.*?\))", "=...", text)


def described(thing: Any) -> str:
    """A docstring, with its `Example:` as code and its `Args:` as a list."""
    text = inspect.getdoc(thing) or ""
    if thing is rn.train:
        text = text.split("\n    method:")[0] + "\n    parameters: [any of these](parameters.md)."

    def example(found: re.Match[str]) -> str:
        return f"```py\n{textwrap.dedent(found[1]).strip()}\n```\n\n"

    def arguments(found: re.Match[str]) -> str:
        lines = re.sub(r"\n {8}", " ", found[1]).strip("\n").splitlines()
        entries = (line.strip().split(": ", 1) for line in lines)
        return "".join(f"- `{names}`: {meaning}\n" for names, meaning in entries) + "\n"

    block = r":\n((?: .*\n|\n)+)"
    text = re.sub(f"Example{block}", example, text + "\n")
    return re.sub(f"Args{block}", arguments, text).strip()


def fields_of(kind: type) -> dict[str, str]:
    """A class's own fields, each with the comment beside it."""
    lines = re.findall(r"(?m)^    (\w+): .*?(?:  # (.*))?$", inspect.getsource(kind))
    return {name: comment for name, comment in lines if name in kind.__annotations__}


def members_of(kind: type) -> list[str]:
    """A list of a class's fields and properties, and then a passage for each method."""
    fields = fields_of(kind)
    public = [name for name in {**fields, **vars(kind)} if not name.startswith("_")]
    attributes, methods = [], []
    for name in MEMBERS[kind.__name__].split() if kind.__name__ in MEMBERS else public:
        member = getattr(kind, name, None)
        if name not in fields and callable(member):
            methods.append(f"**`{call_of(name, member)}`**\n\n{described(member)}")
        else:
            meaning = fields[name] if name in fields else described(member)
            assert meaning, f"{kind.__name__}.{name} needs a comment beside it"
            attributes.append(f"- `{name}`: {meaning}")
    return ["\n".join(attributes), *methods]


def section(name: str) -> list[str]:
    """All that is said of one name."""
    thing = NAMES[name]
    is_class = inspect.isclass(thing)
    passages = [f"## {name}"]
    if not is_class or name in MADE_BY_USERS:
        passages.append(f"`rn.{call_of(name, thing)}`")
    passages.append(described(thing))
    if name in ("Base", "AddOn"):
        passages.append("It also has the hooks of [Part](#part).")
    return passages + (members_of(thing) if is_class else [])


def page() -> str:
    """The whole reference."""
    passages = [
        "# Reference",
        "Every supported name, after `import robustnb as rn`. This page is made from the "
        "docstrings by `python tools/reference.py`.",
    ]
    lines = ["| To | Use |", "|---|---|"]
    for group, names in GROUPS.items():
        links = ", ".join(f"[{name}](#{name.lower()})" for name in names.split())
        lines.append(f"| {group} | {links} |")
    passages.append("\n".join(lines))
    for name in " ".join(GROUPS.values()).split():
        passages += section(name)
    return "\n\n".join(filter(None, passages)) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference.md").write_text(page(), encoding="utf-8")
