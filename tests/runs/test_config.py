"""Parameters as people type them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, flags, tiny

import robustnb as rn
from robustnb.__main__ import main
from robustnb.runs.config import read_parameters


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"datset": "cifar10"}, "Did you mean 'dataset'"),
        ({"method": "trades", "beta": 3}, "Did you mean .*'trades_beta'"),
        ({"dataset": "cifar1O"}, "Did you mean 'cifar1"),
        ({"dataset": "svhn", "data_dir": "empty"}, "ROBUSTNB_OFFLINE forbids"),
        ({"method": "trdes"}, "Did you mean 'trades'"),
        ({"method": "at+anchor"}, "write MODULE:CLASS"),
        ({"method": "sd"}, r"Did you mean 'at\+sd'"),
        ({"method": "at+trades"}, "one base"),
        ({"method": "at+sd+sd"}, "each add-on once"),
        ({"method": "clean+tart"}, "clean makes none"),
        ({"method": "at+sd", "sd_form": "identiy"}, "Did you mean 'identity'"),
        ({"method": "at+sd", "sd_gamma": 2}, "sd_gamma cannot be 2"),
        ({"method": "at+sd", "sd_k": 0}, "above 0"),
        ({"method": "at+tart", "tart_dim": 64}, "only 64 numbers"),
        ({"method": "at+tart", "tart_tangent": "exact"}, "Only the toy"),
        ({"method": "at+tart", "tart_decide_after": 3}, "has 2 steps"),
        ({"method": "gairat", "steps": 1}, "at least 2 steps"),
        ({"method": "fs", "fs_smoothing": 0.95}, "below 0.9"),
        ({"sd_lambda": 1}, "belongs to sd"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"step_size": "2"}, "Did you mean 2/255"),
        ({"eps": "8/0"}, "eps cannot be"),
        ({"lr": float("nan")}, "finite"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"epochs": 2.5}, "epochs cannot be 2.5"),
        ({"augment": "perhaps"}, "augment cannot be"),
        ({"attacks": "pgd0"}, "Unknown attack"),
        ({"model": "wrn-33-10"}, r"6n \+ 4"),
        ({"model": "os:getcwd"}, "return an nn.Module"),
        ({"schedule": "60,90"}, "FRACTION:FACTOR"),
        ({"schedule": "60:0.1"}, "fraction of the run"),
        ({"sync_batchnorm": True}, "needs CUDA"),
        ({"device": "gpu"}, "choose auto, cpu"),
        ({"train_size": 5000}, "has 1398 training images"),
        ({"val_size": 5000}, "can spare"),
        ({"preset": "paper"}, "no recipe"),
        ({"weights": "absent.pt"}, "absent.pt"),
        ({"mean": "0.5", "std": "0.2"}, "normalises its own input"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(given, message):
    with pytest.raises(rn.InputError, match=message):
        tiny(**given)
    assert not list(Path().iterdir())


def test_loose_spellings_are_the_same_run():
    tidy = tiny(method="at+sd", eps=8 / 255, augment=False, attacks="pgd20,cw", seed=1)
    loose = {
        "dataset": "Digits",
        "method": " SD+AT",
        "eps": "8 / 255",
        "augment": "False",
        "lr": "None",
    }
    loose |= {"attacks": ["PGD-20", "C&W"], "seed": np.int64(1), "epochs": "2", "model": "Small"}
    assert rn.train(**TINY | loose).path == tidy.path


@pytest.mark.parametrize("typed", ['["fgsm", "pgd20"]', "['fgsm', 'pgd20']", "[fgsm, pgd20]"])
def test_a_list_may_be_typed_with_brackets(typed):
    assert read_parameters({"attacks": typed})["attacks"] == "fgsm,pgd20"


def test_the_command_line_reports_errors_without_a_traceback(capsys):
    assert main(["train", "--bach-size", "8"]) == 2
    assert (
        capsys.readouterr().err
        == "Error: Unknown flag '--bach-size'. Did you mean '--batch-size'?\n"
    )
    assert main(["train", "--method", "at+sd", "--gamma", "1"]) == 2
    assert "'--sd-gamma' or '--awp-gamma'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "wrn-1000-100"}, "Choose a smaller network"),
        ({"model": "robustbench/dm-wrn-1000-100"}, "Choose a smaller network"),
        ({"image_size": 200_000}, "image_size"),
        ({"model": "os:getcwd"}, "return an nn.Module"),
        ({"model": "no.such:thing"}, "no.such"),
        ({"weights": "."}, "best.safetensors"),
        ({"extra_data": "nothing.npz"}, "nothing.npz"),
        ({"class_map": "1,2"}, "needs a trained model"),
        ({"eps": "1/0"}, "eps cannot be"),
    ],
)
def test_a_slip_is_refused_in_words(given, message, capsys):
    assert main(["train", *flags(TINY | given)]) in (1, 2)
    assert message in capsys.readouterr().err and not [*Path().iterdir()]
