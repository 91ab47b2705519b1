"""The training loop survives a kill, and shows each step once."""

import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY,
    in_a_process,
    interrupted,
    same_weights,
    tiny,
    weights,
)
from torch import nn

import robustnb as rn
from robustnb.methods.catalogue import PARTS
from robustnb.runs import fit
from robustnb.runs.build import build_run
from robustnb.runs.training import Training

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


def test_running_out_of_memory_names_the_setting(monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Training, "step", overflow)
    with pytest.raises(MemoryError, match="Lower batch_size from 32"):
        tiny()


def test_training_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    _ = tiny(method="at+sd+tart", attacks="pgd20").model
    assert torch.equal(before, torch.get_rng_state())


def test_the_history_has_the_rate_of_the_users_own_optimiser(capsys):
    run = tiny(
        optimiser=lambda m: torch.optim.Adam(m.parameters(), 0.03), lr=7, schedule="constant"
    )
    assert run.history.lr.tolist() == [0.03, 0.03] and run.settings.lr == 0.03
    assert "lr is not used" in capsys.readouterr().out


class Late(nn.Sequential):
    def forward(self, images):
        logits = self[0](images.flatten(1))
        self.passes = getattr(self, "passes", 0) + self.training
        return logits + self[1](logits) if self.passes > 2 else logits


def test_a_weight_whose_first_gradient_comes_late_is_trained():
    model = Late(nn.Linear(64, 10), nn.Linear(10, 10))
    assert not build_run(TINY | {"model": model}).training.optimiser.defaults["fused"]
    assert not torch.equal(tiny(model=model).model[1].weight, model[1].weight)


RUN = {"model": "mlp", "attacks": "fgsm", "eval_size": 20}


def test_divergence_in_the_last_step_is_reported_like_any_other(monkeypatch):
    step = rn.Trainer.train_on

    def blows_up(trainer, batch):
        notes = step(trainer, batch)
        if trainer.steps_taken == trainer.total_steps:
            trainer.model[-1].weight.data.fill_(torch.inf)
        return notes

    monkeypatch.setattr(rn.Trainer, "train_on", blows_up)
    with pytest.raises(FloatingPointError, match="step 4 of epoch 2"):
        tiny(**RUN, run_dir="run")
    assert rn.load_run("run").evaluate().accuracy["clean"] > 0.1


@pytest.mark.parametrize("method", ["lbgat", "gairat+awp+sd"])
def test_muon_resumes_exactly(method):
    given = {"preset": "fast", "method": method, "epochs": 3, "train_size": 64}
    interrupted(1, **given, run_dir="broken")
    whole, plain = tiny(**given), tiny(**given, muon_lr=0)
    assert same_weights(whole.path, tiny(**given, run_dir="broken").path)
    assert not same_weights(whole.path, plain.path)
