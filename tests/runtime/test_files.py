"""Locks and files that several processes want."""

import errno
import fcntl
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import held_by_another, in_a_process, tiny

import robustnb as rn
from robustnb.runtime import files
from robustnb.runtime.files import write_json


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def killed_without_flock():
    fcntl.flock, files.LEASE = no_flock, 0.5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-node")
        tiny(run_dir="run", callbacks=[lambda *_: os.kill(os.getpid(), signal.SIGKILL)])


def test_a_killed_job_resumes_where_there_is_no_flock(monkeypatch):
    assert in_a_process(killed_without_flock) == -signal.SIGKILL and Path("run/.lease").exists()
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(files, "LEASE", 0.5)
    with held_by_another(run_dir="run"), pytest.raises(rn.InputError, match="in use"):
        tiny(run_dir="run")
    assert len(tiny(run_dir="run").history) == 2


def test_two_writers_of_one_file_both_end():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_json(Path("shared.json"), [n] * 100), range(100)))
    assert len({*json.loads(Path("shared.json").read_text())}) == 1 == len([*Path().iterdir()])
