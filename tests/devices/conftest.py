"""These tests run on the device that CNAPS_TEST_DEVICE names, or else on a stand-in."""

import os
from contextlib import nullcontext
from functools import cache

import pytest
import torch

from cnaps.commands.main import main
from cnaps.compute.ranks import pick_device
from tests.devices.stand_in import StandIn


@pytest.fixture
def real_device():
    name = os.environ.get("CNAPS_TEST_DEVICE")
    if name == "auto" and pick_device().type == "cpu":
        pytest.fail("this machine has neither CUDA nor MPS", pytrace=False)
    return name and str(pick_device(name))


@pytest.fixture
def device(real_device, monkeypatch):
    if not real_device:
        monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: True))  # as torch's own is
        for name in ("get_rng_state", "set_rng_state", "manual_seed"):
            monkeypatch.setattr(torch.mps, name, lambda *_: None)
    return real_device or "mps"


@pytest.fixture
def there(real_device):
    """Makes the context in which `device` exists."""
    return nullcontext if real_device else StandIn


@pytest.fixture
def on_gpu(device, there, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with there():
            assert main([*line.split(), "--device", device]) == 0

    return run


@pytest.fixture(scope="module")
def few(tmp_path_factory, write_classes):
    return write_classes(tmp_path_factory.mktemp("few"), ["a", "b", "c"], 4)
