"""Makes CUDA, or else the simulator, the device that robench picks."""

import atexit
import gc

import pytest
import simulator
import torch

from robench.runtime import device as devices

pytest.register_assert_rewrite("helpers")
# As in robench's own processes: collections during the large imports, and on exit, would take seconds.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

IS_SIMULATED = not torch.cuda.is_available()
DEVICE = simulator.install() if IS_SIMULATED else torch.device("cuda", 0)
PICK_DEVICE, HALF_PRECISION = devices.pick_device, devices.half_precision


def pick_simulator(name=None):
    return PICK_DEVICE(name) if str(name) == "cpu" else DEVICE


def half_precision(device):
    if device != DEVICE:
        return HALF_PRECISION(device)
    return None if simulator.gpu.like_mps else torch.bfloat16


# Now, since the rest of robench imports these by name.
if IS_SIMULATED:
    devices.pick_device, devices.half_precision = pick_simulator, half_precision


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def gpu():
    """The simulator's settings. They have no effect on CUDA."""
    return simulator.reset()


@pytest.fixture
def counters(gpu):
    if not IS_SIMULATED:
        pytest.skip("only the simulator counts")
    return gpu


@pytest.fixture
def pick_device():
    """robench's own, which knows no simulator."""
    return PICK_DEVICE
