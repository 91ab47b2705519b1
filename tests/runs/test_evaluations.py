"""A run's evaluations, from Python and from the command line."""

import warnings

import numpy as np
import pytest
import torch
from helpers import (
    contents,
    evaluate_one,
    flags,
    tiny,
)

import robustnb as rn
from robustnb.__main__ import main


def test_the_command_line_saves_examples_that_break_what_worst_says(trained, digits):
    line = ["evaluate", f"--run-dir={trained.path}", "--attacks=fgsm,cw", "--examples=x.npz"]
    assert main([*line, "--eps=0.15"]) == 0 and main(line) == 2
    saved = torch.tensor(np.load("x.npz")["images"])
    worst = trained.evaluate("fgsm,cw", eps=0.15).survived["worst"]
    assert torch.equal(trained.model(saved).argmax(1) == digits.test_labels, worst)
    assert (saved - digits.test_images / 255).abs().max() <= 0.15 + 1e-6


def test_every_way_in_has_the_same_default_in_l2(digits):
    np.savez("own.npz", x_test=digits.test_images, y_test=digits.test_labels)
    given = {"norm": "l2", "attacks": "none"}
    command = evaluate_one(model="helpers:convolutional", dataset="own.npz", **given)
    python = rn.evaluate(command.model, *digits.test, **given)
    assert command.result.settings["eps"] == python.settings["eps"] == 128 / 255


def test_other_attacks_and_more_images_cost_only_what_is_new(monkeypatch, attacked):
    first = tiny(epochs=1, attacks="fgsm", eval_size=64)
    (first.path / "state.pt").unlink()
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    second = tiny(epochs=1, attacks="fgsm,cw", eval_size=100)
    assert attacked == [("fgsm", 0), ("fgsm", 64), ("cw", 0), ("cw", 64)]
    assert (
        second.path == first.path and first.results["evaluation"]["best"]["samples"]["fgsm"] == 64
    )
    opened = rn.load_run(first.path)
    assert opened.results == second.results and opened.settings.attacks == "fgsm,cw"
    assert tiny(epochs=1, attacks="fgsm", eval_size=64).results == first.results


def test_a_runs_evaluation_is_stored_and_equals_a_direct_one(digits, monkeypatch):
    run = tiny(eval_size=50)
    results, given = run.results, {"attacks": "pgd10", "eps": 0.05, "restarts": 2}
    found = run.evaluate(checkpoint="last", **given)
    sizes = {"eval_size": 50, "subset": "first", "batch_size": 64}
    direct = rn.evaluate(run.checkpoint("last"), *digits.test, **sizes, **given)
    monkeypatch.setattr("robustnb.runs.evaluations.evaluate", None)
    monkeypatch.setattr("robustnb.runs.run.read_for_run", None)
    before, again = contents(run.path), rn.load_run(run.path).evaluate(checkpoint="last", **given)
    for result in (found, again):
        torch.testing.assert_close(result.survived, direct.survived)
        assert result.by_class().equals(direct.by_class())
    assert contents(run.path) == before and rn.load_run(run.path).results == results


def test_a_strengthened_attack_never_returns_its_old_figure(monkeypatch):
    given = {"attacks": "pgd10", "train_size": 400, "model": "mlp"}
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for module in ("runner", "settings"):
            patch.setattr(f"robustnb.evaluation.{module}.definition", lambda *_: [])
        weak = tiny(**given).results["accuracy"]["best"]["pgd10"]
    assert tiny(**given).results["accuracy"]["best"]["pgd10"] < weak - 0.1


def test_the_command_line_and_python_share_one_stored_evaluation(attacked):
    run = tiny(model="mlp", eval_size=30)
    options = {"attacks": "cw", "budgets": "0.05", "restarts": 2}
    assert main(["evaluate", f"--run-dir={run.path}", *flags(options)]) == 0
    stored = contents(run.path)
    assert any('"curve"' in file.read_text() for file in run.path.glob("evaluations/*.json"))
    attacked.clear()
    found = run.evaluate(**options)
    assert not attacked and contents(run.path) == stored
    assert len(found.rows()) == 30 and list(found.curve.index) == [0, 0.05, 0.1]


def test_a_run_takes_a_source_and_other_images_as_the_command_line_does():
    run, other = (tiny(model="mlp", seed=seed, eval_size=30) for seed in (0, 1))
    options = {"attacks": "fgsm", "split": "all", "eval_size": 2000}
    python = run.evaluate(source=other.model, **options)
    command = evaluate_one(run_dir=run.path, source=other.path, **options).result
    assert python.accuracy == command.accuracy and len(python.rows("transfer")) == 1797 - 128
    assert len(run.evaluate("fgsm", eval_size=2000).rows()) == 359


def test_a_users_sorted_test_set_gives_a_fair_subset(digits):
    images, labels = digits.test.take(digits.test_labels.argsort())
    own = rn.Dataset("sorted", *digits.train, images, labels, digits.classes)
    found = tiny(dataset=own, model="mlp", eval_size=40).evaluate("none")
    assert len(found.by_class()) == 10
    assert tiny(model="mlp", eval_size=40).evaluate("none").rows().tolist() == [*range(40)]


def test_runs_that_cannot_share_a_table_are_refused():
    first = tiny(model="mlp").path
    with pytest.raises(rn.InputError, match="different epsilons"):
        evaluate_one(run_dir=[first, tiny(model="mlp", eps=0.2).path], attacks="none")
    with pytest.raises(rn.InputError, match="different images"):
        evaluate_one(run_dir=[first, tiny(model="mlp", split_seed=1).path], split="all")


def test_budgets_are_in_the_runs_own_norm(short_search):
    path = tiny(model="mlp", norm="l2", eps=0.5, eval_size=10).path
    assert 1.5 in evaluate_one(run_dir=path, attacks="fgsm", budgets="1.5").result.curve


def test_a_run_says_which_images_of_another_data_set_it_leaves_out(trained, digits, capsys):
    seen, new = trained.trained_on().take(slice(20)), digits.test.take(slice(30))
    images, labels = (torch.cat(pair).numpy() for pair in zip(seen, new, strict=True))
    np.savez("mixed.npz", images=images[:, 0], labels=labels)
    for _ in ("new", "stored"):
        found = trained.evaluate("fgsm", dataset="mixed.npz", split="all")
        assert len(found.labels) == 30 and found.warnings[0].startswith("Left out")
        assert found.warnings[0] in capsys.readouterr().out


def test_a_run_keeps_its_progress_in_a_cache_dir_that_is_given(trained, tmp_path):
    evaluate_one(run_dir=trained.path, attacks="pgd3", cache_dir="progress")
    assert len(list((tmp_path / "progress").glob("*.json"))) == 1
