"""What each release stored opens whole. stored/record.py makes the archives."""

import json
import zipfile

import pytest
import torch
from helpers import ROOT, contents
from record import flat

import robustnb as rn

ARCHIVES = {path.stem: zipfile.ZipFile(path) for path in ROOT.glob("tests/stored/*.zip")}


def each(kind):
    cases = [
        pytest.param(archive, case, id=f"{release}, {name}")
        for release, archive in sorted(ARCHIVES.items())
        for name, case in json.loads(archive.read("expected.json"))[kind].items()
    ]
    return pytest.mark.parametrize(("archive", "case"), cases)


@each("finished")
def test_a_finished_run_opens_and_its_command_returns_it(archive, case):
    archive.extractall()
    before = contents(".")
    run = rn.train(**case["command"] | {"run_dir": case["folder"]})
    assert contents(".") == before
    for found in (run, rn.load_run(run.path)):
        assert flat(found.model) == case["weights"] and len(found.history) == 3


@each("killed")
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(archive, case):
    archive.extractall()
    run = rn.train(**case["command"] | {"run_dir": case["folder"]})
    torch.testing.assert_close(flat(run.checkpoint("last")), case["weights"], atol=1e-4, rtol=0)
