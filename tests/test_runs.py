"""The run folder: its contract, and what happens when things go wrong."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import TINY, contents, flags, interrupted, python, same_weights, tiny, weights

import robustnb as rn
from robustnb.methods.catalogue import PARTS
from robustnb.training.folder import RunFolder
from robustnb.training.loop import Trainer

KILLER = """
import os, pathlib, signal, sys
from robustnb.__main__ import main
replace, seen = pathlib.Path.replace, []
def replace_or_die(partial, path):
    seen.append(path.name)
    if sum(name.startswith(sys.argv[1]) for name in seen) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(partial, path)
pathlib.Path.replace = replace_or_die
main(sys.argv[3:])
"""


def test_the_folder_holds_what_is_documented(digits):
    run = tiny(method="at+sd", attacks="fgsm,pgd20", eval_size=100)
    assert run.path.parent == Path("runs").absolute() and run.path.name.startswith("digits-at+sd-")
    config, results = (
        json.loads((run.path / f"{n}.json").read_text()) for n in ("config", "results")
    )
    assert config["format"] == results["format"] == 1 and config["settings"]["sd_gamma"] == 0.5
    assert [config["data"][split] for split in ("train", "validation", "test")] == [128, 40, 100]
    assert {"epoch", "train_seconds", "loss", "lr", "train_robust", "val_clean"} <= {*run.history}
    assert results["evaluation"]["best"]["samples"]["pgd20"] == 100
    for which in ("best", "last"):
        guesses = rn.load_run(run.path).checkpoint(which)(digits.test_images[:100] / 255).argmax(1)
        accuracy = results["accuracy"][which]
        assert accuracy["clean"] == (guesses == digits.test_labels[:100]).sum().item() / 100
        assert accuracy["worst"] <= min(accuracy["fgsm"], accuracy["pgd20"])


def test_sigkill_at_any_write_changes_nothing():
    parameters = {"method": "at+sd", "epochs": 4, "attacks": "pgd20", "augment": True}
    whole = tiny(**parameters, run_dir="whole")
    command = ["train", *flags(TINY | parameters), "--run-dir=broken"]
    for file, nth in (("config", 1), ("best", 1), ("state", 2), ("history", 2), ("evaluation", 3)):
        assert python("-c", KILLER, file, nth, *command).returncode == -signal.SIGKILL
    resumed = tiny(**parameters, run_dir="broken")
    assert same_weights("whole", "broken") and same_weights("whole", "broken", "best")
    assert resumed.results["accuracy"] == whole.results["accuracy"]
    assert resumed.history.lr.equals(whole.history.lr)


def test_the_best_checkpoint_is_chosen_on_validation(monkeypatch):
    from robustnb.training import train as module

    scores, measure = iter([0.3, 0.6, 0.5]), module.measure
    monkeypatch.setattr(module, "measure", lambda t: measure(t) | {"val_robust": next(scores)})
    interrupted(monkeypatch, 2, epochs=3, run_dir="run")
    second = weights("run")
    assert tiny(epochs=3, run_dir="run").results["epoch"] == {"best": 2, "last": 3}
    torch.testing.assert_close(weights("run", "best"), second, rtol=0, atol=0)
    assert not torch.equal(weights("run")["6.weight"], second["6.weight"])


def test_the_test_set_plays_no_part_in_training(digits):
    other = rn.Dataset(
        "digits", *digits.train, 255 - digits.test_images, digits.test_labels, digits.classes
    )
    one, two = (tiny(dataset=data) for data in (digits, other))
    assert one.path != two.path and same_weights(one.path, two.path, "best")


def test_a_finished_run_is_returned_untouched(monkeypatch):
    before = contents((run := tiny()).path)
    monkeypatch.setattr(Trainer, "prepare", None)
    assert tiny().path == run.path and contents(run.path) == before


@pytest.mark.parametrize(
    "change", [{"lr": 0.05}, {"seed": 1}, {"method": "trades"}, {"image_size": 9}]
)
def test_a_folder_with_other_settings_is_refused_untouched(change):
    before = contents(tiny(run_dir="run").path)
    with pytest.raises(rn.InputError, match=f"different settings.*{next(iter(change))}"):
        tiny(run_dir="run", **change)
    assert contents(Path("run").absolute()) == before


def test_a_folder_of_other_files_is_refused():
    Path("thesis").mkdir()
    Path("thesis/results.json").write_text("mine")
    with pytest.raises(rn.InputError, match="holds other files"):
        tiny(run_dir="thesis")
    assert [file.read_text() for file in Path("thesis").iterdir()] == ["mine"]


def test_a_folder_in_use_is_refused(monkeypatch):
    interrupted(monkeypatch, 1, run_dir="run")
    with RunFolder(Path("run"), rn.load_run("run").config).claimed():
        before = contents("run")[Path("run/state.pt")]
        second = python("-m", "robustnb", "train", *flags(TINY), "--run-dir=run")
    assert second.returncode == 2 and "in use by another process" in second.stderr
    assert contents("run")[Path("run/state.pt")] == before


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    interrupted(monkeypatch, 1, run_dir="run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state\.pt.*No space"):
        patch.setattr(torch, "save", fill_the_disk)
        tiny(run_dir="run")
    assert len(rn.load_run("run").history) == 1
    assert same_weights(tiny(run_dir="run").path, tiny(run_dir="whole").path)


@pytest.mark.parametrize("name", ["state.pt", "config.json", "best.safetensors"])
def test_a_truncated_file_is_named(name, monkeypatch):
    interrupted(monkeypatch, 1, run_dir="run")
    (file := Path("run", name)).write_bytes(file.read_bytes()[:200])
    with pytest.raises(rn.InputError, match=name):
        _ = rn.load_run("run").model if name.startswith("best") else tiny(run_dir="run")


@pytest.mark.parametrize(("fault", "poison"), [("loss", torch.log), ("gradient", torch.sqrt)])
def test_a_non_finite_step_stops_the_run(fault, poison, monkeypatch):
    @dataclass
    class Poison(rn.AddOn):
        name = "poison"

        def penalty(self, step):
            return poison(0 * step.output.logits.sum()) if step.number == 6 else None

    monkeypatch.setitem(PARTS, "poison", Poison)
    with pytest.raises(FloatingPointError, match=f"{fault} is not finite at step 3 of epoch 2"):
        tiny(method="at+poison", run_dir="run")
    assert len(rn.load_run("run").history) == 1
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_collapse_is_reported():
    with pytest.warns(RuntimeWarning, match="collapsed to one class.*lower lr"):
        run = tiny(model="mlp", eps=0.9, steps=3, lr=0.5, epochs=4)
    assert "collapsed" in run.results["warnings"][0]


def test_a_collapse_that_training_recovers_from_is_not_among_the_results(monkeypatch):
    from robustnb.training import train

    epochs = iter([(0.3, 0.5), (0.1, 1.0), (0.6, 0.2)])

    def measure(_):
        accuracy, top_share = next(epochs)
        row = dict.fromkeys(("val_clean", "val_fgsm", "val_robust"), accuracy)
        return row | {"val_top_share": top_share}

    monkeypatch.setattr(train, "measure", measure)
    with pytest.warns(RuntimeWarning, match="collapsed"):
        run = tiny(model="mlp", epochs=3, attacks="none")
    assert run.results["warnings"] == []


def test_catastrophic_overfitting_is_reported(monkeypatch):
    """Stand in for it with a validation attack whose ten steps break what one step does not."""
    from robustnb.training import monitor

    def attack(network, clean, labels, threat, steps, generator):
        return clean if steps == 1 else torch.zeros_like(clean)

    monkeypatch.setattr(monitor, "pgd_examples", attack)
    with pytest.warns(RuntimeWarning, match="Catastrophic overfitting.*more steps"):
        tiny(steps=1, train_size=600)


def test_running_out_of_memory_names_the_setting(monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "train_epoch", overflow)
    with pytest.raises(MemoryError, match="Lower batch_size from 32"):
        tiny()


def test_tracking_geometry_changes_no_weight():
    plain, tracked = (tiny(method="at+sd", augment=True, track_geometry=on) for on in (False, True))
    assert same_weights(plain.path, tracked.path) and "val_vdws" not in plain.history
    assert tracked.history[["train_gram", "val_vdws", "val_effective_rank"]].gt(0).all(axis=None)


def test_training_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    _ = tiny(method="at+sd+tart", attacks="pgd20").model
    assert torch.equal(before, torch.get_rng_state())


def test_a_newer_format_is_refused():
    config = (run := tiny()).config | {"format": 2}
    (run.path / "config.json").write_text(json.dumps(config))
    with pytest.raises(rn.InputError, match="format 2"):
        rn.load_run(run.path)
