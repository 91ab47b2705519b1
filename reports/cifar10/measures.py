"""What is measured of a run, as soon as it ends. Accuracies are fractions."""

import torch
import torch.nn.functional as F
from ledger import Row

import robustnb as rn
from robustnb.data.splits import split
from robustnb.plots.pages import machine_text
from robustnb.runtime.randomness import make_generator
from robustnb.samples import Samples


def _seen(run: rn.Run, count: int) -> Samples:
    train = run.trained_on()
    return train.take(torch.randperm(len(train.labels), generator=make_generator("seen"))[:count])


def _accuracy(model: torch.nn.Module, samples: Samples, attack: str) -> float:
    return rn.evaluate(model, *samples, eps="8/255", attacks=attack).accuracy[attack]


def on_validation(run: rn.Run, checkpoint: str) -> Row:
    """What tuning sees."""
    own = run.settings
    held_out = split(run.data(), own.train_size, own.val_size, own.split_seed).validation
    found = rn.evaluate(run.checkpoint(checkpoint), *held_out, eps="8/255", attacks="cw").accuracy
    return {"clean": found["clean"], "cw": found["cw"]}


def on_test(run: rn.Run, checkpoint: str) -> Row:
    """Clean accuracy on every test image, and `fast` on the first 2,000."""
    found = run.evaluate("fast", checkpoint, eval_size=2000, seed=0).accuracy
    return {"clean": found["clean_all"], "worst": found["fast"]}


def on_training(run: rn.Run) -> Row:
    """The last checkpoint under `fast`, on 1,000 of its own training images."""
    return {"train_worst": _accuracy(run.checkpoint("last"), _seen(run, 1000), "fast")}


def confirmed(run: rn.Run) -> Row:
    """The last checkpoint under standard AutoAttack and under `fast`, on the same 250 images."""
    model, samples = run.checkpoint("last"), run.data().test.take(slice(250))
    return {f"{name}_250": _accuracy(model, samples, name) for name in ("fast", "autoattack")}


def _rise(run: rn.Run, method: str, **parameters: float) -> float:
    """How far a training attack raises the last checkpoint's cross-entropy on training images."""
    model, samples, size = run.checkpoint("last"), _seen(run, 2048), run.settings.batch_size
    optimiser, rises = torch.optim.SGD(model.parameters()), []
    trainer = rn.Trainer(model, method, optimiser, precision="fp32", **parameters)
    trainer.set_up(samples.take(slice(size)), size)
    trainer.prepare()
    for rows in torch.arange(len(samples.labels)).split(size):
        clean, labels = samples.images[rows] / 255, samples.labels[rows]
        step = rn.Step(trainer.setup, clean, labels, clean, rows, trainer.generator)
        trainer.method.perturb(step)
        with torch.no_grad():
            after, before = (
                F.cross_entropy(model.eval()(x), labels) for x in (step.adversarial, clean)
            )
        rises.append(float(after - before))
    return sum(rises) / len(rises)


def attack_strength(run: rn.Run) -> Row:
    """That rise for the run's attack without SD's term and, where it has the term, with it."""
    own = run.config["settings"]
    attack = {name: own[name] for name in ("eps", "steps", "step_size")}
    found = {"rise_plain": _rise(run, "at", **attack)}
    if own.get("sd_attack"):
        scales = {name: float(run.history[name].iloc[-1]) for name in ("sd_d", "sd_k")}
        found["rise_with_term"] = _rise(run, "at+sd", **attack, **scales, sd_form="identity")
    return found


def provenance(run: rn.Run) -> Row:
    """Where it ran, and for how long."""
    minutes = run.history.train_seconds.sum() / 60
    return {
        "best_epoch": run.results["epoch"]["best"],
        "minutes": minutes,
        "machine": machine_text(run.config),
    }
