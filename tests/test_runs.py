"""The run folder: its contract, and what happens when things go wrong."""

import json
import os
import random
import signal
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    contents,
    evaluate_one,
    held_by_another,
    in_a_process,
    interrupted,
    same_weights,
    tiny,
    weights,
)
from scipy.stats import binomtest

import robustnb as rn
from robustnb.__main__ import main
from robustnb.methods.catalogue import PARTS
from robustnb.plots.evaluations import write_evaluation
from robustnb.plots.pages import write_run_report
from robustnb.runs import fit, validation
from robustnb.runs.training import Training


def test_the_folder_holds_what_is_documented(digits):
    run = tiny(method="at+sd", attacks="fgsm,pgd20", eval_size=100)
    assert run.path.parent == Path("runs").absolute() and run.path.name.startswith("digits-at+sd-")
    config, results = (
        json.loads((run.path / f"{n}.json").read_text()) for n in ("config", "results")
    )
    assert config["format"] == results["format"] == 3 and config["settings"]["sd_gamma"] == 0.5
    assert [config["data"][split] for split in ("train", "validation", "test")] == [128, 40, 100]
    assert {"epoch", "train_seconds", "loss", "lr", "train_robust", "val_clean"} <= {*run.history}
    assert results["evaluation"]["best"]["samples"]["pgd20"] == 100
    for which in ("best", "last"):
        guesses = rn.load_run(run.path).checkpoint(which)(digits.test_images[:100] / 255).argmax(1)
        accuracy = results["accuracy"][which]
        assert accuracy["clean"] == (guesses == digits.test_labels[:100]).sum().item() / 100
        assert accuracy["worst"] <= min(accuracy["fgsm"], accuracy["pgd20"])


RESUMED = {"method": "lbgat+sd", "lbgat_teacher": "helpers:with_batchnorm", "epochs": 4}
RESUMED |= {"model": "helpers:with_dropout", "attacks": "pgd20", "augment": True}


def assert_resumes_exactly():
    whole, resumed = (tiny(**RESUMED, run_dir=name) for name in ("whole", "broken"))
    assert same_weights("whole", "broken") and same_weights("whole", "broken", "best")
    assert resumed.results["accuracy"] == whole.results["accuracy"]
    histories = (run.history.drop(columns="train_seconds") for run in (whole, resumed))
    assert next(histories).equals(next(histories)) and not Path("broken/progress.pt").exists()


def killed_at_a_write(file, nth):
    replace, seen = Path.replace, []

    def replace_or_die(partial, path):
        seen.append(path.name)
        if sum(name.startswith(file) for name in seen) == nth:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(partial, path)

    Path.replace, fit.SAVE_EVERY = replace_or_die, 0
    tiny(**RESUMED, run_dir="broken")


def test_sigkill_at_any_write_changes_nothing():
    writes = ("config", 1), ("progress", 3), ("best", 1), ("state", 2), ("history", 2)
    for file, nth in (*writes, ("evaluation", 3), ("results", 1)):
        assert in_a_process(killed_at_a_write, file, nth) == -signal.SIGKILL
        if file == "progress":
            assert len(torch.load("broken/progress.pt")["notes"]["loss"]) == 2
    assert_resumes_exactly()


def killed_in_step(number, save_every):
    step, fit.SAVE_EVERY = Training.step, save_every

    def signalled(training, batch):
        if training.trainer.steps_taken == number:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(training, batch)

    Training.step = signalled
    tiny(**RESUMED, run_dir="broken")


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_that_is_killed_at_random_ends_with_the_same_weights(seed):
    dice = random.Random(seed)
    for number in sorted(dice.sample(range(16), 4)):
        assert in_a_process(killed_in_step, number, dice.choice([0, 45])) == -signal.SIGTERM
    assert_resumes_exactly()


def test_a_kill_costs_only_the_steps_since_the_last_save(capsys):
    assert fit.SAVE_EVERY < 60
    assert in_a_process(killed_in_step, 7, 0) == -signal.SIGTERM
    rn.load_run("broken").resume()
    assert "Resuming after epoch 1 and 3 steps" in capsys.readouterr().out
    assert_resumes_exactly()


