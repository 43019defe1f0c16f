"""A GPU that cannot be used, or that runs out of memory."""

from functools import cache, partial

import pytest
import torch

from robench import InputError, progress
from robench.runtime import device as devices
from robench.runtime.batching import Batcher


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")


@pytest.fixture(params=["driver on your system is too old", "no kernels for the Tesla K80"])
def fault(request, monkeypatch):
    answers = {"device_count": 1, "get_device_capability": (3, 7), "get_device_name": "Tesla K80"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "init", old_driver if "driver" in request.param else lambda: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for name in ("_cuda_fault", "_falls_back"):
        monkeypatch.setattr(devices, name, cache(getattr(devices, name).__wrapped__))
    return request.param


def test_an_unusable_gpu_gives_one_message_and_the_cpu(fault, pick_device, capsys):
    with progress.shown():
        assert pick_device() == pick_device("auto") == torch.device("cpu")
    (message,) = capsys.readouterr().err.split("Using the CPU")[1:]
    assert fault in " ".join(message.split())


def test_an_unusable_gpu_is_an_error_if_it_was_asked_for(fault, pick_device):
    with pytest.raises(InputError, match=f"cuda cannot be used .*{fault}.*--device cpu"):
        pick_device("cuda")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1073741824 bytes.",
    ],
)
def test_the_batch_shrinks_when_memory_runs_out(message):
    def work(rows):
        if rows.stop - rows.start > 4:
            raise RuntimeError(message)
        return rows.stop

    assert Batcher(16).run(16, work) == [4, 8, 12, 16]


def test_the_batch_shrinks_when_only_its_padding_does_not_fit(device):
    def double(x):
        if len(x) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 2 * x

    batcher = Batcher(512, few_shapes=True)
    assert batcher.map(partial(batcher.padded, double), torch.ones(1, device=device)).tolist() == [2]
    assert batcher.size == 8
