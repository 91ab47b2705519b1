"""Drivers, memory and global flags, as they are on GPU machines and clusters."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, tiny, with_batchnorm
from torch import nn

import robustnb as rn
from robustnb.geometry.tangent import sampled_basis
from robustnb.models.adapter import frozen
from robustnb.runs.build import build_run
from robustnb.runtime import device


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


def test_fp32_is_true_where_we_say_so_and_the_callers_flags_come_back(digits, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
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


def test_a_build_with_no_kernels_for_the_gpu_is_named(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    answers = {"is_available": True, "device_count": 1, "get_device_name": "Tesla V100"}
    answers |= {"get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_80"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(rn.InputError, match=r"no kernels for Tesla V100 \(sm_70\).*CUDA 12\.6"):
        device.pick_device()


def test_the_precision_is_the_named_gpus(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda gpu: [(7, 0), (8, 0)][gpu.index]
    )
    assert [device.pick_precision("auto", torch.device("cuda", n)) for n in (0, 1)] == [
        "fp32",
        "bf16",
    ]


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.55 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_other_libraries_run_out_of_memory_in_their_own_words(message):
    with pytest.raises(MemoryError, match="Use less"), device.explain_oom("Use less."):
        raise RuntimeError(message)


def test_a_recurrent_layer_is_attacked_without_cudnn():
    for layer, enabled in ((nn.GRU(2, 2), False), (nn.Linear(2, 2), True)):
        with frozen(nn.Sequential(layer)):
            assert torch.backends.cudnn.enabled == enabled
        assert torch.backends.cudnn.enabled


def test_on_a_cpu_a_model_may_use_cudnns_older_flags():
    def model(images):
        with torch.backends.cudnn.flags(enabled=False):
            return 5 * images.flatten(1)

    assert rn.evaluate(model, torch.eye(2).view(2, 2, 1, 1), [0, 1], attacks="fgsm").accuracy[
        "worst"
    ]