def test_hooks_see_each_real_step_once_and_in_the_stated_order(capsys):
    seen = []

    def before_step(self, step):
        seen.append((step.number, self.name))
        step.notes |= {"number": step.number, "half": 0.5, "row": torch.ones(1), "flag": True}

    for name in ("zeta", "alpha"):
        rn.register(type(name, (rn.AddOn,), {"name": name, "before_step": before_step}))
    study = rn.compare("at+zeta+alpha", "0", **TINY)
    assert seen == [(number, name) for number in range(8) for name in ("alpha", "zeta")]
    printed = capsys.readouterr().out
    assert "in this order: at, alpha, zeta" in printed and printed.count("Expected time") == 1
    history = study.finished["at+zeta+alpha", 0].history
    assert history[["number", "half", "row", "flag"]].values.tolist() == [
        [1.5, 0.5, 1, 1],
        [5.5, 0.5, 1, 1],
    ]


def test_callbacks_see_each_epoch_and_change_nothing():
    rows = []

    def meddle(row, model):
        rows.append((dict(row), model.training, model[0].weight.detach().clone()))
        model.train()(torch.rand(8, 1, 8, 8))
        model.eval(), row.clear()

    given = {"model": "helpers:with_dropout"}
    run, plain = tiny(**given, callbacks=[meddle]), tiny(**given, run_dir="plain")
    assert same_weights(run.path, plain.path) and tiny(**given).path == run.path
    assert [row for row, _, _ in rows] == [pytest.approx(r) for r in run.history.to_dict("records")]
    assert not rows[0][1] and torch.equal(rows[-1][2], weights(run.path)["0.weight"])
    with pytest.raises(rn.InputError, match="callbacks must be functions"):
        tiny(callbacks=["print"])


def test_tensorboard_has_every_epoch_whenever_it_is_switched_on():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interrupted(1, run_dir="late", epochs=3)
    tiny(run_dir="after", epochs=3)
    for name in ("late", "after"):
        run = tiny(run_dir=name, epochs=3, tensorboard=True)
        events = EventAccumulator(f"{name}/tensorboard").Reload().Scalars("loss")
        assert [event.step for event in events] == [1, 2, 3]
        assert [event.value for event in events] == pytest.approx(run.history.loss.tolist())


@pytest.mark.parametrize("ema", [None, 0.5])
def test_an_epoch_that_is_clearly_more_robust_stays_the_best(ema):
    given = {"model": "mlp", "epochs": 4, "train_size": 600, "val_size": 200, "lr": 0.1, "ema": ema}
    given |= {"method": "at+wrecker", "schedule": "constant", "run_dir": "run"}

    @rn.register
    class Wrecker(rn.AddOn):
        name = "wrecker"

        def select(self, step):
            if step.progress >= 0.75:
                step.labels = 9 - step.labels

    interrupted(3, **given)
    epoch, leader = rn.load_run("run").history.best_epoch.iloc[-1], weights("run", "best")
    run = tiny(**given)
    assert run.results["epoch"] == {"best": epoch, "last": 4} and epoch < 4
    torch.testing.assert_close(weights("run", "best"), leader, rtol=0, atol=0)
    assert run.results["accuracy"]["last"]["clean"] < 0.5 < run.results["accuracy"]["best"]["clean"]


def test_an_epoch_that_leads_by_luck_gives_way_to_the_last():
    run = tiny(model="mlp", epochs=12, train_size=100, val_size=10, seed=1)
    margin = run.history.val_margin
    assert margin.max() > margin.iloc[-1] and run.results["epoch"]["best"] == 12
    torch.testing.assert_close(weights(run.path, "best"), weights(run.path), rtol=0, atol=0)


def test_the_sign_test_agrees_with_scipy():
    for wins, losses in product(range(1, 120, 7), range(0, 90, 3)):
        correct = torch.tensor([True] * wins + [False] * losses + [True, False])
        rival = torch.cat([~correct[:-2], correct[-2:]])
        p = binomtest(wins, wins + losses, alternative="greater").pvalue
        assert validation.clearly_better(correct, rival) == (p < 0.025)


def test_the_test_set_plays_no_part_in_training(digits):
    other = rn.Dataset(
        "digits", *digits.train, 255 - digits.test_images, digits.test_labels, digits.classes
    )
    one, two = (tiny(dataset=data) for data in (digits, other))
    assert one.path != two.path and same_weights(one.path, two.path, "best")


