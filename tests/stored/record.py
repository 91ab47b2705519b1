"""Record what a release stores and computes, for every later version to be held to.

    PYTHONPATH=CHECKOUT python record.py COMMIT

CHECKOUT holds that release. This writes COMMIT.zip, which is never made again.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

import robustnb as rn

RUN = {"model": "tiny:net", "train_size": 64, "val_size": 40, "batch_size": 16, "epochs": 3}
RUN |= {"device": "cpu", "precision": "fp32", "augment": True, "eval_size": 60, "attacks": "pgd10"}
FINISHED = {
    "default name": RUN | {"method": "at+sd"},
    "run_dir": RUN | {"method": "trades+tiny:Pairing", "lr": 0.05, "run_dir": "finished"},
    "sd": RUN | {"method": "at+awp+sd", "ema": 0.9, "run_dir": "finished-sd"},
}
KILLED = {
    "default name": RUN | {"method": "trades+awp+sd+tart"},
    "run_dir": RUN | {"method": "trades+sd", "ema": 0.9, "muon_lr": 0.01, "run_dir": "killed"},
    "two optimisers": RUN | {"method": "lbgat", "lbgat_teacher": "tiny:net"},
}
STUDY = RUN | {"epochs": 1, "methods": "at,at+sd", "seeds": "0,1"}
STUDIES = {
    "default name": STUDY | {"curve": "0.05"},
    "study_dir": STUDY | {"study_dir": "study", "sweep": "sd_lambda=0.1,0.5"},
}


def flat(model):
    return [round(x, 6) for t in model.state_dict().values() for x in t.flatten().tolist()]


def stop_in_the_second_epoch(command):
    """Train in a child process, which gets SIGTERM during its sixth step."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    step = rn.Trainer.train_on

    def signalled(trainer, batch):
        if trainer.steps_taken == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, batch)

    rn.Trainer.train_on = signalled
    rn.train(**command)


def record():
    expected = {"finished": {}, "killed": {}, "studies": {}}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, command in KILLED.items():
            run = rn.train(**command)
            weights = flat(run.checkpoint("last"))
            expected["killed"][name] = {"command": command, "weights": weights}
            expected["killed"][name]["folder"] = str(run.path.relative_to(scratch))
    for name, command in FINISHED.items():
        run = rn.train(**command)
        expected["finished"][name] = {"command": command, "weights": flat(run.model)}
        expected["finished"][name]["folder"] = str(run.path.relative_to(Path.cwd()))
    for command in KILLED.values():
        stop_in_the_second_epoch(command)
    for name, command in STUDIES.items():
        folder = rn.compare(**command).path.relative_to(Path.cwd())
        expected["studies"][name] = {"command": command, "folder": str(folder)}
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"{sys.argv[1]}.zip")
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        record()
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path().rglob("*")):
                if file.is_file() and file.name != ".lock":
                    content = b"" if file.suffix == ".png" else file.read_bytes()
                    archive.writestr(str(file), content.replace(home.encode(), b"/project"))
