"""Record what the release at abb93b0 offered and stored, as abb93b0.zip.

    PYTHONPATH=CHECKOUT python record.py CHECKOUT

CHECKOUT holds that commit. The archive is never made again: a later release gets one of its own.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

from tiny import net

import robustnb as rn

COMMON = {"model": "tiny:net", "train_size": 64, "val_size": 40, "batch_size": 16}
COMMON |= {"device": "cpu", "precision": "fp32", "augment": True, "eval_size": 60}
RUN = COMMON | {"epochs": 3, "attacks": "pgd10"}
FINISHED = {
    "default name": RUN | {"method": "at+sd"},
    "run_dir": RUN | {"method": "trades+tiny:Pairing", "lr": 0.05, "run_dir": "finished"},
}
KILLED = {
    "default name": RUN | {"method": "trades+awp+sd+tart"},
    "run_dir": RUN | {"method": "at+las", "las_network": "tiny:net", "run_dir": "killed"},
    "two optimisers": RUN | {"method": "lbgat", "lbgat_teacher": "tiny:net", "muon_lr": 0.01},
}
STUDY = RUN | {"epochs": 1, "methods": "at,at+sd", "seeds": "0,1"}
STUDIES = {"default name": STUDY, "study_dir": STUDY | {"study_dir": "study"}}

STEPS = COMMON | {"epochs": 1, "attacks": "none", "schedule": "constant", "steps": 3}
METHODS = "clean at trades mart gairat fs fat sat lbgat bilateral lat at+awp at+las at+rat at+sd"
METHODS += " at+scr at+gmd at+tart trades+awp+sd+tart mart+tart gairat+tart fs+sd+tart clean+sd"
METHODS += " trades+las at+awp+las+rat+scr trades+rat"
OWN = {"lbgat": {"lbgat_teacher": "tiny:net"}, "las": {"las_network": "tiny:net", "las_every": 2}}


def options(method):
    found = {k: v for part in method.split("+") for k, v in OWN.get(part, {}).items()}
    return found | ({"lat_layer": 4} if method == "lat" else {})


def flat(model):
    return [round(x, 6) for t in model.state_dict().values() for x in t.flatten().tolist()]


def killed_after_one_epoch(command):
    from robustnb.training.folder import RunFolder

    def save_and_stop(folder, state, save=RunFolder.save):
        save(folder, state)
        raise KeyboardInterrupt

    with mock.patch.object(RunFolder, "save", save_and_stop):  # noqa: SIM117
        with contextlib.suppress(KeyboardInterrupt):
            rn.train(**command)


def record(checkout):
    from robustnb.__main__ import _commands

    expected = {"all": rn.__all__, "finished": {}, "killed": {}, "studies": {}, "steps": {}}
    expected["flags"] = {name: list(found[1]) for name, found in _commands().items()}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for method in METHODS.split():
            run = rn.train(**STEPS | {"model": net()}, **options(method), method=method)
            expected["steps"][method] = flat(run.checkpoint("last"))
        for name, command in KILLED.items():
            run = rn.train(**command)
            expected["killed"][name] = {
                "folder": run.path.name,
                "weights": flat(run.checkpoint("last")),
            }
    for name, command in FINISHED.items():
        run = rn.train(**command)
        expected["finished"][name] = {"folder": run.path.name, "weights": flat(run.model)}
    for command in KILLED.values():
        killed_after_one_epoch(command)
    for name, command in STUDIES.items():
        expected["studies"][name] = rn.compare(**command).path.name
    Path("expected.json").write_text(json.dumps(expected))
    shutil.copytree(checkout / "nbs", "nbs", ignore=shutil.ignore_patterns("lib"))
    pages = "".join((checkout / page).read_text() for page in ("README.md", "docs/your-own.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", pages, re.DOTALL)):
        Path(f"example_{number}.py").write_text(code)


if __name__ == "__main__":
    checkout, target = (
        Path(sys.argv[1]).absolute(),
        Path(__file__).absolute().with_name("abb93b0.zip"),
    )
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        record(checkout)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path().rglob("*")):
                if file.is_file() and file.suffix != ".png" and file.name != ".lock":
                    archive.writestr(
                        str(file), file.read_bytes().replace(home.encode(), b"/project")
                    )