def test_a_finished_run_is_returned_untouched(monkeypatch):
    before = contents((run := tiny()).path)
    monkeypatch.setattr(rn.Trainer, "prepare", None)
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
    interrupted(1, run_dir="run")
    with held_by_another(run_dir="run"):
        before = contents("run")[Path("run/state.pt")]
        with pytest.raises(rn.InputError, match="in use by another process"):
            tiny(run_dir="run")
    assert contents("run")[Path("run/state.pt")] == before


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    interrupted(1, run_dir="run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state\.pt.*No space"):
        patch.setattr(torch, "save", fill_the_disk)
        tiny(run_dir="run")
    assert len(rn.load_run("run").history) == 1
    assert same_weights(tiny(run_dir="run").path, tiny(run_dir="whole").path)


@pytest.mark.parametrize("name", ["state.pt", "config.json", "best.safetensors"])
def test_a_truncated_file_is_named(name, monkeypatch):
    interrupted(1, run_dir="run")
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


def test_one_validation_image_raises_no_warning(recwarn):
    run = tiny(model="mlp", lr=1e-9, val_size=1, seed=1)
    assert run.history.val_clean.max() == 0 and "collapsed" not in str(run.results["warnings"])
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_a_collapse_that_training_recovers_from_is_not_among_the_results(monkeypatch):
    epochs = iter([(0.3, 0.5), (0.1, 1.0), (0.6, 0.2)])

    def measure(_):
        accuracy, top_share = next(epochs)
        row = dict.fromkeys(("val_clean", "val_fgsm", "val_robust"), accuracy)
        return row | {"val_top_share": top_share}

    monkeypatch.setattr(fit, "validate", measure)
    with pytest.warns(RuntimeWarning, match="collapsed"):
        run = tiny(model="mlp", epochs=3, attacks="none")
    assert run.results["warnings"] == []


def test_catastrophic_overfitting_is_reported(monkeypatch):
    """Stand in for it with a validation attack whose ten steps break what one step does not."""

    def attack(network, clean, labels, threat, steps, *_):
        return clean if steps == 1 else torch.zeros_like(clean)

    monkeypatch.setattr(validation, "pgd_examples", attack)
    with pytest.warns(RuntimeWarning, match="Catastrophic overfitting.*more steps"):
        tiny(steps=1, train_size=600)


def test_running_out_of_memory_names_the_setting(monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Training, "step", overflow)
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
    config = (run := tiny()).config | {"format": 4}
    (run.path / "config.json").write_text(json.dumps(config))
    with pytest.raises(rn.InputError, match="format 4"):
        rn.load_run(run.path)


def test_the_history_has_the_rate_of_the_users_own_optimiser(capsys):
    run = tiny(
        optimiser=lambda m: torch.optim.Adam(m.parameters(), 0.03), lr=7, schedule="constant"
    )
    assert run.history.lr.tolist() == [0.03, 0.03] and run.settings.lr == 0.03
    assert "lr is not used" in capsys.readouterr().out


def test_a_warning_about_the_data_is_stored_with_the_figures(digits):
    images, labels = digits.train.take(slice(300))
    np.savez("d.npz", x_train=images, y_train=labels, x_test=images[:50], y_test=labels[:50])
    study = rn.compare("at", "0,1", dataset="d.npz", **TINY)
    evaluated = evaluate_one(run_dir=study.finished["at", 0].path, attacks="none")
    run = rn.load_run(study.finished["at", 1].path)
    assert any("Left out 50 of 300 training images" in text for text in run.results["warnings"])
    pages = [study.path / "README.md", write_run_report(run, "run", {})]
    for page in (*pages, write_evaluation(evaluated, "evaluation")):
        assert page.read_text().count("Left out 50 of 300 training images") == 1


def test_a_run_opens_with_a_few_lines(capsys):
    tiny(method="at+tart", tart_fit_steps=20_000)
    opening = capsys.readouterr().out.partition("Expected time")[0]
    assert "tart_fit_steps=20000" in opening and opening.count("=") < 20


def test_runs_are_listed_with_what_varies(capsys):
    done = tiny(lr=0.05, attacks="fgsm")
    interrupted(1, method="at+sd", attacks="fgsm")
    Path("runs/broken").mkdir(), Path("runs/broken/config.json").write_text("{")
    table = rn.list_runs("runs")
    assert table.state.tolist() == ["finished", "epoch 1 of 2", "damaged"]
    assert table.worst[0] == done.results["accuracy"]["best"]["worst"]
    assert [*table] == ["folder", "dataset", "method", "state", "clean", "worst", "lr"]
    assert main(["runs"]) == 0 and f"runs/{done.path.name} " in capsys.readouterr().out
    assert main(["list", "runs"]) == 2 and "robustnb runs" in capsys.readouterr().err
