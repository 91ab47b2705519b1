"""Which epoch is the best, and the failures that validation reveals."""

import re
from collections import Counter
from itertools import product
from traceback import walk_stack

import pytest
import torch
from helpers import (
    interrupted,
    same_weights,
    tiny,
    weights,
)
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score

import robustnb as rn
from robustnb.runs import fit, validation
from robustnb.runs.config import Config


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


def test_an_epoch_without_attacks_has_clean_figures_and_changes_no_weight(capsys):
    always = tiny(model="mlp", epochs=5).history
    capsys.readouterr()
    run = tiny(model="mlp", epochs=5, validate_every=2)
    attacked = run.history.dropna()
    assert attacked.epoch.tolist() == [2, 4, 5] and capsys.readouterr().out.count("PGD-10") == 3
    assert attacked.val_margin.equals(always.val_margin[attacked.index])
    assert run.history[["loss", "val_clean"]].equals(always[["loss", "val_clean"]])
    curves = run.plot_training().axes[1].lines
    assert sorted(len(curve.get_xdata()) for curve in curves) == [3, 3, 5, 5]


@pytest.mark.parametrize("epochs", [20, 21, 33])
def test_validations_attacks_take_a_tenth_of_trainings_passes_at_most(digits, epochs):
    """On a user's own data, and with an attack that breaks nothing, which is the dearest."""
    own = rn.Dataset("own", *digits.train.take(slice(300)), *digits.test, digits.classes)
    passes = Counter()

    def count(_, inputs):
        in_validation = any(frame.f_code.co_name == "validate" for frame, _ in walk_stack(None))
        passes[in_validation] += len(inputs[0]) * inputs[0].requires_grad

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    model.register_forward_pre_hook(count)
    rn.train(dataset=own, model=model, eps=1e-4, epochs=epochs, attacks="none", augment=False)
    steps = passes[False] / 2  # images, since each takes two steps of attack
    assert 0.03 < 2 * passes[True] / (7 * steps) < 0.1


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

    def measure(training, epoch):
        accuracy, top_share = next(epochs)
        row = dict.fromkeys(("val_clean", "val_fgsm", "val_robust"), accuracy)
        return row | {"val_top_share": top_share}, validation.validate(training, epoch)[1]

    monkeypatch.setattr(fit, "validate", measure)
    with pytest.warns(RuntimeWarning, match="collapsed"):
        run = tiny(model="mlp", epochs=3, attacks="none")
    assert run.results["warnings"] == []


def test_catastrophic_overfitting_is_reported(monkeypatch):
    """Stand in for it with a validation attack whose ten steps break what one step does not."""

    def attack(network, clean, labels, threat, steps, *_):
        return clean if steps == 1 else torch.zeros_like(clean)

    monkeypatch.setattr("robustnb.evaluation.runner.AttackRunner._allowed", lambda _, x, __: x)
    monkeypatch.setattr("robustnb.evaluation.runner.pgd_examples", attack)
    with pytest.warns(RuntimeWarning, match="Catastrophic overfitting.*more steps"):
        tiny(steps=1, train_size=600)


def test_a_fall_to_a_third_is_reported_once_epsilon_has_risen():
    """The figures are those of a one-step model of MNIST that has 3% under `fast`."""
    row = {"val_clean": 0.94, "val_fgsm": 0.85, "val_robust": 0.3, "val_top_share": 0.1}
    config = Config.from_flat({"epochs": 6, "eps_warmup": 0.3, "val_size": 300})
    said = [list(validation.training_warnings(row | {"epoch": n}, config)) for n in (2, 3)]
    assert not said[0] and "Catastrophic" in said[1][0]


def test_a_fall_that_few_images_could_show_by_chance_is_not_reported():
    row = {"epoch": 3, "val_clean": 0.9, "val_fgsm": 0.4, "val_robust": 0.16, "val_top_share": 0.2}
    configs = [Config.from_flat({"val_size": size}) for size in (50, 1000)]
    few, many = (list(validation.training_warnings(row, config)) for config in configs)
    assert not few and "Catastrophic" in many[0]


def test_tracking_geometry_changes_no_weight():
    plain, tracked = (tiny(method="at+sd", augment=True, track_geometry=on) for on in (False, True))
    assert same_weights(plain.path, tracked.path) and "val_vdws" not in plain.history
    assert tracked.history[["train_gram", "val_vdws", "val_effective_rank"]].gt(0).all(axis=None)


@pytest.fixture
def rare_eights(digits):
    """96% of the images are other digits."""

    def uneven(images, labels):
        common = (labels != 8).nonzero()[:, 0]
        rows = torch.cat([common, (labels == 8).nonzero()[: len(common) // 24, 0]])
        return images[rows], (labels[rows] == 8).long()

    return rn.Dataset("eights", *uneven(*digits.train), *uneven(*digits.test), ["other", "eight"])


def test_a_rare_class_is_learnt_and_balanced_accuracy_is_shown(rare_eights, capsys):
    run = rn.train(dataset=rare_eights, model="mlp", epochs=4, attacks="fgsm")
    answers, labels = run.model(rare_eights.test_images / 255).argmax(1), rare_eights.test_labels
    balanced = run.results["evaluation"]["best"]["balanced"]["clean"]
    assert 0.75 < balanced == pytest.approx(balanced_accuracy_score(labels, answers))
    assert re.search(rf"clean, balanced +{100 * balanced:.1f}", capsys.readouterr().out)


def test_one_answer_is_a_collapse_though_it_is_nearly_always_correct(rare_eights):
    with pytest.warns(RuntimeWarning, match="collapsed"):
        run = rn.train(
            dataset=rare_eights, model="mlp", epochs=2, balance_classes=False, attacks="none"
        )
    assert run.history.val_clean.iloc[-1] > 0.95


def test_a_run_that_ends_with_no_robustness_says_so():
    given = {"model": "mlp", "train_size": 600, "eval_eps": 0.5, "attacks": "pgd5", "eval_size": 50}
    for method, failed in (("at", True), ("clean", False)):
        said = tiny(**given, method=method).results["warnings"]
        assert any("Adversarial training has failed" in text for text in said) == failed
