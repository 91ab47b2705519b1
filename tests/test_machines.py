"""Drivers, memory, global flags and file systems, as they are on GPU machines and clusters."""

import errno
import fcntl
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, held_by_another, in_a_process, tiny, with_batchnorm
from torch import nn

import robustnb as rn
from robustnb.geometry.tangent import sampled_basis
from robustnb.runs.build import build_run
from robustnb.runtime import device, files


def test_with_an_old_driver_it_runs_on_the_cpu_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    device._say_once.cache_clear()
    assert tiny(device="auto", attacks="fgsm").settings.device == "cpu"
    assert len(re.findall("Running on the CPU.*driver", capsys.readouterr().out)) == 1
    with pytest.raises(rn.InputError, match="driver"):
        tiny(device="cuda")


class Cramped(nn.Sequential):
    """Has room for a training batch, and outside a training step for only five images."""

    def forward(self, images):
        if len(images) > (32 if torch.backends.cudnn.benchmark else 5):
            raise torch.OutOfMemoryError
        return super().forward(images)


def test_running_out_of_memory_in_validation_and_evaluation_costs_nothing():
    model, given = with_batchnorm(), {"attacks": "fgsm", "eval_size": 100, "train_size": 256}
    cramped, roomy = (tiny(model=m, **given) for m in (Cramped(*model), model))
    assert cramped.history.val_fgsm.equals(roomy.history.val_fgsm)
    assert cramped.results["accuracy"]["last"] == roomy.results["accuracy"]["last"]


def test_with_no_room_at_all_the_weights_are_kept(monkeypatch):
    def overflow(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="on one image"):
        patch.setattr("robustnb.evaluation.evaluate.probe", overflow)
        tiny(attacks="fgsm")
    monkeypatch.setattr(rn.Trainer, "prepare", None)
    assert "fgsm" in tiny(attacks="fgsm").results["accuracy"]["best"]


def flags():
    backends = torch.backends
    return (
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,
        backends.cudnn.benchmark,
    )


def test_fp32_is_true_where_we_say_so_and_the_callers_flags_come_back(digits):
    model, seen = with_batchnorm(), []
    model.register_forward_pre_hook(lambda *_: seen.append(flags()))
    trainer = rn.Trainer(model, "at", torch.optim.SGD(model.parameters()), steps=1)
    trainer.step(*(few := digits.test.take(slice(8))))
    jobs = {
        ("tf32", "tf32", True): lambda: trainer.step(*few),
        ("ieee", "ieee", False): lambda: (
            rn.evaluate(model, *few, attacks="fgsm"),
            sampled_basis(model, few.images[:1] / 255),
        ),
    }
    with device.true_fp32():  # which puts this test's own changes back
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        before = flags()
        for expected, job in jobs.items():
            seen.clear(), job()
            assert set(seen) == {expected} and flags() == before
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_any_ancestor_cgroup_is_seen(line, folder, limit, used):
    Path("proc").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    for group, text in (("job", "5000\n"), ("job/step", "max\n")):
        (path := Path("root", folder + group)).mkdir(parents=True)
        (path / limit).write_text(text)
        (path / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    assert list(device._cgroup_room(Path("proc"), Path("root"))) == [4000]


def test_memory_checks_see_the_job_the_gpu_and_train_size(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(202, 4, 4), dtype=np.uint8)
    labels = np.arange(200) % 2
    np.savez("d.npz", x_train=images[2:], y_train=labels, x_test=images[:2], y_test=labels[:2])
    given = TINY | {"dataset": rn.load_dataset("d.npz", image_size=40), "model": "mlp"}
    monkeypatch.setattr(device, "_cgroup_room", lambda: [100 * 40 * 40])
    with pytest.raises(rn.InputError, match="smaller image_size or train_size"):
        build_run(given | {"train_size": None})
    assert build_run(given | {"train_size": 32}).folder.record["data"]["train"] == 32
    for name, value in (
        ("mem_get_info", (100, 999)),
        ("memory_reserved", 50),
        ("memory_allocated", 20),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert device.free_memory(torch.device("cuda")) == 130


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


class Late(nn.Sequential):
    def forward(self, images):
        logits = self[0](images.flatten(1))
        self.passes = getattr(self, "passes", 0) + self.training
        return logits + self[1](logits) if self.passes > 2 else logits


def test_a_weight_whose_first_gradient_comes_late_is_trained():
    model = Late(nn.Linear(64, 10), nn.Linear(10, 10))
    assert not build_run(TINY | {"model": model}).training.optimiser.defaults["fused"]
    assert not torch.equal(tiny(model=model).model[1].weight, model[1].weight)
