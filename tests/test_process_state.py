"""A library call leaves its caller's process as it found it."""

import gc
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from toys import save_folder, stripe_reader, striped

import robench
from robench.extras import import_quickly

# What these do to a process when they are first imported is not tested here.
LIBRARIES = ("torchvision", "torch.export.passes", "sklearn.metrics", "sklearn.ensemble", "scipy.stats", "filelock")

NETS = """
from layers import head
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), head())
"""
LAYERS = """
import torch
from torch import nn

def head():
    layer = nn.Linear(3 * 16 * 16, 3, bias=False)
    layer.weight.data = torch.eye(3, 16)[:, None, :, None].expand(-1, 3, -1, 16).flatten(1).clone()
    return layer
"""
SUITE = """
models: registered
data: {dataset: photos, samples: 6}
threats: 1/255
attacks: fgsm
gates: [{accuracy: clean, floor: 50%}]
"""

MODEL = "project/nets.py:build"
DATA = {"dataset": "photos", "samples": 12}
FGSM = {"attack": "fgsm", "eps": "8/255"}


def process_state():
    backends = torch.backends
    return {
        "sys": (sys.path[:], sys.argv[:], sys.meta_path[:], sys.dont_write_bytecode, sys.getrecursionlimit()),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "environment": (dict(os.environ), os.path.realpath(".")),
        "warnings": (warnings.filters[:], warnings.showwarning, np.geterr()),
        "logging": (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "threads": set(threading.enumerate()),
        "children": set(multiprocessing.active_children()),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "torch defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "determinism": (torch.are_deterministic_algorithms_enabled(), backends.cudnn.deterministic),
        "backends": (backends.cudnn.benchmark, backends.cudnn.enabled, backends.mkldnn.enabled),
        "precision": [
            part.fp32_precision for part in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.conv)
        ],
        "denormals": (torch.tensor(1e-40) * 1).item() > 0,
        "safe globals": set(torch.serialization.get_safe_globals()),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        "torch random": torch.get_rng_state().numpy().tobytes(),
    }


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for library in LIBRARIES:
        import_module(library)
    monkeypatch.chdir(tmp_path)
    save_folder(tmp_path / "photos", *striped(24, size=(16, 16)), names=range(3))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/nets.py").write_text(NETS)
    (tmp_path / "project/layers.py").write_text(LAYERS)
    (tmp_path / "suite.yaml").write_text(SUITE)


def call_leaves_no_trace(name, /, *arguments, **options):
    function = getattr(robench, name)
    before = process_state()
    function(*arguments, **options)
    after = process_state()
    assert {key: value for key, value in after.items() if value != before[key]} == {}, name
    return name


def test_every_public_function():
    training = {"name": "trained", "epochs": 1, "steps": 1, "validation_steps": 1}
    called = {
        call_leaves_no_trace("train", "small-cnn", "photos", "quick", **training),
        call_leaves_no_trace("add_model", "registered", MODEL, **DATA),
        call_leaves_no_trace("attack", MODEL, eps="8/255", **DATA),
        call_leaves_no_trace("corruptions", MODEL, severity=1, **DATA),
        call_leaves_no_trace("run", "suite.yaml"),
        call_leaves_no_trace("transfer_matrix", [MODEL, "registered"], **DATA, **FGSM),
        call_leaves_no_trace("spectrum", "registered", **DATA, **FGSM),
        call_leaves_no_trace("explain", "trained", dataset="photos", samples=1, **FGSM),
        call_leaves_no_trace("detect", MODEL, dataset="photos", save_detector="detector.json", **FGSM),
        call_leaves_no_trace("apply_detector", "detector.json", "photos"),
        call_leaves_no_trace("leaderboard"),
        call_leaves_no_trace("format_results", robench.attack(MODEL, **DATA, **FGSM), "html"),
        call_leaves_no_trace("list_models", "photos"),
        call_leaves_no_trace("show_model", "registered"),
        call_leaves_no_trace("remove_model", "registered"),
    }
    assert called == {name for name in dir(robench) if name.islower() and callable(getattr(robench, name))}


def test_a_checkpoint_and_an_exported_model():
    network = stripe_reader(size=(16, 16)).eval()
    torch.save(network.state_dict(), "weights.pth")
    torch.export.save(torch.export.export(network, (torch.zeros(2, 3, 16, 16),)), "model.pt2")
    call_leaves_no_trace("attack", MODEL, weights="weights.pth", **DATA, **FGSM)
    call_leaves_no_trace("attack", "model.pt2", **DATA, **FGSM)


def test_a_published_architecture():
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=3)
    torch.save(network.state_dict(), "weights.pth")
    call_leaves_no_trace("attack", "timm:test_resnet", weights="weights.pth", dataset="photos", samples=3, **FGSM)


def test_a_late_import_takes_no_random_numbers_from_the_caller(tmp_path, monkeypatch):
    (tmp_path / "random_at_import.py").write_text("import random\nrandom.random()")
    monkeypatch.syspath_prepend(tmp_path)
    before = random.getstate()
    import_quickly("random_at_import")
    assert random.getstate() == before


def test_a_call_that_fails(tmp_path):
    (tmp_path / "project/layers.py").write_text("import sys\nsys.path.append('elsewhere')\nraise SystemExit")
    robench.attack  # noqa: B018 (imports it)
    before = process_state()
    with pytest.raises(robench.InputError, match="exited"):
        robench.attack(MODEL, **DATA, **FGSM)
    assert process_state() == before


def test_a_module_beside_the_model_and_the_callers_of_that_name_stay_apart(tmp_path, monkeypatch, request):
    (tmp_path / "caller").mkdir()
    (tmp_path / "caller/layers.py").write_text("OWNER = 'caller'")
    monkeypatch.syspath_prepend(tmp_path / "caller")
    request.addfinalizer(lambda: sys.modules.pop("layers", None))

    robench.attack(MODEL, **DATA, **FGSM)
    callers = import_module("layers")
    assert callers.OWNER == "caller"

    robench.attack(MODEL, **DATA, **FGSM)
    assert sys.modules["layers"] is callers
